"""The checks of other platforms fail when they should. Nothing here downloads or emulates."""

import json
import os
import random
import subprocess
import sys

import pytest

from tests.platforms import __main__ as command
from tests.platforms import aarch64, arm, tools, wheels
from tests.platforms.main_job import MainJob
from tests.platforms.tools import CheckError, Row


@pytest.mark.parametrize(
    ("check", "status", "words"),
    [
        (lambda *_: [Row("one", True, "fine")], 0, "ok"),
        (lambda *_: [Row("one", True, "fine"), Row("two", False, "wrong")], 1, "wrong"),
        (lambda *_: [], 1, "nothing was checked"),
        (lambda *_: tools.output_of(["no-such-program"]), 1, "no-such-program is not installed"),
    ],
)
def test_the_status_is_zero_only_if_everything_was_checked_and_passed(
    check, status, words, monkeypatch, capsys
):
    monkeypatch.setattr(wheels, "check", check)
    assert command.main(["wheels"]) == status
    assert words in capsys.readouterr().out.splitlines()[-1]


def test_an_interrupted_download_is_started_afresh_and_a_finished_one_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(tools, "CACHE", tmp_path)

    def interrupted(folder):
        (folder / "half").mkdir(parents=True)
        raise CheckError("interrupted")

    with pytest.raises(CheckError):
        tools.cached_folder("name", 1, interrupted)
    folder = tools.cached_folder("name", 1, lambda folder: folder.mkdir())
    assert not (folder / "half").exists()
    assert tools.cached_folder("name", 1, interrupted) == folder


def test_every_area_of_the_sample_still_has_its_files():
    for area in [*aarch64.FULL.values(), *aarch64.QUICK.values()]:
        assert len(area.choose(random.Random(0))) == area.files


def test_the_main_job_notices_one_changed_box(data, tmp_path):
    class Machine:
        def python(self, _, *arguments, **options):
            environment = {**os.environ, "PYTHONPATH": str(arm.SITE)}
            ended = subprocess.run([sys.executable, *arguments], env=environment, **options)
            results = list(map(json.loads, (tmp_path / "cpu.jsonl").read_text().splitlines()))
            results[-1]["boxes"][0]["x"] += 1
            (tmp_path / "cpu.jsonl").write_text("\n".join(map(json.dumps, results)))
            return ended

    assert MainJob(tmp_path).check(Machine(), "cpu")[1:] == (False, "the results of frame 29 differ")
