"""What reading a file costs in calls, threads and descriptors, and that no way of reading changes its frames."""

import gc
import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import pytest

from aclflow import SourceError
from aclflow.graph.protocols import DecoderUse
from aclflow.io.locations import ReadOptions, locate_path
from aclflow.io.video.reader import VideoReader
from tests.support.footage import add_video, encoded, make, packets_in

WAYS = pytest.mark.parametrize(("threads", "keeps_packets"), list(itertools.product([1, 8], [False, True])))


class Context:
    stopping, keeps_sound, write_on_device, progress = False, False, None, None

    def __init__(self, threads=1, keeps_packets=False):
        self.threads, self.keeps_packets, self.damaged = threads, keeps_packets, 0
        self.decoder = DecoderUse()

    def allocate(self, spec):
        return np.empty(spec.shape, spec.dtype)

    def expect(self, frames):
        pass

    def offer_packets(self, packets):
        pass

    def count_damaged(self):
        self.damaged += 1


def captures(path, context):
    return VideoReader(locate_path(path), ReadOptions(None, None, None, "tcp", False, {}), context).read()


def pictures(frames):
    return [each.values[""].data for each in frames]


def decoded(path):
    with av.open(path) as container:
        return [frame.to_ndarray() for frame in container.decode(video=0)]


def thread_count():
    return len(list(Path("/proc/self/task").iterdir()))


@WAYS
def test_every_way_of_reading_gives_ffmpegs_frames(tmp_path, threads, keeps_packets):
    path = make(tmp_path / "a.mp4", size=(50, 70), bf="3", b_strategy="0")
    frames = list(captures(path, Context(threads, keeps_packets)))
    np.testing.assert_array_equal(pictures(frames), decoded(path))
    assert [each.time for each in frames] == pytest.approx(np.arange(30) / 10)
    if keeps_packets:
        assert [each.metadata.time for each in frames] == pytest.approx(np.arange(30) / 10)


@WAYS
@pytest.mark.parametrize("victim", [14, 27, 29])
def test_every_way_of_reading_counts_a_damaged_packet_once(tmp_path, victim, threads, keeps_packets):
    packet, whole = packets_in(path := make(tmp_path / "a.mp4", g="1"))[victim], decoded(path)
    path.write_bytes(path.read_bytes().replace(packet, b"\xff" * len(packet)))
    found = pictures(captures(path, context := Context(threads, keeps_packets)))
    np.testing.assert_array_equal(found, np.delete(whole, victim, axis=0))
    assert context.damaged == 1


@pytest.mark.parametrize(("keeps_packets", "most"), [(False, 11), (True, 20)])
def test_a_frame_costs_few_python_calls(tmp_path, keeps_packets, most):
    frames, calls = captures(make(tmp_path / "a.mp4", range(210), g="50"), Context(1, keeps_packets)), []
    next(frames)
    gc.disable()  # A collection would call the finalizers of other tests' objects.
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        assert len(list(itertools.islice(frames, 200))) == 200
    finally:
        sys.setprofile(None)
        gc.enable()
    assert len(calls) - calls.count("allocate") <= 200 * most


@pytest.mark.parametrize(
    ("codec", "pixels"), [("libx264", "yuv420p"), ("libvpx-vp9", "yuv420p"), ("ffv1", "bgr0")]
)
def test_an_open_file_takes_one_descriptor_and_no_thread(tmp_path, codec, pixels):
    frames = captures(make(tmp_path / "a.mkv", range(5), codec=codec, pixels=pixels), Context())
    gc.collect()  # The encoder that made the file may still have threads.
    threads, descriptors = thread_count(), set(Path("/proc/self/fd").iterdir())
    next(frames)
    assert thread_count() <= threads
    assert len(list(Path("/proc/self/fd").iterdir())) == len(descriptors) + 1
    frames.close()


def test_a_file_may_be_read_by_a_different_thread_for_each_frame(tmp_path):
    frames = captures(path := make(tmp_path / "a.mp4"), Context(2, True))
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        found = [pool.submit(next, frames, None).result() for pool in [first, second] * 16]
    np.testing.assert_array_equal(pictures(found[:30]), decoded(path))
    assert found[30:] == [None, None]


@pytest.mark.parametrize("change", ["completed", "deleted"])
def test_a_cut_is_judged_by_what_the_file_holds_when_it_has_been_read(tmp_path, change):
    whole = (path := make(tmp_path / "a.mkv", range(200))).read_bytes()
    os.truncate(path, half := len(whole) * 3 // 4)
    next(frames := captures(path, Context()))
    if change == "completed":
        with path.open("ab") as file:
            file.write(whole[half:])
        assert len(list(frames)) == 199
    else:
        path.unlink()
        with pytest.raises(SourceError, match="cut short"):
            list(frames)


def test_a_display_matrix_of_zeros_turns_nothing(tmp_path):
    with av.open(path := tmp_path / "a.mp4", "w") as container:
        (stream := add_video(container)).set_display_matrix([0] * 9)
        container.mux(list(encoded(stream, range(3))))
    np.testing.assert_array_equal(pictures(captures(path, Context())), decoded(path))
