"""What the checks share: their result, the cache folder, and running a program."""

import hashlib
import os
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import platformdirs
from filelock import FileLock

REPOSITORY = Path(__file__).parents[2]
CACHE = platformdirs.user_cache_path("aclflow-platforms")
DATA = Path(os.environ.get("ACLFLOW_TEST_DATA", REPOSITORY.parent / "shared" / "data"))


class Row(NamedTuple):
    """A line of the table: what was checked, whether it passed, and a few words such as a count or a version."""

    subject: str
    passed: bool
    detail: str


class CheckError(Exception):
    """A check could not be carried out, for example because a program is missing."""


def output_of(command, **options):
    """Runs a program and returns what it printed. Raises `CheckError` if it is missing or fails."""
    command = list(map(str, command))
    try:
        ended = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    except FileNotFoundError:
        raise CheckError(f"{command[0]} is not installed") from None
    if ended.returncode:
        said = (ended.stdout + ended.stderr)[-4000:]
        raise CheckError(f"status {ended.returncode} from {shlex.join(command)[:400]}\n{said}")
    return ended.stdout


def cached_folder(name, contents, fill):
    """Returns a folder in the cache, which `fill(folder)` fills once for each value of `contents`."""
    folder = CACHE / f"{name}-{hashlib.sha256(repr(contents).encode()).hexdigest()[:8]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            fill(folder)
            (folder / ".complete").touch()
    return folder
