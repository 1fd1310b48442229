"""Recordings: the messages of a feed, in a file."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from pathlib import Path

from ...graph.datum import Capture, Datum, Moment
from ...graph.errors import SourceError
from ...graph.operations import SourceContext
from ..journal import Journal
from .arrays import BadMessage
from .encoder import Encoder
from .frames import FrameReader
from .parser import CutShort, Parser


class Recorder:
    def __init__(self, path: Path, encoder: Encoder) -> None:
        self._file, self._encoder = Journal(path), encoder

    def write(self, moment: Moment, values: Sequence[Datum | None]) -> None:
        self._file.append(self._encoder.encode(moment, values))

    def close(self) -> None:
        self._file.close()


def read_recording(path: Path, context: SourceContext, limit: int) -> Generator[Capture, None, None]:
    frames = 0
    try:
        with path.open("rb", buffering=0) as file:
            parser = Parser(lambda target, _: file.readinto(target))
            reader = FrameReader(parser, context, limit)
            while parser.has_more():
                if (capture := reader.read()[1]) is not None:
                    yield capture
                    frames += 1
                del capture
    except OSError as error:
        raise SourceError(f"cannot read {str(path)!r}: {error.strerror}") from None
    except CutShort:
        raise SourceError(f"{str(path)!r} is cut short: it ends within frame {frames + 1}") from None
    except BadMessage as error:
        raise SourceError(f"cannot read frame {frames + 1} of {str(path)!r}: {error}") from None
