"""Takes a folder with a model, the ONNX file to write and the parent's id. If it fails, it prints why."""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
from pathlib import Path

from . import Refused


def _exit_with(parent: int) -> None:
    """Ends this process once the parent has gone, since its lock on the folder has gone with it."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _export(source: Path, target: Path) -> None:
    # With a package of this name, transformers can load code from the hub.
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        from .converting import convert
        from .modules import load
    except Exception as error:
        raise Refused(
            f"the packages of the `export` extra do not import ({error}); install them again, with releases of "
            "torch and torchvision that were built for each other"
        ) from error
    convert(*load(source), target)


def main() -> int:
    source, target, parent = sys.argv[1:]
    threading.Thread(target=_exit_with, args=(int(parent),), daemon=True).start()
    with os.fdopen(os.dup(1), "w", errors="replace") as report:
        os.dup2(2, 1)  # libraries print too
        try:
            _export(Path(source), Path(target))
        except Exception as error:
            traceback.print_exc()
            kind = "" if isinstance(error, Refused) else f"{type(error).__name__}: "
            report.write(kind + " ".join(str(error).split()))
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
