"""Takes the exporter's place where there is no PyTorch. Its "model" is a record of what it was given."""

import json
import os
import sys
import time
from pathlib import Path

source, *target = map(Path, sys.argv[2:])
config = json.loads((source / "config.json").read_text())
with Path(os.environ["EXPORTS"]).open("a") as exports:
    print("export" if target else "check", file=exports)
if target:
    variables = {name: value for name, value in os.environ.items() if name.startswith("HF_")}
    files = sorted(file.name for file in source.iterdir())
    target[0].write_text(json.dumps({"config": config, "variables": variables, "files": files}))
time.sleep(config.get("seconds", 0))
if os.environ.get("CRASH"):
    os.kill(os.getpid(), 9)
print(config.get("says", ""))
sys.exit(config.get("status", 0))
