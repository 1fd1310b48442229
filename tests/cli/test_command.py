"""The `aclflow` command, run as users run it; and drivers that are missing or broken."""

import json
import os
import subprocess
import sys
import tomllib

import av
import pytest
from rich.console import Console
from typer.testing import CliRunner

from aclflow import Graph, cli
from aclflow import nodes as n
from aclflow.cli import progress
from aclflow.observe.stats import SourceStats, StageStats, Stats, latency_of
from tests.support.environment import ROOT, require


def python(*args, cwd=None, **variables):
    environment = {**os.environ, "COLUMNS": "200", **variables}
    return subprocess.run(
        [sys.executable, *map(str, args)], capture_output=True, text=True, cwd=cwd, env=environment
    )


def aclflow(*args, **options):
    return python("-m", "aclflow", *args, **options)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("clip") / "scene.mp4"
    with Graph(n.write_video(n.pattern(width=320, height=180, count=30), path)).run("cpu") as run:
        run.wait()
    return path


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_progress_table_shows_what_is_being_read_what_waits_and_a_stalled_sink():
    states = ["ended"] * 30 + ["waiting"] * 30 + ["running"] * 2
    sources = {f"{k}.mp4": SourceStats(0, 0, None, state, None, 0, 0, 0.0) for k, state in enumerate(states)}
    stages = {"2: write_jsonl": StageStats("host", 5, 3.0, 0.0, queued=7, stalled=3.2)}
    with (console := Console(width=200)).capture() as shown:
        console.print(progress._table(Stats(5, 0, 4.0, latency_of([]), sources, stages, {})))
    rows = [" ".join(row.split()) for row in shown.get().splitlines()]
    assert [row.split()[0] for row in rows[:2]] == ["60.mp4", "61.mp4"]
    assert rows[2] == "30.mp4 waiting for its turn"
    assert rows[-2:] == ["and 42 more 12 waiting, 30 ended", "2: write_jsonl stalled for 3 s 7 frames queued"]


def test_motion_writes_a_video_and_results(clip, tmp_path):
    ended = aclflow(
        "run",
        "motion",
        clip,
        "--output",
        "o.mp4",
        "--results",
        "r.jsonl",
        "--set",
        "min-area=99",
        cwd=tmp_path,
    )
    assert (ended.returncode, ended.stderr) == (0, "")
    assert "30 frames in" in ended.stdout
    assert "frames/s" in ended.stdout
    lines = lines_of(tmp_path / "r.jsonl")
    assert lines[0] == {"index": 0, "time": 0, "source": "scene.mp4", "boxes": []}
    assert [len(line["boxes"]) for line in lines[15:]] == [2] * 15
    with av.open(tmp_path / "o.mp4") as container:
        assert len(list(container.decode(video=0))) == 30


def test_several_sources_are_told_apart_and_a_missing_one_spoils_no_other(clip, tmp_path):
    for name in ("left/cam.mp4", "right/cam.mp4"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(clip.read_bytes())
    sources = clip, "left/cam.mp4", "right/cam.mp4", "none.mp4", "right/cam.mp4"
    outputs = "--results", "r.jsonl", "--output", "{source}.mkv"
    ended = aclflow("run", "motion", *sources, "--device", "cpu", *outputs, cwd=tmp_path)
    assert ended.returncode == 1
    assert "'none.mp4': No such file" in ended.stderr.splitlines()[-1]
    assert "none.mp4: 0 frames, failed" in ended.stdout
    lines = lines_of(tmp_path / "r.jsonl")
    first, *others = (
        [(line["index"], line["boxes"]) for line in lines if line["source"] == name]
        for name in ("scene.mp4", "left/cam.mp4", "right/cam.mp4", "right/cam.mp4#2")
    )
    assert (len(first), others) == (30, [first] * 3)
    assert len(list(tmp_path.glob("*.mkv"))) == 4


def test_a_pipeline_from_a_file(clip, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from aclflow import nodes as n\n"
        "def bright(frames, level=255, word=''):\n"
        "    mask = n.threshold(n.convert(frames, 'gray'), level)\n"
        "    return {'lit': n.count_nonzero(mask), 'mask': mask, 'word': n.map(lambda _: word, mask)}\n"
    )
    arguments = "--device cpu --set level=-1 --set word=a=b --results r.jsonl --output o.mkv".split()  # noqa: SIM905
    assert aclflow("run", "mine.py:bright", clip, *arguments, cwd=tmp_path).returncode == 0
    assert lines_of(tmp_path / "r.jsonl")[0] == {
        "index": 0,
        "time": 0,
        "source": "scene.mp4",
        "lit": 57600,
        "word": "a=b",
    }
    assert (tmp_path / "o.mkv").stat().st_size > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("motion none.mp4", "'none.mp4': No such file"),
        ("motion scene.mp4 --output ./scene.mp4", "is also the input"),
        ("motion scene.mp4 --device cuda", "unknown device 'cuda'"),
        ("motion scene.mp4 --set speed=3", "threshold, min_area, ignore or shadows"),
        ("motion scene.mp4 --set threshold=high", "threshold='high'"),
        ("notion scene.mp4", "unknown pipeline 'notion'; use"),
        ("none.py:f scene.mp4", "no pipeline file 'none.py'"),
        ("motion --trace scene.mp4", "--trace would replace 'scene.mp4'"),
    ],
)
def test_an_error_is_one_line(clip, arguments, message):
    size = clip.stat().st_size
    ended = aclflow("run", "--device", "cpu", *arguments.split(), cwd=clip.parent)
    [line] = ended.stderr.splitlines()
    assert (ended.returncode, clip.stat().st_size) == (1, size)
    assert message in line


