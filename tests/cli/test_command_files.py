"""The command's list of sources, and what it does with files that exist."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from aclflow import Graph, GraphError, cli
from aclflow import nodes as n
from aclflow.cli.source_list import read_source_list
from tests.cli.test_command import lines_of


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs the command in a folder that has `a.mp4`, and gives its error, or 0."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # typer replaces it
    monkeypatch.setattr(cli, "_terminate", signal.getsignal(signal.SIGTERM))
    with Graph(n.write_video(n.pattern(width=64, height=36, count=3), "a.mp4")).run("cpu") as run:
        run.wait()

    def call(words):
        monkeypatch.setattr(sys, "argv", ["aclflow", *words.split(), "--device", "cpu"])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code

    return call


def names(folder):
    return " ".join(sorted(path.name for path in folder.iterdir()))


def test_files_are_kept_unless_told_otherwise(command, tmp_path):
    words = "run edges a.mp4 --output o.mkv --results r.jsonl --trace t.json"
    assert (command(words), command(f"{words} --overwrite")) == (0, 0)
    assert names(tmp_path) == "a.mp4 o.mkv r.jsonl t.json"
    assert command(f"{words} --append") == 0
    assert names(tmp_path) == "a.mp4 o.1.mkv o.mkv r.jsonl t.1.json t.json"
    assert command(words) == 0
    assert [len(lines_of(tmp_path / name)) for name in ("r.1.jsonl", "r.jsonl")] == [6, 3]
    assert all(json.loads(path.read_text())["traceEvents"] for path in tmp_path.glob("t*.json"))
    assert "contradict" in command(f"{words} --append --overwrite")
    assert "give --results" in command("run edges a.mp4 --output o.mkv --append")


def test_drawings_are_kept_too(command, tmp_path):
    for more in ("", "", "--overwrite"):
        assert command(f"explain edges a.mp4 --svg p.svg {more}") == 0
    assert names(tmp_path) == "a.mp4 p.1.svg p.svg"


@pytest.mark.parametrize(
    "words",
    [
        "run edges a.mp4 --overwrite --results",
        "run edges a.mp4 --trace",
        "run edges a.mp4 --cluster 127.0.0.1:9 --append --results",
        "explain edges a.mp4 --dot",
    ],
)
def test_no_option_takes_a_file_from_another_run(command, tmp_path, words):
    with Graph(n.write_jsonl("busy", {"a": n.input("a")})).run("cpu") as run:
        run.submit(a=7)
        assert "another run is writing 'busy'" in command(f"{words} busy")
    assert (names(tmp_path), [line["a"] for line in lines_of(tmp_path / "busy")]) == ("a.mp4 busy", [7])


@pytest.mark.parametrize("name", ["time", "index", "source", "discontinuity"])
@pytest.mark.parametrize("more", ["", "--cluster 127.0.0.1:9"])
def test_a_result_with_the_name_of_a_frames_field_is_refused(command, name, more):
    Path("mine.py").write_text(
        f"from aclflow import nodes as n\ndef f(frames): return {{'{name}': n.map(len, frames)}}"
    )
    assert f"'{name}' cannot name a value" in command(f"run mine.py:f a.mp4 --results r.jsonl {more}")


@pytest.mark.usefixtures("command")
def test_standard_output_holds_only_results_and_is_never_erased(tmp_path):
    (log := tmp_path / "log").write_text('{"index": -1}\n')
    words = [sys.executable, "-m", "aclflow", "run", "edges", "a.mp4", "--device", "cpu"]
    with log.open("a") as file:
        subprocess.run([*words, "--results", "/dev/stdout"], stdout=file, check=True)
    assert (names(tmp_path), [line["index"] for line in lines_of(log)]) == ("a.mp4 log", [-1, 0, 1, 2])


def test_sources_come_from_a_list_and_from_the_command_line(command, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/front door.mp4").write_bytes(Path("a.mp4").read_bytes())
    Path("site/list.txt").write_text("# the site\nfront door.mp4\n")
    assert command("run edges a.mp4 --sources site/list.txt --results r.jsonl") == 0
    assert {line["source"] for line in lines_of(tmp_path / "r.jsonl")} == {"a.mp4", "front door.mp4"}
    assert "is the list" in command("run edges --sources site/list.txt --results site/list.txt --overwrite")
    for text in ("", "\ufeff", "\r\n # none yet\n", '""\n'):
        Path("empty.txt").write_text(text)
        assert "'empty.txt' is empty" in command("run edges --sources empty.txt")


def test_a_pattern_in_a_list_gives_each_video_as_a_source(command, tmp_path):
    Path("b.mp4").write_bytes(Path("a.mp4").read_bytes())
    Path("list.txt").write_text("*.mp4  # both\n")
    assert command("run edges --sources list.txt --results r.jsonl") == 0
    assert sorted(line["source"] for line in lines_of(tmp_path / "r.jsonl")) == 3 * ["a.mp4"] + 3 * ["b.mp4"]


def test_a_list_may_come_from_standard_input(command, tmp_path):
    words = "-m aclflow run edges --sources - --results r.jsonl --device cpu"
    subprocess.run([sys.executable, *words.split()], input=b"a.mp4\n", check=True)
    assert [line["source"] for line in lines_of(tmp_path / "r.jsonl")] == 3 * ["a.mp4"]


@pytest.mark.parametrize("name", ["scan.tif", "photo.HEIC", "a.webp"])
def test_results_never_replace_an_image(command, name):
    Path(name).write_bytes(b"pixels")
    assert "would replace" in command(f"run edges a.mp4 --overwrite --results {name}")
    assert Path(name).read_bytes() == b"pixels"


CAMERA = "rtsp://admin:p%23w@127.0.0.1:9/live?channel=1"
TYPED = {
    f"  {CAMERA}\t# the gate, ask me@example.com": CAMERA,
    f'"{CAMERA}",': CAMERA,
    f"{CAMERA},,": CAMERA,
    "http://127.0.0.1:9/a.mjpg#left": "http://127.0.0.1:9/a.mjpg#left",
    "my clips/café 1.mp4": "site/my clips/café 1.mp4",
    "my clips/café 1.mp4   # a remark": "site/my clips/café 1.mp4",
    '\u202a"my clips\\café 1.mp4"': "site/my clips/café 1.mp4",
    "\u201cmy clips/café 1.mp4\u201d # from a word processor": "site/my clips/café 1.mp4",
    r"my\ clips/café\ 1.mp4": "site/my clips/café 1.mp4",
    "Bob's #2.mp4 # the second": "site/Bob's #2.mp4",
    "'Bob's #2.mp4'": "site/Bob's #2.mp4",
    "both.mp4": "site/both.mp4",
    "here.mp4": "here.mp4",
    "my clips/*.png": "site/my clips/*.png",
    "/dev/video63": "/dev/video63",
}


@pytest.mark.parametrize(
    ("encoding", "ending"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r\n"), ("utf-8", "\r")],
)
def test_a_list_as_people_type_and_save_it(tmp_path, monkeypatch, encoding, ending):
    monkeypatch.chdir(tmp_path)
    Path("site/my clips").mkdir(parents=True)
    for name in ("both.mp4", "site/my clips/a.png", *TYPED.values()):
        if name.endswith((".mp4", "a.png")):
            Path(name).touch()
    typed = TYPED | {(tmp_path / "site/Bob's #2.mp4").as_uri(): str(tmp_path / "site/Bob's #2.mp4")}
    text = ending.join(["# Cameras", "", *typed, "   ", "  #here.mp4"])
    Path("site/list.txt").write_bytes(text.encode(encoding, "ignore"))
    assert read_source_list(Path("site/list.txt")) == list(typed.values())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("none.mp4", "there is no file 'none.mp4'"),
        ("caf\u03b9.mp4", "save the list as UTF-8"),
        ("admin:secret@127.0.0.1/live", "neither a file nor an address"),
        ("password = secret", "neither a file nor an address"),
        ("rstp://admin:secret@127.0.0.1/live", "use a path, or an address"),
        ("rtsp://admin:secret", "not a valid address"),
        ("rtsp://admin:secret@127.0.0.1/live gate", "one source on each line"),
        ("gate rtsp://admin:secret@127.0.0.1/live", "one source on each line"),
        ("gate,rtsp://admin:secret@127.0.0.1/live", "one source on each line"),
        ("rtsp://127.0.0.1/a, rtsp://admin:secret@127.0.0.1/b", "one source on each line"),
        ('"rtsp://127.0.0.1/a","rtsp://admin:secret@127.0.0.1/b"', "one source on each line"),
        ('"rtsp://admin:secret@127.0.0.1/b', "quotes"),
    ],
)
def test_a_wrong_line_is_named_and_shows_no_password(tmp_path, line, cause):
    (path := tmp_path / "list.txt").write_text(f"{CAMERA}\n\n{line}\n")
    with pytest.raises(GraphError, match=f"^line 3 of .*list.txt': .*{cause}") as raised:
        read_source_list(path)
    assert "secret" not in str(raised.value)
