"""Runs the command on a site file, and reads what it writes."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

from tests.support.cameras import PATIENCE, wait_until

PIPELINE = """
from aclflow import Param, nodes as n

def echo(frames, level: float | Param = 1, zones=None, label="a", gain: float | Param = 2):
    def values(picture, level, zones, own):
        return {"level": level, "zones": sorted(zones), "own": own, "width": picture.shape[1]}

    return {"video": frames, "seen": n.map(values, frames, level, zones, Param(7, name="own"))}
"""


def lines_so_far(path, source=None):
    """The whole lines of a file of results that is being written."""
    lines = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
    return [line for line in lines if source in (None, line["source"])]


class Service:
    def __init__(self, process):
        self.process, self.log, self._unread = process, [], queue.SimpleQueue()

    def listen(self):
        for line in self.process.stderr:
            self.log.append(line)
            self._unread.put(line)

    def until(self, condition):
        wait_until(lambda: self.process.poll() is not None or condition())
        assert self.process.poll() is None, self.log

    def reload(self):
        """Sends SIGHUP to all of its processes, and returns what it logs up to its answer."""
        os.killpg(self.process.pid, signal.SIGHUP)
        lines = [self._unread.get(timeout=PATIENCE)]
        while "reloaded" not in lines[-1]:
            lines.append(self._unread.get(timeout=PATIENCE))
        return "".join(lines)


@contextmanager
def serving(file, *options, prelude=None, **variables):
    """Runs a site from another folder than its file's, and stops it as a service manager does.

    `prelude` is code that the process runs first.
    """
    program = ("-c", f"{prelude}\nfrom aclflow.cli import main\nmain()") if prelude else ("-m", "aclflow")
    command = [sys.executable, *program, "run", "--config", str(file), *options]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        cwd=file.parent.parent,
        env=os.environ | variables,
        process_group=0,
    ) as process:
        service = Service(process)
        listener = threading.Thread(target=service.listen)
        listener.start()
        try:
            yield service
        finally:
            process.terminate()
            try:
                process.wait(PATIENCE)
            finally:
                process.kill()
                listener.join()
        service.summary = process.stdout.read()
        assert process.returncode == 0, service.log
