"""Reloading a site file while it runs."""

from collections import defaultdict
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import local_rtsp
import pytest

from aclflow.config.applying import RunningSite
from aclflow.config.loading import SiteFile
from aclflow.config.problems import ConfigError
from aclflow.config.site import Site
from tests.support import footage
from tests.support.cameras import RtspCamera, command_lines
from tests.support.sites import PIPELINE, lines_so_far, serving

HEAD = 'pipeline = "mine.py:echo"\nrun.device = "cpu"\n'
TRIANGLE = "[[0, 0], [1, 0], [0, 1]]"


def camera(name, more="", file="64.mp4"):
    return f'[cameras.{name}]\nurl = "{file}"\npace = true\nreconnect = true\n{more}\n'


class Watched:
    """A site that runs in this process, and all that each of its cameras has given."""

    def __init__(self, file, running, run):
        self.file, self.running, self.run = file, running, run
        self.frames = defaultdict(list)

    def reload(self, text):
        self.file.write_text(HEAD + text)
        return self.running.reload()

    def until(self, name, **wanted):
        for _, frame in zip(range(3000), self.run, strict=False):
            self.frames[frame.source].append(frame)
            if frame.source == name and wanted.items() <= frame["seen"].items():
                return
        raise AssertionError(f"{name} never had {wanted}")

    def history(self, name, key):
        """The values that a camera has had, without repeats."""
        values = [frame["seen"][key] for frame in self.frames[name]]
        return [each for at, each in enumerate(values) if not at or each != values[at - 1]]


@contextmanager
def watching(folder, text, **run):
    (folder / "mine.py").write_text(PIPELINE)
    for width in (64, 96):
        footage.make(folder / f"{width}.mp4", [0] * 50, size=(48, width), rate=50)
    (file := folder / "site.toml").write_text(HEAD + text)
    site = Site(SiteFile(file, run=run))
    started = site.run()
    if run:
        started._executor.coordinator.wants_values = True
    with started:
        yield Watched(file, RunningSite(site, started), started)


def change_everything(folder, **run):
    """Each camera must see only its own values, and one that is left alone must never start again."""
    steady = camera("steady", "params.level = 3")
    with watching(folder, steady + camera("a") + camera("gone"), **run) as site:
        for name in ("steady", "a", "gone"):
            site.until(name)
        assert site.running.reload() == []

        common = f"params.level = 5\nparams.own = 8\nparams.gain = 1\nzones.all = {TRIANGLE}\n"
        own = f"params.level = 6\nzones.own = {TRIANGLE}"
        changes = site.reload(common + steady + camera("a") + camera("new", own))
        assert changes[:2] == ["added new", "removed gone"]
        site.until("a", level=5, own=8, zones=["all"])
        site.until("new")
        assert any(site.until("a") or "gone" not in site.run.stats().sources for _ in range(1000))

        changes = site.reload(common + steady + camera("a", own) + camera("new", own, "96.mp4"))
        assert changes == ["reopened new", "set level, zones for a"]
        site.until("a", level=6, zones=["own"])
        site.until("new", width=96)

        site.reload(common + steady + camera("a") + camera("new", own, "96.mp4"))
        site.until("a", level=5, zones=["all"])
        site.reload(steady + camera("a") + camera("new", own, "96.mp4"))
        site.until("a", level=1, own=7, zones=[])
        site.until("steady", own=7)

    assert site.history("a", "level") == [1, 5, 6, 5, 1]
    assert (site.history("new", "level"), site.history("new", "zones")) == ([6], [["own"]])
    assert site.history("steady", "level") == [3]
    indices = [frame.index for frame in site.frames["steady"]]
    assert indices == sorted(set(indices))


@pytest.mark.parametrize("run", [{}, {"processes": 2}], ids=["one process", "workers"])
def test_cameras_and_values_change_without_disturbing_the_others(tmp_path, run):
    change_everything(tmp_path, **run)


@pytest.mark.parametrize("run", [{}, {"processes": 1}], ids=["one process", "workers"])
def test_the_only_camera_can_be_replaced(tmp_path, run):
    with watching(tmp_path, camera("a"), **run) as site:
        site.until("a")
        assert site.reload(camera("a", file="96.mp4")) == ["reopened a"]
        site.until("a", width=96)
        assert site.reload(camera("b")) == ["added b", "removed a"]
        site.until("b")


