"""Files that exist already, files that another run is writing, pipes and devices."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import av
import msgpack
import numpy as np
import pytest

from aclflow import Graph, GraphError, SinkError, SourceError
from aclflow import nodes as n
from tests.support import finish

MODES = ("keep", "replace", "error", "append")
each_kind = pytest.mark.parametrize("suffix", [".jsonl", ".rec", ".mp4"])


def sink(s, path, **options):
    if path.suffix == ".mp4":
        return n.write_video(s, path, **options)
    return (n.record if path.suffix == ".rec" else n.write_jsonl)(path, {"a": s}, **options)


def picture(size=16):
    return np.full((size, size), 128, "uint8")


def graph(path, count, **options):
    return Graph(sink(n.frames([picture()] * count), path, **options))


def write(path, count, **options):
    finish(graph(path, count, **options))


def frames_in(path):
    """Counted without aclflow."""
    if path.suffix == ".mp4":
        with av.open(path) as container:
            return len(list(container.decode(video=0)))
    if path.suffix == ".jsonl":
        return len([json.loads(line) for line in path.read_text().splitlines()])
    unpacker = msgpack.Unpacker()
    unpacker.feed(path.read_bytes())
    messages = list(unpacker)
    assert unpacker.tell() == path.stat().st_size
    return len([message["a"] for message in messages])


def folder(path):
    return {each.name.removesuffix(each.suffix): frames_in(each) for each in path.iterdir()}


@each_kind
def test_an_earlier_file_is_kept_under_the_first_free_number(tmp_path, caplog, suffix):
    (path := tmp_path / f"out{suffix}").touch()
    for count in (1, 2, 3):
        write(path, count)
    assert folder(tmp_path) == {"out.1": 1, "out.2": 2, "out": 3}
    assert f"out.2{suffix}" in caplog.text
    (tmp_path / f"out.1{suffix}").unlink()
    path.chmod(0o600)
    write(path, 4)
    assert folder(tmp_path) == {"out.1": 3, "out.2": 2, "out": 4}
    assert path.stat().st_mode & 0o777 == 0o600


@each_kind
def test_replace_and_error(tmp_path, suffix):
    write(path := tmp_path / f"out{suffix}", 5, if_exists="error")
    write(path, 2, if_exists="replace")
    with pytest.raises(SinkError, match="already exists"):
        write(path, 1, if_exists="error")
    with pytest.raises(GraphError, match="if_exists='overwrite' is not valid; use 'keep'"):
        write(path, 1, if_exists="overwrite")
    assert folder(tmp_path) == {"out": 2}


def test_a_video_cannot_be_appended_to_and_a_path_with_fields_is_never_replaced(tmp_path):
    with pytest.raises(GraphError, match="if_exists='append' is not valid"):
        write(tmp_path / "out.mp4", 1, if_exists="append")
    for count, mode in enumerate(MODES[:3], 1):
        write(tmp_path / "{source}.mp4", count, if_exists=mode)
    assert folder(tmp_path) == {"frames": 1, "frames-2": 2, "frames-3": 3}


@each_kind
def test_a_link_stays_and_its_target_is_kept(tmp_path, suffix):
    (disk := tmp_path / "disk").mkdir()
    (link := tmp_path / f"link{suffix}").symlink_to(f"disk/out{suffix}")
    write(link, 1)
    write(link, 2)
    assert link.is_symlink()
    assert folder(disk) == {"out.1": 1, "out": 2}


@each_kind
@pytest.mark.parametrize("mode", MODES[:2])
def test_a_run_that_fails_before_its_first_frame_changes_nothing(tmp_path, suffix, mode):
    write(tmp_path / f"old{suffix}", 2)
    for name in ("old", "new"):
        with pytest.raises(SourceError):
            finish(Graph(sink(n.video(tmp_path / "none.mkv"), tmp_path / f"{name}{suffix}", if_exists=mode)))
    assert folder(tmp_path) == {"old": 2}


@pytest.mark.parametrize("suffix", [".jsonl", ".rec"])
def test_a_run_with_no_frames_leaves_no_earlier_results_in_its_place(tmp_path, suffix):
    write(path := tmp_path / f"out{suffix}", 2)
    write(path, 0, if_exists="append")
    assert folder(tmp_path) == {"out": 2}
    write(path, 0)
    assert folder(tmp_path) == {"out.1": 2, "out": 0}


def test_the_kept_file_never_takes_the_name_of_another_sink(tmp_path):
    write(tmp_path / "out.jsonl", 1)
    s = n.frames([picture()] * 4)
    finish(Graph(sink(s, tmp_path / "out.jsonl"), sink(n.every(s, 2), tmp_path / "out.1.jsonl")))
    assert folder(tmp_path) == {"out": 4, "out.1": 2, "out.2": 1}


@each_kind
@pytest.mark.parametrize("frames_before", [0, 3])
def test_a_file_that_another_run_is_writing_is_refused_under_any_name(tmp_path, suffix, frames_before):
    path, soft, hard = (tmp_path / f"{name}{suffix}" for name in ("out", "soft", "hard"))
    with Graph(sink(n.input("image"), path)).run("cpu") as run:
        for _ in range(frames_before):
            run.submit(image=picture())
        soft.symlink_to(path)
        os.link(path, hard)
        for name in (path, soft, hard):
            for mode in MODES[: 3 if suffix == ".mp4" else 4]:
                with pytest.raises(SinkError, match="another run is writing"):
                    write(name, 1, if_exists=mode)
            with pytest.raises(SinkError, match="another run is writing"):
                finish(Graph(a=n.frames([1])), trace=name)
        run.submit(image=picture())
    assert folder(tmp_path) == dict.fromkeys(["out", "soft", "hard"], frames_before + 1)


def test_a_video_whose_path_has_fields_is_locked_too(tmp_path):
    with Graph(sink(n.input("image"), tmp_path / "{source}.mp4")).run("cpu") as run:
        run.submit(image=picture())
        with pytest.raises(SinkError, match="another run is writing"):
            write(tmp_path / "input.mp4", 2, if_exists="replace")
    assert folder(tmp_path) == {"input": 1}


def test_runs_that_start_at_once_lose_nothing(tmp_path):
    def attempt(count):
        barrier.wait()
        try:
            write(tmp_path / "out.jsonl", count)
        except SinkError as error:
            assert "another run is writing" in str(error)
            return None
        return count

    barrier = threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        written = [count for count in pool.map(attempt, range(1, 25)) if count]
    assert len(written) >= 6
    assert sorted(folder(tmp_path).values()) == written


SERVICE = """
import os, sys
from aclflow import Graph, nodes as n
with Graph(n.write_jsonl(sys.argv[1], {"a": n.input("a")})).run("cpu") as run:
    run.submit(a=1)
    if not os.fork():
        print("ready", flush=True)
    sys.stdin.read()
    os._exit(0)
