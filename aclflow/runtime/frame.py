"""What a run hands to its caller."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from ..graph.errors import WrongUse, brief
from ..graph.spec import Spec
from ..graph.values import FrameInfo


class Frame(Mapping[str, Any]):
    """The named results of one frame. A result that was skipped is None.

    `source` names its source, and `index` counts that source's frames, dropped ones included. `time` is in
    seconds, and `tag` is that of its `Item`. `discontinuity` says that state has started afresh, after a
    reconnect, a change of size or a change of device.
    """

    __slots__ = ("_results", "_specs", "discontinuity", "index", "source", "tag", "time")

    def __init__(
        self, results: dict[str, Any], info: FrameInfo, specs: Mapping[str, Spec | None] | None = None
    ) -> None:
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

    def __array__(self, *_: object, **__: object) -> NoReturn:
        """NumPy would make an array of the names."""
        raise WrongUse(f"a Frame is not an array; use frame[name], with a name from {list(self._results)}")

    def __repr__(self) -> str:
        results = "".join(f", {name}={brief(value)}" for name, value in self._results.items())
        return f"Frame(index={self.index}, time={self.time:.3f}, source={self.source!r}{results})"

    def _repr_html_(self) -> str:
        from ..observe.notebook import html

        return html(self, self._specs or {})

    def _repr_png_(self) -> bytes | None:
        from ..observe.notebook import pictures

        return next((png for _, png in pictures(self, self._specs or {})), None)
