"""Locks and syncs files, which Windows does differently from Unix."""

from __future__ import annotations

import os
import sys
from pathlib import Path

CAN_MOVE_OPEN_FILES = sys.platform != "win32"
"""Whether a file can be renamed or deleted while it is open."""

# A lock on Windows keeps readers from the bytes that it covers, so it is on a byte that lies 8 TiB in.
_LOCKED_BYTE = 1 << 43

if sys.platform == "win32":
    import msvcrt

    def _change_lock(descriptor: int, change: int) -> None:
        position = os.lseek(descriptor, 0, os.SEEK_CUR)
        os.lseek(descriptor, _LOCKED_BYTE, os.SEEK_SET)
        try:
            msvcrt.locking(descriptor, change, 1)
        finally:
            os.lseek(descriptor, position, os.SEEK_SET)


def try_lock(descriptor: int) -> bool:
    """Locks an open file and returns True, or returns False if it is locked already. Others can still read it."""
    if sys.platform == "win32":
        try:
            _change_lock(descriptor, msvcrt.LK_NBLCK)
        except PermissionError:
            return False
        return True
    from filelock import lock_descriptor

    return lock_descriptor(descriptor, blocking=False)


def unlock(descriptor: int) -> None:
    if sys.platform == "win32":
        _change_lock(descriptor, msvcrt.LK_UNLCK)
    else:
        from filelock import unlock_descriptor

        unlock_descriptor(descriptor)


def sync_file(path: Path) -> None:
    """Waits until a file's content is on the disk. Windows does that only for a file that is open for writing."""
    with path.open("r+b" if sys.platform == "win32" else "rb") as file:
        os.fsync(file.fileno())