def test_the_version_is_the_projects():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    ended = CliRunner().invoke(cli.app, ["--version"])
    assert (ended.exit_code, ended.stdout) == (0, f"aclflow {version}\n")


MINE = """
def f(frames, level=1, on=False, *more):
    return {"video": frames.nothing}

def g(frames, level):
    pass
"""


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("mine.py", "name a function of mine.py; use mine.py:f or mine.py:g"),
        ("mine.py:g", "give it with --set level=VALUE"),
        ("rtsp://admin:secret@127.0.0.1/a", "unknown pipeline 'rtsp://admin:***@127.0.0.1/a'"),
        ("mine.py:f --set level={[]:1}", "has no attribute 'nothing'"),
        ("mine.py:f --set more=1", "use NAME=VALUE with level or on"),
        ("mine.py:f --set on=no", "use on=true or on=false"),
        ("mine.py:f --set on=true level=3", "write --set before each"),
        ("mine.py:f --results mine.py", "--results would replace 'mine.py'"),
        ("mine.py:f --results -", "cannot write to standard output"),
    ],
)
def test_a_slip_of_the_hand_is_explained_and_loses_nothing(words, message, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(MINE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["aclflow", "run", *words.split()])
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # typer replaces it
    with pytest.raises(SystemExit) as ended:
        cli.main()
    assert message in ended.value.code
    assert [path.read_text() for path in tmp_path.iterdir()] == [MINE]


THREE_RUNS = """
import numpy as np
from aclflow import Graph, nodes as n
for _ in range(3):
    with Graph(out=n.add(n.frames([np.ones((2, 2), "uint8")]), 1)).run() as run:
        assert next(run)["out"].sum() == 8
print(*run.stats().devices)
"""


def stand_in_drivers(folder, body):
    """Variables under which importing a driver runs `body`."""
    for name in ("pyopencl", "moderngl"):
        (folder / f"{name}.py").write_text(body)
    return {
        "PYTHONPATH": f"{folder}{os.pathsep}{os.environ.get('PYTHONPATH', '')}",
        "XDG_CACHE_HOME": str(folder),
    }


def test_a_driver_that_aborts_costs_one_warning(tmp_path):
    variables = stand_in_drivers(
        tmp_path, "import os, sys\nprint('bad firmware', file=sys.stderr)\nos.abort()"
    )
    ended = python("-c", THREE_RUNS, **variables)
    [warning] = ended.stderr.splitlines()
    assert (ended.returncode, ended.stdout) == (0, "cpu\n")
    assert "bad firmware" in warning
    assert "bad firmware); install" in aclflow("devices", **variables).stdout


def test_with_no_driver_at_all_numpy_is_used_quietly(tmp_path, clip):
    variables = stand_in_drivers(tmp_path, "")
    (tmp_path / "pyopencl.py").write_text(
        "import os, sys\n"
        "paths, sys.path = sys.path, [each for each in sys.path if each != os.path.dirname(__file__)]\n"
        "del sys.modules['pyopencl']\n"
        "import pyopencl\n"
        "sys.path, pyopencl.get_platforms = paths, list"
    )
    variables["__EGL_VENDOR_LIBRARY_FILENAMES"] = str(tmp_path / "none.json")
    ended = python("-c", THREE_RUNS, **variables)
    assert (ended.stdout, ended.stderr) == ("cpu\n", "")
    assert "apt install pocl" in aclflow("run", "motion", clip, "--device", "cl", **variables).stderr


def test_a_missing_linker_never_takes_the_program_down(tmp_path):
    require("cl")
    variables = {"PATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), "COMPILER_PATH": str(tmp_path)}
    ended = python("-c", THREE_RUNS, **variables)
    assert ended.returncode == 0
    assert len(ended.stderr.splitlines()) <= 1


def test_drivers_leave_signal_handlers_alone(every_device):
    script = f"""
import os, signal
seen = []
signal.signal(signal.SIGUSR1, lambda *_: seen.append(1))
{THREE_RUNS.replace(".run()", ".run('cl')")}
os.kill(os.getpid(), signal.SIGUSR1)
print(seen)
"""
    assert python("-c", script).stdout.endswith("[1]\n")


def test_frames_that_keep_growing_do_not_abort_pocl():
    script = """
import numpy as np
from aclflow import Graph, nodes as n
masks = n.frames(np.ones((16 * k, 700), "uint8") for k in range(1, 150))
with Graph(boxes=n.blobs(masks)).run("cl", depth=8) as run:
    print(sum(len(frame["boxes"]) for frame in run))
"""
    require("cl")
    assert python("-c", script).stdout == "149\n"


def test_importing_loads_no_driver_or_codec():
    script = "import sys, aclflow; print({'av', 'moderngl', 'pyopencl', 'rich'} & set(sys.modules))"
    assert python("-c", script).stdout == "set()\n"
