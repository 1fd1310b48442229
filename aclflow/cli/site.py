"""The `check` command, and the parts of the other commands that take a site file."""

from __future__ import annotations

import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Annotated

import typer

from ..config.problems import ConfigError
from ..graph.errors import Error, GraphError, printable
from ..runtime.run import Run

if TYPE_CHECKING:  # The commands that need no pydantic start sooner without it.
    from ..config.applying import RunningSite
    from ..config.site import Site

_PLACES = {"--set": "[params]", "--output": "[video]"}
_PLACES |= dict.fromkeys(("--results", "--append", "--overwrite"), "[results]")


def refuse_beside_config(options: Mapping[str, object]) -> None:
    """Refuses any of these options that was given, since a site file has the last word on it."""
    for option, value in options.items():
        if value:
            place = _PLACES.get(option, "[cameras.NAME]")
            raise GraphError(f"{option} cannot be given with --config; put it in the file, under {place}")


def site_of(
    path: Path,
    pipeline: str | None = None,
    run: Mapping[str, object] | None = None,
    token: str | None = None,
    *,
    reads_passwords: bool = True,
) -> Site:
    from ..config.loading import SiteFile
    from ..config.site import Site

    return Site(SiteFile(path, pipeline, run, token, reads_passwords))


def check(
    file: Annotated[Path, typer.Argument(metavar="FILE.toml", help="The site file to check.")],
    no_passwords: Annotated[
        bool, typer.Option("--no-passwords", help="Do not check that the file's passwords are available.")
    ] = False,
) -> None:
    """Report every mistake in a site file, without opening a camera or writing anything."""
    site = site_of(file, reads_passwords=not no_passwords)
    cameras, outputs = ", ".join(site.config.cameras), ", ".join(site.outputs.tables) or "none"
    print(printable(f"{file} is valid. Cameras: {cameras}. Outputs: {outputs}."))


def catch_hangups() -> Callable[[Site, Run], AbstractContextManager[None]]:
    """Takes over SIGHUP at once, so that one which comes while the site is starting waits until it has started.

    It returns a function whose context starts a site's cameras, and then reloads the file at each SIGHUP.
    """
    requests: SimpleQueue[bool] = SimpleQueue()  # Unlike an Event, it may be used in a signal handler.
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, lambda *_: requests.put(True))
    return partial(_serving, requests)


@contextmanager
def _serving(requests: SimpleQueue[bool], site: Site, run: Run) -> Iterator[None]:
    from ..config.applying import RunningSite

    running = RunningSite(site, run)

    def serve() -> None:
        while requests.get():
            _reload(running)

    # It is not waited for, since it may be reading a password from a pipe or a share that has hung.
    threading.Thread(target=serve, name="reload", daemon=True).start()
    try:
        yield
    finally:
        requests.put(False)


def _reload(running: RunningSite) -> None:
    file = running.site.file.path
    try:
        lines = [f"reloaded {file}: {'; '.join(running.reload()) or 'nothing has changed'}"]
    except Error as error:
        causes = error.lines if isinstance(error, ConfigError) else [str(error)]
        lines = [
            *(f"error: {cause}" for cause in causes),
            f"{file} was not reloaded; the run goes on as it was",
        ]
    except Exception:  # The next SIGHUP must still be heard.
        lines = [f"error: {file} could not be reloaded", *traceback.format_exc().splitlines()]
    with suppress(OSError):  # SIGHUP also comes when the terminal has closed.
        print("\n".join(printable(f"aclflow: {line}") for line in lines), file=sys.stderr, flush=True)
