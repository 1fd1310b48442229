"""The main function of a worker process."""

from __future__ import annotations

import ctypes
import logging
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import NamedTuple

from ..system.cores import limit_cores
from .channel import Channel
from .messages import Close, Job
from .worker import Worker

_PATIENCE_SECONDS = 0.1  # the longest that logs, statistics and pictures wait for a report
_PR_SET_PDEATHSIG = 1


class Settings(NamedTuple):
    """The first message to a worker process. `cores` is its share, and `log_levels` are those of the caller."""

    job: Job
    cores: int
    log_levels: Mapping[str, int]


def main(descriptor: int, parent: int) -> None:
    """Serves the caller at the other end of a socket, until that says to close or has gone.

    After the last report it returns, so that Python calls a user's `atexit` functions and flushes their open files.
    """
    _end_with(parent)
    # A service manager signals every process at once, and it is for the caller to end the run in good order.
    # Unlike SIG_IGN, a handler is not passed on to programs that a user's function starts.
    for name in "SIGBREAK", "SIGHUP", "SIGINT", "SIGTERM":
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: None)
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    with closing(Channel(connection)) as channel:
        _exit_on_failure(_serve, channel)


def _end_with(parent: int) -> None:
    """Has Linux kill this process when the caller dies, which works even while a function holds Python's lock.

    On other systems it ends when it reads the end of its socket.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(0)


def _exit_on_failure(function: Callable[..., None], *args: object) -> None:
    """Calls a function. If that raises, the process ends at once, whatever its other threads are doing."""
    try:
        return function(*args)
    except EOFError:  # The caller has gone.
        status = 0
    except BaseException:
        traceback.print_exc()
        status = 1
    _flush_output()
    os._exit(status)


def _flush_output() -> None:
    for stream in sys.stdout, sys.stderr:
        with suppress(Exception):
            stream.flush()


def _serve(channel: Channel) -> None:
    settings: Settings = channel.receive()
    limit_cores(settings.cores)
    worker = Worker()
    logging.getLogger().addHandler(worker.log_handler)
    for name, level in settings.log_levels.items():
        logging.getLogger(name).setLevel(level)
    opened = worker.open(settings.job)
    del settings  # It may hold a model.
    channel.send(opened)
    if opened.report.error:
        return
    close_command: list[Close] = []  # It is empty until that command has come.
    reporter = threading.Thread(
        target=_exit_on_failure, args=(_send_reports, channel, worker, close_command), name="aclflow reports"
    )
    reporter.start()
    while not isinstance(message := channel.receive(), Close):
        worker.apply(message)
    close_command.append(message)
    worker.interrupt()
    reporter.join()


def _send_reports(channel: Channel, worker: Worker, close_command: list[Close]) -> None:
    while not close_command:
        if report := worker.report(_PATIENCE_SECONDS):
            channel.send(report)
        del report  # Its arrays must be free to return to their pools while the next one is awaited.
    report = worker.close(has_completed=close_command[0].has_completed)
    _flush_output()
    channel.send(report)
