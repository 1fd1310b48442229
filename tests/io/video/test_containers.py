"""Saving the packets that a muxer holds back."""

import os
from pathlib import Path

import av
import pytest

from aclflow.io.output_file import OutputFile
from aclflow.io.video.containers import VideoFile
from tests.support.footage import make, played

REORDERED = {"bf": "2", "b_strategy": "0"}


@pytest.mark.parametrize(
    ("format", "coding"),
    [
        *((format, coding) for format in ("mp4", "mov", "matroska") for coding in ({}, REORDERED)),
        ("mp4", {"codec": "libx265", "x265-params": "log-level=error"}),
        ("webm", {"codec": "libvpx-vp9"}),
    ],
)
def test_a_saved_file_has_every_packet_and_ends_as_one_that_was_never_saved(tmp_path, format, coding):
    source = make(tmp_path / "source.mp4", range(24), **coding)
    expected = {number: time for number, time, _ in played(source)}

    def copy(path, *, saving):
        path.touch()
        file = VideoFile(path, format)
        file.container.flags |= av.container.Flags.bitexact.value
        with av.open(source) as container:
            stream = file.container.add_stream_from_template(container.streams.video[0], opaque=True)
            file.tag_hevc()
            for count, packet in enumerate((each for each in container.demux() if each.size), 1):
                packet.stream = stream
                file.write(packet)
                if saving:
                    file.save()
                    found = {number: time for number, time, _ in played(path)}
                    assert len(found) == count
                    assert found == pytest.approx({number: expected[number] for number in found})
        file.close()
        return path.read_bytes()

    assert copy(tmp_path / "saved", saving=True) == copy(tmp_path / "unsaved", saving=False)


@pytest.mark.parametrize("format", ["mp4", "matroska"])
@pytest.mark.parametrize("saved_after", [(), (1, 2, 14), (9, 24)])
def test_a_pipe_gets_each_packet_once_however_it_is_saved(tmp_path, format, saved_after):
    source, (outlet, inlet) = make(tmp_path / "source.mp4", range(24), **REORDERED), os.pipe()
    file = VideoFile(OutputFile(Path(f"/dev/fd/{inlet}"), "keep"), format)

    def received():
        with (tmp_path / "received").open("ab") as copy:
            copy.write(os.read(outlet, 1 << 20))
        return played(tmp_path / "received")

    with av.open(source) as container:
        stream = file.container.add_stream_from_template(container.streams.video[0], opaque=True)
        for count, packet in enumerate((each for each in container.demux() if each.size), 1):
            packet.stream = stream
            file.write(packet)
            if count in saved_after:
                file.save()
                assert len(received()) == count
    file.close()
    os.close(inlet)
    numbers, times, _ = zip(*received(), strict=True)
    os.close(outlet)
    assert numbers == tuple(range(24))
    assert times == pytest.approx([number / 10 for number in numbers])
