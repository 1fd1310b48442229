"""Runs on the emulated machine, and compiles shaders with whichever driver the environment selects.

It first prints the device's name and limits. Then it reads one source on each line, and answers with its error, if
any. These lines are JSON, and an answer starts with `ANSWER`, since the driver prints its statistics between them.
"""

import json
import sys
from dataclasses import asdict

ANSWER = "answer: "


def _answer(value):
    print(f"\n{ANSWER}{json.dumps(value)}", flush=True)


def main():
    from aclflow.devices.gles.backend import GlesBackend, list_devices
    from aclflow.graph.errors import DeviceError

    # Nothing executes on these devices, so the probe that a run starts with would reject them.
    backend = GlesBackend(0, *list_devices()[0])
    backend.initialize()
    _answer({"renderer": backend.description, "version": backend.driver, "target": asdict(backend.target)})
    for line in sys.stdin:
        try:
            backend._build(json.loads(line))
        except DeviceError as error:
            _answer(str(error))
        else:
            _answer(None)


if __name__ == "__main__":
    main()
