"""The program of the processes in a `CompilerPool`. It imports nothing of aclflow's, so that it starts quickly.

It reads requests as lines of JSON, and answers each with a marked line of base64. The first request is empty, and
has it create its context. Each of the others has a program to build. One that also has a `launch` is for PoCL,
whose result stays in its cache. Any other is answered with the program's binary, or with nothing if the build fails.
"""

from __future__ import annotations

import base64
import faulthandler
import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyopencl as cl

_RUN_SECONDS = 2
_ORPHAN_SECONDS = 60  # A fork of the parent can keep the pipe open after the parent has died.


@contextmanager
def _exiting_after(seconds: float) -> Iterator[None]:
    """Ends the process if the block takes longer. Unlike an alarm signal, this watchdog also exists on Windows."""
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _launch(queue: Any, program: Any, launch: dict[str, Any]) -> None:
    """Launches a kernel on zeros, which is the only way to have PoCL compile exactly what a frame will need."""
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
    buffers = [
        cl.Buffer(queue.context, flags, hostbuf=np.zeros(size, np.uint8)) for size in launch["buffers"]
    ]
    kernel = cl.Kernel(program, launch["entry"])
    for index, value in enumerate([*buffers, *launch["words"]]):
        kernel.set_arg(index, bytes.fromhex(value) if isinstance(value, str) else value)
    event = cl.enqueue_nd_range_kernel(queue, kernel, launch["grid"], launch["group"])
    while event.command_execution_status > cl.command_execution_status.RUNNING:
        time.sleep(0.002)
    with _exiting_after(_RUN_SECONDS):  # The code is in the cache by now, and a kernel need not end on zeros.
        event.wait()


def _compile(context: Any, request: dict[str, Any]) -> bytes:
    for source, options in request["attempts"]:
        with suppress(cl.Error):
            program = cl.Program(context, source).build(options)
            if "launch" not in request:
                return bytes(program.binaries[0])
            _launch(cl.CommandQueue(context), program, request["launch"])
            break
    return b""


def _requests() -> Iterator[dict[str, Any]]:
    while True:
        with _exiting_after(_ORPHAN_SECONDS):
            line = sys.stdin.readline()
        if not line:
            return
        yield json.loads(line)


def main(platform_version: str, device_name: str, place: int) -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Drivers and kernels print too.
    platform = next(each for each in cl.get_platforms() if each.version == platform_version)
    device = [each for each in platform.get_devices() if each.name == device_name][place]
    context = None
    for request in _requests():
        context = context or cl.Context([device])
        reply = base64.b64encode(_compile(context, request) if request else b"")
        replies.write(b"\naclflow reply: " + reply + b"\n")
        replies.flush()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
