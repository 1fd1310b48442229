"""Reading a site file: its errors, its paths, its passwords, and the ways in which people save it."""

import re
import traceback
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from typer.testing import CliRunner

from aclflow import cli
from aclflow.config.applying import RunningSite
from aclflow.config.loading import SiteFile
from aclflow.config.problems import ConfigError
from aclflow.config.schema import Camera, Config, Secret
from aclflow.config.site import Site, reading_of
from aclflow.config.validation import _table_in
from tests.cli.test_command import aclflow, lines_of
from tests.support import footage, manual
from tests.support.environment import ROOT, require
from tests.support.sites import PIPELINE

PASSWORD = "p@ss:w/o#r%41d$HOME ?{x}\\'\"\u00e9"
GATE = '[cameras.gate]\nurl = "rtsp://admin@127.0.0.1/main"\n'
MOTION = f'pipeline = "motion"\n{GATE}'


@pytest.fixture
def site(tmp_path):
    def read(text, **options):
        (tmp_path / "site.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Site(SiteFile(tmp_path / "site.toml", **options))

    return read


@pytest.fixture
def problems(site, tmp_path):
    """Gives each problem's message by its key. No part of the error may hold the password `hunter2`."""

    def read(text):
        with pytest.raises(ConfigError) as raised:
            site(text)
        assert "hunter2" not in "".join(traceback.format_exception(raised.value))
        prefix = f"{tmp_path / 'site.toml'}: "
        assert all(line.startswith(prefix) for line in raised.value.lines)
        return dict(line.removeprefix(prefix).split(": ", 1) for line in raised.value.lines)

    return read


def test_every_problem_is_reported_at_once_with_its_key_and_what_is_valid(problems):
    found = problems("""
        pipeline = "motion"
        device = "cpu"
        password = "hunter2"
        params = { treshold = 3, min_area = -4, threshold = "25" }
        run = { proceses = 2, preview = 1.5, device = "gpu" }
        [cameras.gate]
        url = "rtsp://admin:hunter2#@gate/stream"
        lines.door = [[0, 0], [100, 2]]
        params.threshold = [1, 2]
        [cameras."front door"]
        uri = "rtsp://admin:hunter2@door/stream"
        password = { env = "NO_SUCH_VARIABLE" }
        [cameras.yard]
        url = "admin:hunter2@yard/stream"
        substream = ["rtsp://admin:hunter2@yard/small"]
        password = { env = "hunter2" }
        zones.lawn = [[0, 0], [1, 1], [0, 1]]
        [video]
        path = "one.mp4"
        [results]
        path = "results.jsonl"
        streams = ["box"]
        [segments]
        path = "/no/such/disk/{source}/{time}.mp4"
        keep_bytes = "1,5 GB"
        keep_days = 0
    """)
    expected = {
        "device": "belongs under [run]",
        "password": '{ env = "NAME" }',
        "params.treshold": "did you mean threshold?",
        "params.min_area": "at least 0",
        "params.threshold": "a number, without quotes",
        "run.proceses": "did you mean processes?",
        "run.preview": "a port such as 8000",
        "run.device": "'cpu'",
        "cameras.gate.url": "%23",
        "cameras.gate.lines.door": "from 0 to 1",
        "cameras.gate.lines": "takes no lines",
        "cameras.gate.params.threshold": "one number",
        'cameras."front door".uri': "did you mean url?",
        'cameras."front door".url': "missing",
        'cameras."front door".password': "NO_SUCH_VARIABLE is not set",
        "cameras.yard.url": "neither a file nor an address",
        "cameras.yard.substream": "the address of",
        "cameras.yard.password": "is not set",
        "cameras.yard.zones": "takes no zones",
        "video.path": "{source}",
        "results.streams": "did you mean boxes?",
        "segments.path": "no folder '/no/such/disk'",
        "segments.keep_bytes": '"500 GB"',
        "segments.keep_days": "above 0",
    }
    assert sorted(found) == sorted(expected)
    assert {key: found[key] for key, words in expected.items() if words not in found[key]} == {}


@pytest.mark.parametrize(
    ("text", "key", "words"),
    [
        (GATE, "pipeline", "missing"),
        ('pipeline = "motion"', "cameras", "[cameras.gate]"),
        ('pipeline = "motion"\n[cameras]', "cameras", "there is none"),
        ('pipeline = "motion"\n[[cameras]]\nurl = "hunter2"', "cameras", "[cameras.gate]"),
        ('pipeline = "motion"\ncameras.a = "rtsp://a:hunter2@b"', "cameras.a", "with its url"),
        (f'pipeline = "cont"\n{GATE}', "pipeline", "count"),
        (f'pipeline = "count"\n{GATE}', "pipeline", "model"),
        (f'pipeline = "edges"\n{GATE}params.size = 3', "cameras.gate.params.size", "cannot differ"),
        (f'pipeline = "edges"\n{GATE}[clips]\npath = "{{time}}.mp4"', "clips", "needs a trigger"),
        (MOTION + "password.file = 'hunter2'", "cameras.gate.password", "No such file"),
        (MOTION + "password.credential = 'camera'", "cameras.gate.password", "LoadCredential"),
        (MOTION + "password = { env = 'A', file = 'b' }", "cameras.gate.password", "one place"),
        (MOTION.replace("admin@", "") + "password.env = 'PATH'", "cameras.gate.password", "no place"),
        (MOTION.replace("admin@", "admin:${A}@"), "cameras.gate.url", "not expanded"),
        (MOTION.replace("main", "{password}") + "password.env = 'PATH'", "cameras.gate.url", "logs would"),
        (MOTION + "[run]\nprocesses = 2\ncluster = 'auto'", "run.cluster", "give one"),
        (MOTION + "[run]\npreview = '0.0.0.0:80'", "run.preview", "token"),
        (MOTION + "[results]\npath = 'site.toml'", "results.path", "this file itself"),
        (MOTION + "[video]\npath = 'rtsp:/a:hunter2@b/c'", "video.path", "address"),
        (MOTION + "[events]", "events", "nothing would receive"),
        (MOTION + "[events]\n[results]\npath = 'r.jsonl'\nstreams = ['boxes']", "events", 'add "events"'),
        (MOTION + "[publish]\nurl = 'mqtt://127.0.0.1/a'", "publish", "nothing to send"),
        (MOTION + '[results]\npath = "out\\new.jsonl"', "results.path", "backslash"),
        (MOTION + "[results]\npath = 'C:\\out.jsonl'", "results.path", "Windows"),
        (MOTION + '[results]\npath = "out\\site.jsonl"', "line 5", "backslash"),
        (MOTION + "substream = \u201crtsp://a:hunter2@b\u201d", "line 4", "curly"),
        (MOTION + 'substream = "rtsp://a:hunter2@b\u201d\n', "line 4", "curly"),
        (MOTION + "substream = rtsp://a:hunter2@b", "line 4", "in quotes"),
        (MOTION + "fps\u00a0= 2", "line 4", "no-break space"),
        (MOTION + "fps = 0,5", "line 4", "comma"),
        (MOTION + "keyframes = True", "line 4", "lower case"),
        (MOTION + "fps: 2", "line 4", "key = value"),
        (MOTION + GATE, "line 4", "twice"),
    ],
)
def test_a_mistake_is_the_only_problem_and_its_cause_is_named(problems, text, key, words):
    found = problems(text)
    assert list(found) == [key] and words in found[key]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_reads_the_same_however_it_was_saved(site, tmp_path, encoding, ending):
    text = f"# Cam\u00e9ra de l'entr\u00e9e, c\u00f4t\u00e9 rue\n{MOTION}[results]\npath = 'out\\entr\u00e9e.jsonl'\n"
    config = site(text.replace("\n", ending).encode(encoding)).config
    assert config.results.path == str(tmp_path / "out" / "entr\u00e9e.jsonl")


@pytest.mark.parametrize("place", ["env", "file", "credential"])
def test_a_password_may_have_any_character(site, tmp_path, monkeypatch, place):
    (tmp_path / "SECRET").write_bytes(f"{PASSWORD}\r\n".encode())
    monkeypatch.setenv("SECRET", PASSWORD)
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    read = site(f"""
        pipeline = "motion"
        password.{place} = "SECRET"
        cameras.user.url = "rtsp://admin@127.0.0.1:554/main"
        cameras.query.url = "http://127.0.0.1/flv?user=admin&password={{password}}"
        cameras.open.url = "http://127.0.0.1/public?mail=a@b"
    """)
    user, query, public = (urlsplit(each.url) for each in read.config.cameras.values())
    assert (user.username, unquote(user.password), user.hostname) == ("admin", PASSWORD, "127.0.0.1")
    assert unquote(query.query.partition("&password=")[2]) == PASSWORD
    assert public.geturl() == "http://127.0.0.1/public?mail=a@b"
    assert "p%40ss" not in repr([read.config, read.sources, [s._origin for s in read.sources.values()]])


def test_a_password_that_rtsp_would_cut_short_is_refused(problems, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2" + "#" * 40)
    assert "too long" in problems(MOTION + "password.env = 'SECRET'")["cameras.gate.url"]


def test_the_main_stream_is_opened_only_to_be_recorded(site):
    text = MOTION + "substream = 'rtsp://127.0.0.1/small'\n"
    assert reading_of(site(text).config, "gate") == {"uri": "rtsp://127.0.0.1/small", "hardware": False}
    recorded = site(text + "[segments]\npath = '{source}-{time}.mp4'\nkeep_bytes = '1.5 GB'").config
    assert reading_of(recorded, "gate")["record"] == "rtsp://admin@127.0.0.1/main"
    assert recorded.segments.keep_bytes == 1_500_000_000


@pytest.fixture
def files(tmp_path):
    """A site of two files, whose paths are all relative."""
    (folder := tmp_path / "site").mkdir()
    footage.make(folder / "a.mp4")
    (folder / "words.txt").write_text("found")
    (folder / "mine.py").write_text(
        f"{PIPELINE}\ndef worded(frames, words, level: float | Param = 1):\n"
        "    assert open(words).read() == 'found'\n"
        "    return echo(frames, level, Param({}))"
    )
    (folder / "site.toml").write_text("""
        pipeline = "mine.py:worded"
        params = { words = "words.txt", level = 5, own = 8 }
        run.device = "cpu"
        cameras.whole.url = "a.mp4"
        cameras.cut = { url = "a.mp4", start = 1, end = 2, params.level = 6 }
        results.path = "out/results.jsonl"
        video.path = "out/video/{source}.mp4"
    """)
    return folder


@pytest.mark.parametrize("options", [[], ["--processes", "2"]])
def test_a_site_of_files_runs_from_another_folder_with_each_cameras_values_from_its_first_frame(
    files, options
):
    ended = aclflow("run", "--config", "site/site.toml", *options, cwd=files.parent)
    assert (ended.returncode, ended.stderr) == (0, "")
    lines = lines_of(files / "out" / "results.jsonl")
    seen = sorted((line["source"], line["seen"]["level"], line["seen"]["own"]) for line in lines)
    assert seen == [("cut", 6, 8)] * 10 + [("whole", 5, 8)] * 30
    assert footage.numbers_in(files / "out" / "video" / "cut.mp4") == list(range(10, 20))


def test_text_may_differ_between_cameras(site, files):
    (files / "mine.py").write_text(
        "from aclflow import Param, nodes as n\n"
        "def titled(frames, title: str | Param = 'none'):\n"
        "    return {'title': n.map(lambda _, title: title, frames, title)}"
    )
    cameras = "cameras.a = { url = 'site/a.mp4', params.title = 'Gate' }\ncameras.b.url = 'site/a.mp4'"
    read = site(f"pipeline = 'site/mine.py:titled'\nrun.device = 'cpu'\n{cameras}")
    with read.run() as run:
        RunningSite(read, run)
        assert {(frame.source, frame["title"]) for frame in run} == {("a", "Gate"), ("b", "none")}


def test_check_writes_nothing_and_gives_a_line_for_each_problem(files):
    before = sorted(files.rglob("*"))
    checked = CliRunner().invoke(cli.app, ["check", str(file := files / "site.toml")])
    assert checked.stdout.endswith("is valid. Cameras: whole, cut. Outputs: results, video.\n")
    assert sorted(files.rglob("*")) == before
    file.write_text(MOTION + "password.credential = 'camera'\n")
    assert CliRunner().invoke(cli.app, ["check", "--no-passwords", str(file)]).exit_code == 0
    file.write_text(MOTION + "fsp = 2\ntimeout = -1\n")
    ended = aclflow("check", "site.toml", cwd=files)
    assert ended.returncode == 1
    keys = re.findall(r"^aclflow: error: site.toml: cameras.gate.(\w+): ", ended.stderr, re.MULTILINE)
    assert sorted(keys) == ["fsp", "timeout"]


def test_explain_and_tune_take_the_file_and_write_none_of_its_outputs(files):
    config = ["--config", str(file := files / "site.toml")]
    file.write_text(re.sub(r".*(mine.py|words).*|, params.level = 6", "", file.read_text()))
    explained = CliRunner().invoke(cli.app, ["explain", "edges", *config], catch_exceptions=False)
    assert "canny" in explained.stdout
    tuning = ["--device", require("cpu"), "--file", str(files / "tuning.json"), "--frames", "2"]
    tuned = CliRunner().invoke(cli.app, ["tune", "edges", *config, *tuning], catch_exceptions=False)
    assert "nothing to tune" in tuned.stdout
    assert not (files / "out").exists()


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("run", "--config, or name a pipeline"),
        ("run --config a.toml --results b.jsonl", "under [results]"),
        ("run --config a.toml --start 0", "under [cameras.NAME]"),
        ("run motion a.mp4 --config a.toml", "SOURCE cannot"),
        ("run motion --fps 2", "--fps is for videos"),
    ],
)
def test_options_that_would_be_ignored_are_refused(words, advice):
    assert advice in str(CliRunner().invoke(cli.app, words.split()).exception)


