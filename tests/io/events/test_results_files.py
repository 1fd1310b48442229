"""The rotation of results files, and what `images=False` leaves out of them."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import msgpack
import msgpack_numpy
import numpy as np
import pytest

from aclflow import Graph, GraphError, SinkError
from aclflow import nodes as n
from aclflow.io import append_log, output_file
from tests.support import finish


def write(path, values, **options):
    finish(Graph(n.write_jsonl(path, {"v": n.frames(values)}, **options)))


def contents(folder):
    """The values in each file, by its name."""
    return {
        each.name: [json.loads(line)["v"] for line in each.read_text().splitlines()]
        for each in folder.iterdir()
    }


def test_files_rotate_by_size_between_lines(tmp_path):
    values = [*range(20), "x" * 500, *range(20)]
    write(tmp_path / "r.jsonl", values, rotate_bytes=300)
    found = contents(tmp_path)
    names = [*(f"r.{number}.jsonl" for number in range(1, len(found))), "r.jsonl"]
    assert [value for name in names for value in found[name]] == values
    sizes = [(tmp_path / name).stat().st_size for name in names if found[name] != ["x" * 500]]
    assert len(sizes) == len(names) - 1 and max(sizes) <= 300 and np.median(sizes) > 220


def test_files_rotate_at_multiples_of_the_period(tmp_path, monkeypatch):
    clock = iter([3590, 3599, 3600, 7199, 90_000, 100])
    monkeypatch.setattr(append_log, "time", SimpleNamespace(time=clock.__next__))
    write(tmp_path / "r.jsonl", range(6), rotate_seconds=3600)
    assert contents(tmp_path) == {"r.1.jsonl": [0, 1], "r.2.jsonl": [2, 3], "r.3.jsonl": [4], "r.jsonl": [5]}


def test_a_rotation_that_windows_refuses_is_tried_again(tmp_path, monkeypatch):
    refusals, replace = [PermissionError()] * 2, Path.replace

    def replace_once_closed(path, target):
        if refusals:
            raise refusals.pop()
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", replace_once_closed)
    monkeypatch.setattr(output_file, "CAN_MOVE_OPEN_FILES", False)
    monkeypatch.setattr(append_log, "time", SimpleNamespace(time=iter(range(3599, 3604)).__next__))
    write(tmp_path / "r.jsonl", range(5), rotate_seconds=3600)
    assert contents(tmp_path) == {"r.1.jsonl": [0, 1, 2], "r.jsonl": [3, 4]}


@pytest.mark.parametrize("if_exists", ["keep", "append"])
def test_a_restart_goes_on_from_the_highest_number(tmp_path, if_exists):
    path = tmp_path / "r.jsonl"
    (tmp_path / "r.7.jsonl").write_text('{"v":"older"}\n')
    path.write_text('{"v":"old"}\n' + '{"v":"cut sh' * (if_exists == "append"))
    path.chmod(0o600)
    os.utime(path, (0, 0))
    write(path, ["new"], rotate_seconds=1e9, if_exists=if_exists)
    write(path, ["newer"], rotate_seconds=1e9, if_exists="append")
    assert contents(tmp_path) == {"r.7.jsonl": ["older"], "r.8.jsonl": ["old"], "r.jsonl": ["new", "newer"]}
    assert path.stat().st_mode & 0o777 == 0o600


def test_each_line_is_on_disk_at_once_and_the_new_file_is_locked(tmp_path):
    graph = Graph(n.write_jsonl(tmp_path / "r.jsonl", {"v": n.input("v")}, rotate_bytes=1))
    with graph.run("cpu") as run:
        for value in range(2):
            run.submit(v=value)
        with pytest.raises(SinkError, match="another run"):
            write(tmp_path / "r.jsonl", [9])
        assert contents(tmp_path) == {"r.1.jsonl": [0], "r.jsonl": [1]}
    for value in 2, 3:
        graph.apply(v=value, device="cpu")
    assert contents(tmp_path) == {"r.1.jsonl": [0], "r.2.jsonl": [1], "r.3.jsonl": [2], "r.jsonl": [3]}


@pytest.mark.parametrize("options", [{"rotate_seconds": 0}, {"rotate_bytes": 0}, {"rotate_bytes": "1 MB"}])
def test_a_bad_limit_is_refused(options):
    with pytest.raises(GraphError, match="is not valid"):
        n.write_jsonl("r.jsonl", {"v": n.pattern()}, **options)


def points(boxes, count, scale=(640, 480, 1)):
    return (np.random.default_rng(0).random((boxes, count, 3)) * scale).astype(np.float32)


def kept(tmp_path, values):
    """The names that `images=False` keeps, in a file and in `to_dict` alike."""
    sink = n.write_jsonl(tmp_path / "r.jsonl", values, images=False, if_exists="replace")
    [frame], _, _ = finish(Graph(sink, **values))
    line = json.loads((tmp_path / "r.jsonl").read_text())
    assert line == frame.to_dict(images=False)
    return [name for name in values if name in line]


def test_keypoints_from_a_function_or_a_recording_are_no_picture(tmp_path):
    frames = n.frames([np.full((12, 16, 3), 99, np.uint8)])
    boxes = n.map(lambda _: np.zeros(40, [("x", "f4")]), frames)
    values = {
        "few": n.map(lambda _: np.zeros((2, 133, 3), np.float32), frames),
        "crowd": n.map(lambda _: points(40, 133), frames),
        "fractions": n.map(lambda found: points(len(found), 33, 1), boxes),
        "scaled": n.map(lambda picture: picture.astype(np.float32) / 255, frames),
        "thumbnail": n.map(lambda _: points(32, 32, 1), frames),
        "bright": n.map(lambda _: points(32, 32, 255), frames),
        "stated": n.map(lambda _: points(2, 17), frames, format="rgb"),
    }
    assert kept(tmp_path, values) == ["few", "crowd", "fractions"]
    finish(Graph(n.record(tmp_path / "feed", values)))
    replayed = n.replay(tmp_path / "feed")
    assert kept(tmp_path, {name: replayed[name] for name in values}) == ["few", "crowd", "fractions"]


def test_keypoints_from_a_plain_client_are_no_picture(tmp_path):
    message = {"keypoints": points(3, 17), "picture": points(32, 32, 1)}
    (tmp_path / "feed").write_bytes(msgpack.packb(message, default=msgpack_numpy.encode))
    replayed = n.replay(tmp_path / "feed")
    assert kept(tmp_path, {name: replayed[name] for name in message}) == ["keypoints"]
