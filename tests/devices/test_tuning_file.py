"""The file of tuning results: its frozen format, damage, and several writers."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from aclflow.devices.tuning import file as tuning_file
from aclflow.devices.tuning.file import Entry, Key

VERSION_1 = Path(__file__).with_name("tuning_version_1.json")
TEXT = VERSION_1.read_text()
STORED = {
    Key("Example CPU", "3.1", "219509af8c4500fba4da21f5"): Entry(
        "gaussian+sobel, 1920x1080", "rapid", {"lanes": "16", "rows": "270"}, 0.00091, 0.00078
    ),
    Key("Example GPU", "570.1", "3da4029b7210c96ade07abb7"): Entry(
        "convolution, 1x64x56x56, batch of 8", "exhaustive", {}, 4.1e-5, 4.1e-5
    ),
}
NEW = {Key("device", "driver", "kernel"): Entry("name", "rapid", {}, 1.0, 1.0)}


def load(path):
    return tuning_file.load(path, tuning_file.stamp(path))


def test_version_1_is_read_and_written(tmp_path, caplog):
    assert load(VERSION_1) == STORED
    assert tuning_file.add(path := tmp_path / "new" / "tuning.json", STORED) is None
    assert json.loads(path.read_text()) == json.loads(TEXT)
    assert not caplog.text


@pytest.mark.parametrize(
    "text",
    [
        TEXT[:200],
        TEXT.replace('"16"', "16"),
        TEXT.replace('"mode"', '"mood"'),
        TEXT.replace("0.00078", "9" * 400),
        TEXT.replace('"version": 1', '"version": "1"'),
        TEXT[:60] + "[" * 100_000,
    ],
    ids=range(6),
)
def test_a_damaged_file_is_ignored_and_kept(text, tmp_path, caplog):
    path = tmp_path / "tuning.json"
    for kept in ("tuning.json.damaged", "tuning.json.damaged1"):
        path.write_text(text)
        assert load(path) == {} and "it is damaged" in caplog.text
        assert tuning_file.add(path, NEW) is None and load(path) == NEW
        assert (tmp_path / kept).read_text() == text and kept in caplog.text


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"\x00\xff\xfe a video", "not a tuning file"),
        (b"conv_1_G71_MP8;4;2;1\n", "not a tuning file"),
        (b'{"format": "another", "version": 1, "entries": []}', "not a tuning file"),
        (b"[1, 2]", "not a tuning file"),
        (TEXT.replace('"version": 1', '"version": 2').encode(), "version 2"),
    ],
    ids=range(5),
)
def test_a_foreign_file_is_ignored_and_left_alone(data, reason, tmp_path, caplog):
    (path := tmp_path / "other").write_bytes(data)
    assert load(path) == {} and reason in caplog.text and str(path) in caplog.text
    assert reason in tuning_file.add(path, NEW)
    assert path.read_bytes() == data and list(tmp_path.iterdir()) == [path]


def test_rubbish_in_the_cache_folder_does_not_block_tuning(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning_file, "cache_folder", lambda: tmp_path)
    (path := tuning_file.default_path()).write_bytes(bytes(100))
    assert tuning_file.add(path, NEW) is None and load(path) == NEW
    assert (tmp_path / "tuning.json.damaged").read_bytes() == bytes(100)


def test_a_failed_write_leaves_the_file_whole(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    shutil.copy(VERSION_1, path := tmp_path / "tuning.json")
    monkeypatch.setattr(tuning_file.os, "fsync", full)
    assert tuning_file.add(path, NEW) == "No space left on device"
    assert path.read_text() == TEXT and not list(tmp_path.glob("*.new"))


WRITER = """
import sys, pathlib
from aclflow.devices.tuning.file import *
print(flush=True)
input()
for number in range(40):
    found = {Key(sys.argv[2], "", str(number)): Entry("", "rapid", {}, 1, 1)}
    assert add(pathlib.Path(sys.argv[1]), found) is None
"""


def test_two_processes_lose_nothing(tmp_path):
    shutil.copy(VERSION_1, path := tmp_path / "tuning.json")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    first, second = (subprocess.Popen([sys.executable, "-c", WRITER, path, name], **pipes) for name in "ab")
    with first, second:
        assert first.stdout.readline() and second.stdout.readline()
        first.stdin.write(b"\n")
        second.stdin.write(b"\n")
    assert (first.returncode, second.returncode) == (0, 0)
    assert len(load(path)) == 82
