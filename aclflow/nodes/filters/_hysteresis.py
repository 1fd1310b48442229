"""Canny's hysteresis step, which keeps the weak edges that are connected to a strong one at any distance."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.records import Array
from ...graph.spec import plain_spec
from ...ir.arithmetic import unequal
from ...ir.expr import Expr, X, Y
from ...ir.routine import Launch, Target, routine
from ...ir.tensor import Tensor
from ..algorithms.runs import RUNS_PER_WORD, each_word, find_runs, words_in

WEAK, STRONG = 1, 2
_LEAST_STRIP = 32


def _keep_connected(mask: Array, edges: Array, height: int, width: int, pitch: int) -> None:
    marks = mask.reshape(height, width)
    runs = find_runs(marks)
    rows, columns = np.nonzero(marks)
    regions = np.repeat(runs.roots, runs.lengths)
    anchored = np.zeros(len(runs.roots), bool)
    anchored[regions[marks[rows, columns] == STRONG]] = True
    kept = np.zeros((height, 32 * pitch), bool)
    kept[rows, columns] = anchored[regions]
    edges[:] = np.packbits(kept, axis=1, bitorder="little").view(np.uint32)


def hysteresis(marks: Tensor) -> Expr:
    """Returns whether each pixel of `marks` is `STRONG`, or is connected to such a pixel through `WEAK` ones."""
    height, width = marks.spec.height, marks.spec.width
    pitch = words_in(width)
    words = plain_spec((height, pitch), np.uint32)

    def launches(target: Target) -> list[Launch]:
        source, kinds = kernel_source("runs") + kernel_source("hysteresis"), {"WEAK": WEAK, "STRONG": STRONG}
        if target.schedule != "strips":
            entries = ("split_words", "merge_runs", "mark_regions", "keep_marked")
            return [replace(each_word(source, entry, height, pitch), constants=kinds) for entry in entries]
        strip = max(-(-height // (2 * target.cores)), _LEAST_STRIP)
        scratch = {"bits": words, "pending": plain_spec((height, pitch * RUNS_PER_WORD), np.int32)}
        return [
            Launch(source, entry, (items,), (1,), kinds, {"strip": strip}, scratch)
            for entry, items in (("flood_strips", -(-height // strip)), ("flood_seams", 1))
        ]

    sizes = {"height": height, "width": width, "pitch": pitch}
    [edges] = routine(
        "hysteresis",
        {"mask": marks},
        {"edges": words},
        scalars=sizes,
        numpy=_keep_connected,
        launches=launches,
    )
    [eights] = edges.viewed(plain_spec((height, 4 * pitch), np.uint8)).channels
    return unequal(eights.at(Y, X >> 3) & (1 << (X & 7)), 0)
