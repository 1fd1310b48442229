"""The part of `aclflow devices` that lists this machine's cameras."""

from __future__ import annotations

from collections import Counter

from rich.console import Console
from rich.table import Table

from ..graph.errors import printable
from ..io.locations import WEBCAM
from ..system.workers import Workers

_PATIENCE_SECONDS = 10


def print_webcams(console: Console) -> None:
    """Prints each camera with the sources that open it. A driver that hangs is not waited for."""
    from ..io.video.webcams import list_webcams

    thread = Workers("webcams")
    try:
        cameras = thread.submit(list_webcams).result(_PATIENCE_SECONDS)
    except TimeoutError:
        console.print(f"Cameras cannot be listed: a driver has not answered for {_PATIENCE_SECONDS} s")
        return
    finally:
        thread.shut_down()
    if not cameras:
        console.print("No camera is connected to this machine.")
        return
    uses = Counter(each.name.casefold() for each in cameras)
    table = Table("Camera", "Name", "Source", box=None, pad_edge=False)
    for number, name, _ in cameras:
        by_name = f' or "{WEBCAM}{name}"' if uses[name.casefold()] == 1 else ""
        table.add_row(str(number), printable(name), printable(f"{number}{by_name}"))
    console.print(table)
