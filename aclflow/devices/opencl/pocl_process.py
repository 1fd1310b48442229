"""The helper process of `pocl_precompiler`. It imports nothing of aclflow's, so that it starts quickly.

Each line of input describes a launch, and a line of output says that its machine code is in PoCL's cache.
"""

from __future__ import annotations

import json
import os
import resource
import select
import signal
import sys
import time
from typing import Any

import numpy as np
import pyopencl as cl

_IDLE_SECONDS, _RUN_SECONDS = 10, 2


def _launch(queue: Any, request: dict[str, Any]) -> None:
    """Launches a kernel on zeros, which is the only way to have PoCL compile exactly what a frame will need."""
    program = cl.Program(queue.context, request["source"]).build(request["options"])
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
    buffers = [
        cl.Buffer(queue.context, flags, hostbuf=np.zeros(size, np.uint8)) for size in request["buffers"]
    ]
    kernel = cl.Kernel(program, request["entry"])
    for index, value in enumerate([*buffers, *request["words"]]):
        kernel.set_arg(index, bytes.fromhex(value) if isinstance(value, str) else value)
    event = cl.enqueue_nd_range_kernel(queue, kernel, request["grid"], request["group"])
    while event.command_execution_status > cl.command_execution_status.RUNNING:
        time.sleep(0.002)
    signal.alarm(_RUN_SECONDS)  # The code is in the cache by now, and a kernel need not end on zeros.
    event.wait()
    signal.alarm(0)


def main(platform_name: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    replies = os.dup(1)
    os.dup2(2, 1)  # Drivers and kernels print too.
    platform = next(each for each in cl.get_platforms() if each.version == platform_name)
    queue = cl.CommandQueue(cl.Context(platform.get_devices(cl.device_type.CPU)[:1]))
    while select.select([sys.stdin], [], [], _IDLE_SECONDS)[0] and (line := sys.stdin.readline()):
        _launch(queue, json.loads(line))
        os.write(replies, b"\n")


if __name__ == "__main__":
    main(sys.argv[1])
