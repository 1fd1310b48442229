"""Selects the strongest candidates into a bounded array of records, with `kernels/strongest.kernel`."""

from __future__ import annotations

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.spec import plain_spec
from ...ir.routine import Launch, Target, lone_group

MAX_CAPACITY = 1 << 20


def selection(source: str, rows: int, most_per_row: int, target: Target) -> list[Launch]:
    """Returns the launches that select among `rows` rows of up to `most_per_row` candidates each.

    `source` must define the functions that `strongest.kernel` calls. The routine must have an output named
    `records`, and the scalars `height` and `capacity`.
    """
    source += kernel_source("strongest")
    scratch = {
        "row_counts": plain_spec((rows + 1,), np.int32),
        "candidates": plain_spec((rows, most_per_row), np.int32),
    }
    group = lone_group(target)
    return [
        Launch(source, "count_rows", (rows,), (32,), scratch=scratch),
        Launch(source, "list_rows", (rows + 1,), (32,)),
        Launch(source, "keep_strongest", group, group),
    ]