def test_a_bad_file_or_a_change_that_needs_a_restart_changes_nothing(tmp_path):
    valid = camera("a", "params.level = 9", "96.mp4") + camera("b")
    faults = {
        "line 3": "oops\n",
        "params.gain: this value is not valid": "params.gain = true\n",
        "params.level: .* one number": "params.level = [1, 2]\n",
        "params.label: changing it needs a restart": "params.label = 'b'\n",
        "results: changing it needs a restart": "results.path = 'r.jsonl'\n",
        "run.processes: changing it needs a restart": "run.processes = 2\n",
    }
    with watching(tmp_path, camera("a")) as site:
        for words, fault in faults.items():
            with pytest.raises(ConfigError, match=words):
                site.reload(fault + valid)
        site.file.write_text(HEAD.replace("mine.py:echo", "motion") + camera("b"))
        with pytest.raises(ConfigError, match="pipeline: changing it needs a restart"):
            site.running.reload()
        for _ in range(10):
            site.until("a")
        assert (site.history("a", "level"), site.history("a", "width")) == ([1], [64])
        assert list(site.run.stats().sources) == ["a"]
        assert site.reload(valid) == ["added b", "reopened a", "set level for a"]


def test_polygons_to_ignore_can_be_added_for_one_camera(tmp_path):
    footage.make(tmp_path / "moving.mp4", ([0] * 10 + [3] * 5) * 4, size=(96, 128), rate=50)
    text = (
        HEAD.replace("mine.py:echo", "motion")
        + camera("a", file="moving.mp4")
        + camera("b", file="moving.mp4")
    )
    (file := tmp_path / "site.toml").write_text(text)
    site = Site(SiteFile(file))
    with site.run() as run:
        running = RunningSite(site, run)
        assert any(len(frame["boxes"]) for frame in islice(run, 1000) if frame.source == "b")
        file.write_text(f"{text}params.ignore = [[0, 0], [1, 0], [1, 1], [0, 1]]")
        assert running.reload() == ["set ignore for b"]
        counts = {"a": [], "b": []}
        while min(map(len, counts.values())) < 100:
            counts[(frame := next(run)).source].append(len(frame["boxes"]))
        assert any(counts["a"][40:]) and not any(counts["b"][40:])


def test_a_value_whose_default_the_graph_cannot_take_is_not_removed(tmp_path):
    with watching(tmp_path, "params.level = [1, 2]\n" + camera("a")) as site:
        with pytest.raises(ConfigError, match=r"params\.level: changing it needs a restart"):
            site.reload(camera("b"))
        assert list(site.run.stats().sources) == ["a"]


def test_a_camera_that_has_failed_leaves_the_rest_running_and_a_reload_starts_it_again(tmp_path):
    (tmp_path / "broken.mp4").write_text("no video")
    with watching(tmp_path, camera("a") + '[cameras.b]\nurl = "broken.mp4"\nparams.level = 4') as site:
        while site.run.stats().sources["b"].state != "failed":
            site.until("a")
        footage.make(tmp_path / "broken.mp4")
        assert site.running.reload() == ["reopened b"]
        site.until("b", level=4)


def test_sighup_takes_a_rotated_password_which_nothing_shows(tmp_path, monkeypatch):
    monkeypatch.setattr(local_rtsp, "PASSWORD", password := "hunter2@#$!&=+")
    monkeypatch.setattr(
        local_rtsp, "CONFIGURATION", local_rtsp.CONFIGURATION.replace("{password}", "'{password}'")
    )
    gate = RtspCamera(tmp_path)
    address = gate.address.replace(f":{password}", "")
    gate.address = gate.address.replace(password, "hunter2%40%23%24%21%26%3D%2B")
    footage.make(tmp_path / "64.mp4")
    (tmp_path / "mine.py").write_text(PIPELINE)
    (secret := tmp_path / "secret").write_text("hunter2-old\n")
    text = f"{HEAD}results.path = 'r.jsonl'\npassword.file = 'secret'\ncameras.gate.url = '{address}'\n{camera('a')}"
    (file := tmp_path / "site.toml").write_text(text)
    results = tmp_path / "r.jsonl"
    gate.start()
    try:
        with serving(file, "--processes", "2") as service:
            service.until(
                lambda: (
                    lines_so_far(results, "a")
                    and any("gate" in line or "127" in line for line in service.log)
                )
            )
            assert not lines_so_far(results, "gate")
            secret.write_text(f"{password}\n")
            file.write_text(f"{text}fsp = 2\n")
            refusal = service.reload()
            assert "cameras.a.fsp: unknown key" in refusal and "was not reloaded" in refusal
            file.write_text(text)
            assert service.reload().endswith("site.toml: reopened gate\n")
            service.until(lambda: lines_so_far(results, "gate"))
            commands = [Path(f"/proc/{service.process.pid}/cmdline").read_text()]
            commands += command_lines(service.process.pid)
    finally:
        gate.kill()
    assert len(commands) >= 3 and not any("worker" in line for line in service.log)
    assert "hunter2" not in "".join([*commands, *service.log, service.summary, results.read_text()])