def test_the_command_cuts_a_file_and_writes_a_playlist(files):
    words = "run edges a.mp4 --device cpu --start 1 --end 2.5 --fps 5 --results r.jsonl --output live.m3u8"
    assert aclflow(*words.split(), cwd=files).stderr == ""
    assert [line["time"] for line in lines_of(files / "r.jsonl")] == pytest.approx(np.arange(1, 2.5, 0.2))
    assert len(footage.played(files / "live.m3u8")) == 8
    aclflow(*words.split()[:5], "--keyframes", "--results", "k.jsonl", cwd=files)
    assert [line["time"] for line in lines_of(files / "k.jsonl")] == [0, 1, 2]


def test_a_mosaic_of_all_cameras_and_rotated_results(files):
    text = (files / "site.toml").read_text().replace("video/{source}.mp4", "all.mp4")
    (files / "site.toml").write_text(f"{text}\nvideo.mosaic = true\nresults.rotate_bytes = '1 kB'")
    site = Site(SiteFile(files / "site.toml"))
    with site.run() as run:
        RunningSite(site, run)
        run.wait()
    parts = list(files.glob("out/results*.jsonl"))
    assert sum(len(lines_of(each)) for each in parts) == 40 and max(p.stat().st_size for p in parts) <= 1000
    assert len(footage.played(files / "out" / "all.mp4")) > 1


def test_the_manual_lists_every_key_and_no_other():
    keys = set()
    for name, field in Config.model_fields.items():
        table = _table_in(field.annotation)
        if table in (None, Secret):
            keys.add(name)
        else:
            keys |= {f"{'cameras.NAME' if table is Camera else name}.{key}" for key in table.model_fields}
    rows = [row for row in manual.rows(ROOT / "docs" / "site-file.md") if len(row) == 3]  # the keys' tables
    assert {key for row in rows for key in re.findall(r"`([\w.]+)`", row[0])} == keys


def test_the_examples_file_is_valid_with_the_units_credential(tmp_path, monkeypatch):
    unit = (ROOT / "examples" / "aclflow.service").read_text()
    (tmp_path / re.search(r"^LoadCredential=(\w+):", unit, re.MULTILINE)[1]).write_text("hunter2\n")
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    text = (ROOT / "examples" / "site.toml").read_text()
    (tmp_path / "site.toml").write_text(text.replace("/var/lib/aclflow", str(tmp_path)))
    cameras = Site(SiteFile(tmp_path / "site.toml")).config.cameras
    assert {urlsplit(each.url).password for each in cameras.values()} == {"hunter2"}
    assert "ExecReload=kill -HUP $MAINPID" in unit
