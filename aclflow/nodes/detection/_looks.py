"""Brings the embeddings of a frame's boxes into the form that the tracker keeps, whatever their length."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from ...graph.errors import GraphError, brief
from ...graph.records import Array, from_foreign
from ...graph.spec import plain_spec
from ...graph.values import Datum, FrameInfo

LOOK_LENGTH = 128
LOOK_NORM = 1 << 11
_LEAST_ROWS = 32


@lru_cache(maxsize=4)
def _signs(length: int) -> Array:
    return np.asarray(np.random.default_rng(0).choice([-1.0, 1.0], length))


def looks_of(_: FrameInfo, boxes: Datum, embeddings: Datum | None) -> Datum:
    """Returns a row of integers for each box: its embedding at a fixed norm, and then 1 if it has one.

    Integers give every device the same distances. A long embedding is folded with random signs (a count sketch),
    which nearly keeps them. The rows are padded to a power of two, so that few plans are made.
    """
    count = len(boxes.data)
    looks = np.zeros((max(_LEAST_ROWS, 1 << (count - 1).bit_length()), LOOK_LENGTH + 1), np.int32)
    if embeddings is not None and embeddings.data is not None and count:
        rows = from_foreign(embeddings.data)
        if not isinstance(rows, np.ndarray) or rows.dtype.kind not in "fiub" or rows.shape[:1] != (count,):
            given = f"{rows.dtype} of shape {rows.shape}" if isinstance(rows, np.ndarray) else brief(rows)
            raise GraphError(
                f"appearance must have a row of numbers for each of {count} boxes, and is {given}"
            )
        length = math.prod(rows.shape[1:])
        folds = -(-length // LOOK_LENGTH)
        signed = np.zeros((count, folds * LOOK_LENGTH))
        with np.errstate(all="ignore"):
            signed[:, :length] = rows.reshape(count, length) * _signs(length)
            folded = signed.reshape(count, folds, LOOK_LENGTH).sum(1)
            scaled = folded * (LOOK_NORM / np.linalg.norm(folded, axis=1, keepdims=True))
        usable = np.flatnonzero(np.isfinite(scaled).all(1))
        looks[usable, :-1], looks[usable, -1] = np.rint(scaled[usable]), 1
    return Datum(looks, plain_spec(looks.shape, np.int32))
