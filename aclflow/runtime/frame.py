"""What a run hands to its caller."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from ..graph.errors import GraphError, SinkError, WrongUse, brief
from ..graph.spec import Spec
from ..graph.values import FrameInfo
from ..io.events.jsonl import FRAME_FIELDS, frame_fields, to_json


class Frame(Mapping[str, Any]):
    """The named results of one frame. A result that was skipped is None.

    `source` names its source, and `index` counts that source's frames, dropped ones included. `time` is in
    seconds, and `tag` is that of its `Item`. `discontinuity` says that state has started afresh, after a
    reconnect, a change of size or a change of device.
    """

    __slots__ = ("_results", "_specs", "discontinuity", "index", "source", "tag", "time")

    def __init__(self, results: dict[str, Any], info: FrameInfo, specs: Mapping[str, Spec | None]) -> None:
        self._results, self._specs = results, specs
        self.index, self.time, self.source = info.index, info.time, info.source
        self.tag, self.discontinuity = info.tag, info.discontinuity

    def __getitem__(self, name: str) -> Any:
        try:
            return self._results[name]
        except KeyError:
            raise KeyError(f"no result is named {name!r}; this graph has {list(self._results)}") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def _without_results(self) -> Frame:
        return Frame({}, FrameInfo(self.source, self.index, self.time, None, 0, self.discontinuity), {})

    def to_dict(self, *, images: bool = True) -> dict[str, Any]:
        """Returns what `write_jsonl` would write for this frame, ready for `json.dumps`.

        It has `index`, `time`, `source`, `discontinuity` if that is set, and each result. Arrays become lists,
        and records become dicts. `images=False` leaves pictures out.
        """
        line = frame_fields(self.index, self.time, self.source, self.discontinuity)
        for name, value in self._results.items():
            if not images and (spec := self._specs.get(name)) and spec.format:
                continue
            try:
                plain = to_json(value)
            except SinkError as error:
                raise GraphError(f"the result {name!r}: {error}") from None
            if name not in FRAME_FIELDS:
                line[name] = plain
            elif plain not in (None, getattr(self, name)):
                raise GraphError(
                    f"the result {name!r} would replace the frame's own {name}; give it another name"
                )
        return line

    def __array__(self, *_: object, **__: object) -> NoReturn:
        """Refuses NumPy, which would make an array of the names."""
        raise WrongUse(f"a Frame is not an array; use frame[name], with a name from {list(self._results)}")

    def __repr__(self) -> str:
        results = "".join(f", {name}={brief(value)}" for name, value in self._results.items())
        return f"Frame(index={self.index}, time={self.time:.3f}, source={self.source!r}{results})"

    def _repr_html_(self) -> str:
        from ..observe.notebook import html

        return html(self, self._specs)

    def _repr_png_(self) -> bytes | None:
        from ..observe.notebook import pictures

        return next((png for _, png in pictures(self, self._specs)), None)
