"""Which segments are deleted, and above all which are not."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from aclflow.io.naming import PathPattern
from aclflow.io.output_file import OutputFile
from aclflow.io.recording import ages
from aclflow.io.recording.retention import Retention, Segment
from aclflow.io.recording.settings import Limits

DAY = 86_400
INDEX_NAME = ".aclflow-segments-9e8e53590462395a.sqlite"  # that of the pattern {time}.mp4


class Machine:
    """The clocks, as `ages` sees them."""

    def __init__(self, monkeypatch):
        self.boot, self.uptime, self.date = "first", 100.0, 1.8e9
        monkeypatch.setattr(ages, "time", self)
        monkeypatch.setattr(ages, "boot_and_uptime", lambda: (self.boot, self.uptime))

    def time(self):
        return self.date

    def monotonic(self):
        return self.uptime

    def run_for(self, days):
        self.uptime, self.date = self.uptime + days * DAY, self.date + days * DAY


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


def sink(folder, days=None, most=None, pattern="{time}.mp4"):
    return Retention(PathPattern(folder / pattern), Limits(days, most))


def write(retention, path, source="door", finished=True):
    """Writes 100 bytes as a sink does. An unfinished file is returned still locked."""
    path.parent.mkdir(exist_ok=True)
    path.touch()
    file = OutputFile(path, "keep")
    retention.note(segment := Segment(path, source, is_first=True), 0)
    file.start().write(path.name.encode().ljust(100))
    retention.note(segment, 100)
    if finished:
        file.close()
        retention.note(segment, None)
    retention.store_notes()
    return file


def left(retention, folder):
    retention.apply()
    return "".join(sorted(path.stem for path in folder.rglob("*.mp4")))


def test_the_oldest_go_first_after_a_restart_and_strangers_stay(tmp_path):
    (tmp_path / "s.mp4").write_bytes(bytes(1000))
    for name in "cab":
        write(sink(tmp_path), tmp_path / f"{name}.mp4")
    write(restarted := sink(tmp_path, most=250), tmp_path / "d.mp4")
    assert left(restarted, tmp_path) == "bds"


def test_a_file_in_use_stays_and_one_that_a_crash_left_takes_its_turn(tmp_path):
    file = write(sink(tmp_path, most=150), tmp_path / "a.mp4", finished=False)
    write(other := sink(tmp_path, most=150), tmp_path / "b.mp4", "yard")
    assert left(other, tmp_path) == "a"
    file.close()
    write(other, tmp_path / "c.mp4", "yard")
    assert left(other, tmp_path) == "c"


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize("kind", ["rewritten", "link"])
def test_another_file_that_has_taken_a_listed_name_stays(tmp_path, finished, kind):
    write(retention := sink(tmp_path, most=1), path := tmp_path / "a.mp4", finished=finished).close()
    if kind == "link":
        path.symlink_to(path.rename(tmp_path / "kept"))
    else:
        path.write_bytes(bytes(100))
    assert left(retention, tmp_path) == "a" and path.exists()


def test_a_file_that_is_finished_before_its_index_is_told_stays_listed(tmp_path):
    (path := tmp_path / "a.mp4").touch()
    (writer := sink(tmp_path, most=1)).note(segment := Segment(path, "door", is_first=True), 0)
    writer.store_notes()
    path.write_bytes(bytes(100))
    writer.note(segment, None)
    assert left(sink(tmp_path, most=1), tmp_path) == "a"
    assert left(writer, tmp_path) == ""


def test_files_that_someone_removed_do_not_count(tmp_path):
    retention = sink(tmp_path, most=250)
    for name in "abc":
        write(retention, tmp_path / f"{name}.mp4")
    (tmp_path / "c.mp4").unlink()
    assert left(retention, tmp_path) == "ab"


def test_a_long_backlog_goes_in_one_pass_with_its_folders(tmp_path):
    retention = sink(tmp_path, most=100)
    for number in range(70):
        write(retention, tmp_path / str(number // 10) / f"{number}.mp4")
    assert left(retention, tmp_path) == "69" and [each.name for each in tmp_path.glob("?")] == ["6"]


def test_age_is_the_time_that_has_passed(tmp_path, machine):
    write(retention := sink(tmp_path, days=2), tmp_path / "a.mp4")
    machine.run_for(1.5)
    write(retention, tmp_path / "b.mp4")
    assert left(retention, tmp_path) == "ab"
    machine.run_for(1)
    assert left(retention, tmp_path) == "b"
    machine.run_for(1.1)  # with the program stopped
    assert left(sink(tmp_path, days=2), tmp_path) == ""


@pytest.mark.parametrize("step", [-1.8e9, 3000 * DAY])
@pytest.mark.parametrize("between", ["nothing", "restart", "reboot"])
def test_a_step_of_the_clock_expires_nothing(tmp_path, machine, step, between):
    write(retention := sink(tmp_path, days=1), tmp_path / "a.mp4")
    machine.run_for(0.6)
    retention.apply()
    for sign, name in (1, "b"), (-1, "c"):
        machine.date += sign * step
        if between == "reboot":
            machine.boot, machine.uptime = name, 500 * DAY
        retention = retention if between == "nothing" else sink(tmp_path, days=1)
        write(retention, tmp_path / f"{name}.mp4")
        assert left(retention, tmp_path).startswith("a")
    machine.run_for(0.6)
    assert left(retention, tmp_path) == "bc"


def test_sinks_in_one_folder_leave_each_other_alone(tmp_path):
    write(sink(tmp_path, most=1, pattern="{index}.mp4"), tmp_path / "a.mp4")
    write(sink(tmp_path, days=30), tmp_path / "b.mp4", "yard")
    write(running := sink(tmp_path, days=7), tmp_path / "c.mp4")
    file = write(running, tmp_path / "d.mp4", finished=False)
    write(strict := sink(tmp_path, most=1), tmp_path / "e.mp4")
    assert left(strict, tmp_path) == "abcd"
    file.close()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("PRAGMA user_version = 2", "has version 2"),
        ("UPDATE totals SET size = 9999", "is damaged"),
        ("UPDATE segments SET path = CAST('../a.mp4' AS BLOB) WHERE id = 2", "is damaged"),
        ("UPDATE segments SET finished = 'x' WHERE id = 2", "is damaged"),
        ("DELETE FROM clock", "is damaged"),
        (None, "is damaged"),
    ],
)
def test_a_damaged_or_newer_index_deletes_nothing(tmp_path, caplog, change, message):
    for name in "ab":
        write(sink(tmp_path, most=1), tmp_path / f"{name}.mp4")
    [index] = tmp_path.glob(".aclflow-*")
    if change is None:
        index.write_bytes(index.read_bytes()[:5000])
    else:
        with closing(sqlite3.connect(index, isolation_level=None)) as database:
            database.execute(change)
    before, retention = index.read_bytes(), sink(tmp_path, most=1)
    assert left(retention, tmp_path) == left(retention, tmp_path) == "ab"
    assert message in retention.error and len(caplog.messages) == 1 and index.read_bytes() == before


def test_a_stored_index_of_version_1_is_read(tmp_path):
    """It lists c, a and b in that order, with no limits."""
    shutil.copy(Path(__file__).with_name("index-version-1.sqlite"), tmp_path / INDEX_NAME)
    for name in "abc":
        (path := tmp_path / f"{name}.mp4").write_bytes(path.name.encode().ljust(100))
        os.utime(path, (1.8e9, 1.8e9))
    write(retention := sink(tmp_path, most=300), tmp_path / "d.mp4")
    assert left(retention, tmp_path) == "abd"
