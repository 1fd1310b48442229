"""Checks the random graphs numbered from FIRST up to END: `python -m tests.support.many_graphs 0 10000 graphs.jsonl`.

Each gets a line in the log, and a failure does not end the run. The same command goes on where the log ends, also
after a crash. For several processes, give each a range and a log of its own.
"""

import argparse
import faulthandler
import gc
import json
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

from tests.support.random_graphs.drawing import numbered, try_out
from tests.support.random_graphs.oracle import HANG_SECONDS, check


def _moved(recipe, device):
    return recipe._replace(device=device or recipe.device)


def attempt(number, device):
    faulthandler.dump_traceback_later(3 * HANG_SECONDS, exit=True)  # a stuck driver is beyond the watchdog
    began, line = time.process_time(), {"number": number, "failure": None}
    try:
        line["recipe"] = repr(recipe := _moved(numbered(number), device))
        line["devices"] = check(recipe)
    except Exception:
        line["failure"] = traceback.format_exc(-3)
    faulthandler.cancel_dump_traceback_later()
    return line | {"seconds": round(time.process_time() - began, 2)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int)
    parser.add_argument("log", type=Path)
    parser.add_argument("--device", help="run every graph on this device, not on the one it drew")
    parser.add_argument("--again", action="store_true", help="check the log's failures again")
    parser.add_argument(
        "--shrink", action="store_true", help="end with the simplest form of the first failure"
    )
    options = parser.parse_args()
    faulthandler.enable()
    gc.set_threshold(50_000)  # saves a tenth of the time
    with options.log.open("a+", buffering=1) as log:
        log.seek(0)
        lines = {line["number"]: line for line in map(json.loads, log)}
        for number in range(options.first, options.end):
            if number not in lines or (options.again and lines[number]["failure"]):
                print(json.dumps({"number": number, "failure": "the process died"}), file=log)
                lines[number] = attempt(number, options.device)
                print(json.dumps(lines[number]), file=log)

    failures = [line for line in lines.values() if line["failure"]]
    for line in failures:
        print(f"Graph {line['number']}: {line.get('recipe')}\n{line['failure']}")
    devices = Counter(name for line in lines.values() for name in line.get("devices", ()))
    print(f"{len(lines)} graphs, {len(failures)} failed. The others ran on {dict(devices.most_common())}")
    if failures and options.shrink:
        try_out(failures[0]["number"], lambda recipe: check(_moved(recipe, options.device)), shrink=True)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
