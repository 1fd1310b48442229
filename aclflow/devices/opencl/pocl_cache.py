"""Looks after the folder in which PoCL compiles and caches kernels.

PoCL lists no device if it cannot write there, and it aborts the process on a damaged file.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import struct
import tempfile
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path

from ...graph.errors import DeviceError
from .. import cache_limit, caches

_VARIABLE = "POCL_CACHE_DIR"
_ROOM_TO_START, _ROOM_TO_COMPILE = 32 << 20, 4 << 20


def _usual_folder() -> Path:
    """PoCL's own default is shared with other programs, so aclflow could not limit its size."""
    return Path(os.environ.get(_VARIABLE) or caches.cache_folder() / "pocl")


def _has_room(folder: Path, nbytes: int) -> bool:
    try:
        existing = next(each for each in (folder.absolute(), *folder.absolute().parents) if each.exists())
        tempfile.TemporaryFile(dir=existing).close()
        return shutil.disk_usage(existing).free >= nbytes
    except OSError:
        return False


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


@cache
def _folder() -> Path:
    if not _has_room(_usual_folder(), _ROOM_TO_START):
        with suppress(OSError):
            temporary = tempfile.mkdtemp(prefix="aclflow-pocl-")
            weakref.finalize(_remove, _remove, temporary, os.getpid())
            return Path(temporary)
    return _usual_folder()


def variables() -> dict[str, str]:
    """Returns the environment variables that give PoCL its folder, which is temporary if it cannot use the usual."""
    return {_VARIABLE: str(_folder())}


def _note(facts: object) -> Path:
    """Returns the file that marks a kernel as cached.

    PoCL does not tell where it keeps a kernel. The notes lie in its folder, so that they are deleted with that.
    """
    return _folder() / "aclflow" / hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def would_add(facts: object) -> bool:
    """Returns whether compiling the kernel with these `facts` would add it to the cache."""
    if os.environ.get("POCL_KERNEL_CACHE") == "0":
        return False
    if os.access(note := _note(facts), os.F_OK):
        cache_limit.mark_used(note)  # so that it lasts as long as the kernel
        return False
    return _has_room(_folder(), _ROOM_TO_COMPILE)


def note_kernel(facts: object) -> None:
    """Notes that the kernel with these `facts` is in the cache, or is about to be."""
    note = _note(facts)
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()
    cache_limit.trim_if_due(caches.cache_folder())


def check_room() -> None:
    if not _has_room(_folder(), _ROOM_TO_COMPILE):
        raise DeviceError(
            f"PoCL has no room to compile in {str(_folder())!r}; free some, or set {_VARIABLE} to another folder"
        )


def _is_whole_library(data: bytes) -> bool:
    """Returns whether a library reaches the end of its section table, which comes last. Only 64-bit ELF is measured."""
    if len(data) < 64 or not data.startswith(b"\x7fELF"):
        return data.startswith(b"\xcf\xfa\xed\xfe")  # macOS has its own format
    start, size, count = struct.unpack_from("=Q10xHH", data, 40)
    return bool(data[4] != 2 or start + size * count <= len(data))


def _is_whole_bitcode(data: bytes) -> bool:
    """Returns whether the blocks of LLVM bitcode add up to its length, with the final symbol and string tables."""
    if not data.startswith(b"BC\xc0\xde"):
        return data.startswith(b"\xde\xc0\x17\x0b")  # macOS wraps it
    end, blocks = 4, 0
    while end + 8 <= len(data):
        end, blocks = end + 8 + 4 * struct.unpack_from("<I", data, end + 4)[0], blocks + 1
    return end == len(data) and blocks > 2


def remove_damaged() -> None:
    """Removes the kernels that were cut short or overwritten, as by a power cut. PoCL compiles them again."""
    tests = {".so": _is_whole_library, ".bc": _is_whole_bitcode}
    # PoCL keeps to its own default if the application has used OpenCL before aclflow does.
    default = Path(
        os.environ.get("XDG_CACHE_HOME") or f"{os.environ.get('HOME', '')}/.cache", "pocl", "kcache"
    )
    folders = _folder(), _folder() / "kcache", default
    for program in (each for folder in folders for each in folder.glob("??/*/program.bc")):
        for path in (program, *program.parent.glob("*/*/*.so")):
            with suppress(OSError):
                if not tests[path.suffix](path.read_bytes()):
                    path.unlink()
