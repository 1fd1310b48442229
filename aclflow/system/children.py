"""Starts and ends child processes, on Unix and on Windows."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

_POLL_SECONDS = 0.2


def own_group() -> dict[str, Any]:
    """Returns the arguments of `Popen` that keep the terminal's Ctrl-C from a child, even while it is starting."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"start_new_session": True}


def inheriting(connection: socket.socket) -> dict[str, Any]:
    """Returns the arguments of `Popen` that give a child this socket, under the same `fileno`."""
    if sys.platform == "win32":
        connection.set_inheritable(True)
        return {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [connection.fileno()]})}
    return {"pass_fds": [connection.fileno()]}


def kill_group(process: subprocess.Popen[bytes]) -> None:
    """Kills a child that was started with `own_group`. On Unix, the processes that it has started end too."""
    with suppress(OSError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)


def wait_for_parent(parent: int) -> None:
    """Blocks until the process `parent`, which started this one, has ended."""
    if sys.platform == "win32":
        import _winapi

        # There `getppid` never changes, and in a virtual environment it is that of a launcher in between.
        with suppress(OSError):  # It has ended already.
            handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent)
            _winapi.WaitForSingleObject(handle, _winapi.INFINITE)
    else:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
