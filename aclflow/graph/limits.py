"""The size limits of frames, graphs and models. They are checked before any memory is allocated."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from .errors import GraphError
from .records import DType

# Kernels index with 32-bit integers. An element's index keeps a bit to spare, for loops that step past the end.
MAX_BYTES = (1 << 31) - 1
MAX_ELEMENTS = 1 << 30
MAX_PIXELS = 1 << 28  # FFmpeg decodes nothing larger
MAX_SIDE = 1 << 24  # float32 cannot represent larger coordinates exactly
MAX_AXES = 64  # as in NumPy

MAX_NODES = 10_000
MAX_GATES = 256  # for one node; each gate depends on all the outer ones, so the work is quadratic

MAX_MODEL_BYTES = (1 << 31) - (1 << 20)  # what one protobuf message can hold, less room to grow
MAX_MODEL_NODES = 100_000
# What a model's constants may grow to. 8-bit weights pass through several float32 tensors.
MAX_FOLDED_BYTES, FOLDED_PER_BYTE = 1 << 32, 32

_folding_budget: ContextVar[int | None] = ContextVar("folding budget", default=None)


class TooLarge(GraphError):
    """Raised when something exceeds a size limit. No other device or fallback is tried after it."""


def check_size(shape: Sequence[int], dtype: DType) -> None:
    """Raises `TooLarge` if a tensor exceeds the limits.

    An empty axis counts as 1, since loops still run over the others.
    """
    if len(shape) > MAX_AXES:
        raise TooLarge(f"a shape of {len(shape):,} axes is too long; a tensor may have {MAX_AXES}")
    elements = math.prod(max(side, 1) for side in shape)
    if elements > MAX_ELEMENTS or elements * dtype.itemsize > MAX_BYTES:
        raise TooLarge(
            f"{dtype} of shape {tuple(shape)} is too large; a tensor must be under 2 GiB, "
            f"with at most {MAX_ELEMENTS:,} elements"
        )


def check_pixels(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise TooLarge(f"an image of {width}x{height} is too large; it may have {MAX_PIXELS:,} pixels")


def check_nodes(count: int) -> None:
    if count > MAX_NODES:
        raise TooLarge(f"the graph is too large; it may have {MAX_NODES:,} nodes")


def check_gates(count: int) -> None:
    if count > MAX_GATES:
        raise TooLarge(f"the graph is too deep; a node may lie behind {MAX_GATES} conditions such as `when`")


@contextmanager
def folding(model_bytes: int) -> Iterator[None]:
    """Limits the total work of folding a model's constants within the block, in proportion to the model's size."""
    token = _folding_budget.set(MAX_FOLDED_BYTES + FOLDED_PER_BYTE * model_bytes)
    try:
        yield
    finally:
        _folding_budget.reset(token)


def count_folded(amount: int) -> None:
    """Charges `amount` bytes or steps to the budget of `folding`, and raises `TooLarge` once that is used up."""
    if (left := _folding_budget.get()) is not None:
        if amount > left:
            raise TooLarge(
                "what the model computes from its constants is too large; it may be "
                f"{MAX_FOLDED_BYTES:,} bytes or steps, and {FOLDED_PER_BYTE} more for each byte of the model"
            )
        _folding_budget.set(left - amount)
