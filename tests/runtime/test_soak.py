"""A few seconds of benchmarks/soak.py, and its judgement of a long run."""

import re

from local_rtsp import MISSING, find_mediamtx
from soak_checks import Sample, trends

from tests.cli.test_command import python
from tests.support.environment import ROOT, missing


def test_every_frame_is_accounted_for_as_cameras_fail_change_come_and_go():
    if not find_mediamtx():
        missing(MISSING)
    words = "--device cpu --cameras 3 --fps 10 --seconds 3.5 --every 0.25"
    ended = python(ROOT / "benchmarks" / "soak.py", *words.split())
    assert ended.returncode == 0, ended.stderr
    assert re.search(r"frames in, .* [1-9]\d* dropped", ended.stdout) and "1 crash" in ended.stdout


def test_a_leak_is_told_from_a_busy_moment():
    samples = [
        Sample(k, 400 + k, 300, 50, 600, 80 + 9 * (k % 3 == 0), 50 + k // 4, 200 + 900 * (k > 55), 900, 1)
        for k in range(60)
    ]
    assert [name for name, _, _, flat in trends(samples) if not flat] == ["resident_mib", "descriptors"]