"""


def test_the_lock_of_another_process_ends_when_it_is_killed_even_if_its_child_lives(tmp_path):
    command = [sys.executable, "-c", SERVICE, path := tmp_path / "out.jsonl"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as service:
        assert service.stdout.readline() == b"ready\n"
        with pytest.raises(SinkError, match="another run is writing"):
            write(path, 2)
        service.send_signal(signal.SIGKILL)
        service.wait()
        write(path, 2, if_exists="append")
    assert folder(tmp_path) == {"out": 3}


@pytest.mark.parametrize("suffix", [".jsonl", ".rec"])
@pytest.mark.parametrize("zeros", [0, 70_000])
def test_appending_after_an_unfinished_frame(tmp_path, suffix, zeros):
    write(path := tmp_path / f"out{suffix}", 1)
    frame = path.read_bytes()
    for whole in (0, 2):
        for size in (0, 1, 2, 6, 7, 9, 20, 40):
            path.write_bytes(frame * whole + frame[:size] + bytes(zeros * (size < 20)))
            write(path, 1, if_exists="append")
            assert frames_in(path) == whole + 1
        path.write_bytes(frame * whole + frame[:-2])
        write(path, 1, if_exists="append")
        assert folder(tmp_path) == {"out": whole + 1}


def test_a_whole_last_line_with_no_line_ending_is_kept(tmp_path):
    (path := tmp_path / "out.jsonl").write_text('{"mine": 1}')
    write(path, 1, if_exists="append")
    assert (frames_in(path), path.read_text().splitlines()[0]) == (2, '{"mine": 1}')


def test_an_appended_recording_replays_with_a_discontinuity_that_results_carry(tmp_path):
    for _ in range(2):
        write(tmp_path / "out.rec", 2, if_exists="append")
    finish(Graph(sink(n.replay(tmp_path / "out.rec")["a"], tmp_path / "out.jsonl")))
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [line.get("discontinuity", "absent") for line in lines] == ["absent", "absent", True, "absent"]


def test_a_file_of_another_kind_or_a_damaged_one_is_not_appended_to(tmp_path):
    made = {}
    for suffix in (".jsonl", ".rec", ".mp4"):
        write(tmp_path / f"a{suffix}", 1)
        made[suffix] = (tmp_path / f"a{suffix}").read_bytes()
    frame = made[".rec"]
    too_long = frame.replace(b"\xc5\x01\x00", b"\xc5\xf1\x00")  # its picture would hide the next frames
    for name, content, cause in [
        ("b.rec", made[".jsonl"], "is not a recording"),
        ("b.rec", made[".mp4"], "is not a recording"),
        ("b.rec", b"\x89PNG\r\n", "is not a recording"),
        ("b.rec", frame + too_long + frame, f"damaged after byte {len(frame)}"),
        ("b.jsonl", frame, "does not hold lines of JSON"),
        ("b.jsonl", made[".mp4"], "does not hold lines of JSON"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(SinkError, match=cause):
            write(tmp_path / name, 1, if_exists="append")
        assert (tmp_path / name).read_bytes() == content


@pytest.mark.parametrize("suffix", [".jsonl", ".rec"])
@pytest.mark.parametrize(
    ("mode", "expected"),
    [("keep", {"out.1": 1, "out": 22}), ("replace", {"out": 22}), ("append", {"out": 23})],
)
def test_calls_of_apply_on_one_graph_append_from_any_thread(tmp_path, suffix, mode, expected):
    write(path := tmp_path / f"out{suffix}", 1)
    applied = Graph(sink(n.input("image"), path, if_exists=mode))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: applied.apply(image=picture(), device="cpu"), range(20)))
    for _ in range(2):
        applied.apply(image=picture(), device="cpu")
    assert folder(tmp_path) == expected


@each_kind
@pytest.mark.parametrize("mode", MODES[:3])
def test_pipes_and_devices_are_just_written_to(tmp_path, suffix, mode):
    pipe, null = tmp_path / f"pipe{suffix}", tmp_path / f"null{suffix}"
    os.mkfifo(pipe)
    null.symlink_to(os.devnull)
    s = n.frames([picture()] * 3)
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(pipe.read_bytes)
        finish(Graph(*(sink(s, path, if_exists=mode) for path in (pipe, null, null))))
    assert sorted(tmp_path.iterdir()) == [null, pipe]
    assert (pipe.is_fifo(), null.is_char_device()) == (True, True)
    (copy := tmp_path / f"copy{suffix}").write_bytes(received.result())
    assert frames_in(copy) == 3


@pytest.mark.parametrize("name", ["index", "time", "source", "discontinuity"])
def test_a_result_cannot_take_the_name_of_a_frames_own_field(tmp_path, name):
    s = n.frames([1, 2])
    with pytest.raises(GraphError, match=f"'{name}' cannot name a value.*another name"):
        n.write_jsonl(tmp_path / "out.jsonl", {name: s})


def test_a_frames_own_time_stays_when_its_stream_is_skipped(tmp_path):
    s = n.frames([1, 2], fps=1)
    finish(Graph(n.write_jsonl(path := tmp_path / "out.jsonl", {"a": s, "time": n.time(n.every(s, 2))})))
    assert [json.loads(line)["time"] for line in path.read_text().splitlines()] == [0, 1]
