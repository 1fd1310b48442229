"""Takes the parent's id, a folder with a model, and the ONNX file to write. With no file, it only checks the folder.

It prints why it failed, or else in what way the export is less general than the model.
"""

from __future__ import annotations

import os
import sys
import threading
import traceback
from pathlib import Path
from typing import NoReturn

from ...system.children import wait_for_parent
from . import Refused, reason


def _exit_with(parent: int) -> None:
    """Ends this process once the parent has gone, since its lock on the folder has gone with it."""
    wait_for_parent(parent)
    os._exit(1)


def _refuse_pickle(*_: object, **__: object) -> NoReturn:
    raise Refused("it asks for pickled weights, which aclflow never loads")


def _export(source: Path, target: Path | None = None) -> str:
    # With a package of this name, transformers can load code from the hub.
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import torch

        torch.load = torch.serialization.load = _refuse_pickle
        from .converting import convert
        from .modules import check, load
    except Exception as error:
        raise Refused(
            f"the packages of the `export` extra do not import ({error}); install releases of torch and "
            "torchvision that were built for each other, as with `pip install --upgrade torch torchvision`"
        ) from error
    if target:
        return convert(*load(source), target)
    check(source)
    return ""


def main() -> int:
    parent, *paths = sys.argv[1:]
    threading.Thread(target=_exit_with, args=(int(parent),), daemon=True).start()
    with os.fdopen(os.dup(1), "w", encoding="utf-8", errors="replace") as report:
        os.dup2(2, 1)  # libraries print too
        try:
            report.write(_export(*map(Path, paths)))
        except Exception as error:
            traceback.print_exc()
            report.write(reason(error))
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
