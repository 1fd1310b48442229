"""Changes the samples that the suite takes of larger sets with each commit, so that every case gets its turn."""

import os
import subprocess
import zlib
from functools import cache
from pathlib import Path

VARIABLE = "ACLFLOW_TEST_SEED"


@cache
def seed():
    """Returns the number in `ACLFLOW_TEST_SEED`, or else one from the commit's hash, or 0 outside a git checkout.

    It sets the variable, so that child processes, such as xdist's workers, agree even if a commit is made meanwhile.
    """
    text = os.environ.get(VARIABLE) or str(_seed_of_commit())
    if not text.isdecimal():
        raise ValueError(f"{VARIABLE} must be a whole number that is not negative, not {text!r}")
    os.environ[VARIABLE] = text
    return int(text)


def _seed_of_commit():
    command = ["git", "rev-parse", "HEAD"]
    try:
        commit = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return 0
    return int(commit[:7], 16)


def share(cases, parts, name=""):
    """Returns every `parts`th of `cases`, and at least one. Any `parts` consecutive seeds cover all of them.

    Sets with different names start at different places, which evens out the cost of the rotations.
    """
    cases = list(cases)
    start = (seed() + zlib.crc32(name.encode())) % max(1, min(parts, len(cases)))
    return cases[start::parts]
