"""The masks of one frame's objects, which are stored as bits within each object's rectangle."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
from numpy.lib.mixins import NDArrayOperatorsMixin

from .errors import GraphError, brief
from .limits import MAX_PIXELS
from .records import Array

WORD_BITS = 32


def words_across(regions: Array) -> Array:
    """Returns the number of words in a row of each region. Words start at the frame's columns 0, 32, 64 and so on."""
    return np.asarray((regions[..., 2] + (WORD_BITS - 1)) // WORD_BITS - regions[..., 0] // WORD_BITS)


def word_offsets(regions: Array) -> Array:
    """Returns the word at which each region starts, and then the number of words in all."""
    sizes = words_across(regions) * (regions[:, 3] - regions[:, 1]).astype(np.int64)
    return np.concatenate([[0], sizes.cumsum()])


def packed_region(pixels: Array, left: int) -> Array:
    """Returns the words that hold a boolean rectangle whose first column is the frame's column `left`."""
    before = left % WORD_BITS
    aligned = np.pad(pixels, ((0, 0), (before, -(before + pixels.shape[1]) % WORD_BITS)))
    return np.packbits(aligned, bitorder="little").view("<u4")


class Masks(NDArrayOperatorsMixin):
    """One boolean mask of the frame's size for each object in a frame, as returned by `nodes.instance_masks`.

    It behaves like a read-only array of shape `(objects, height, width)`, and `np.asarray(masks)` returns that array.
    It stores only the pixels near each object, as one bit each, so it is cheap to keep and to send.

    `masks[i]` unpacks a single mask. Indexing with a slice, a list of indices or one boolean per object returns the
    `Masks` of those objects. `Masks(array)` packs your own array, in which any non-zero value is inside the mask.
    """

    __slots__ = ("_regions", "_size", "_words")

    dtype = np.dtype(bool)
    ndim = 3

    def __init__(self, array: npt.ArrayLike) -> None:
        dense = np.asarray(array)
        if dense.ndim != 3 or dense.dtype.kind not in "biuf" or 0 in dense.shape[1:]:
            raise GraphError(f"masks are an array of shape (objects, height, width), not {brief(array)}")
        regions, parts = np.zeros((len(dense), 4), np.int32), [np.empty(0, "<u4")]
        for region, mask in zip(regions, dense, strict=True):
            if len(rows := np.flatnonzero(mask.any(1))):
                columns = np.flatnonzero(mask.any(0))
                region[:] = left, top, right, bottom = columns[0], rows[0], columns[-1] + 1, rows[-1] + 1
                parts.append(packed_region(mask[top:bottom, left:right] != 0, left))
        self._size, self._regions, self._words = dense.shape[1:], regions, np.concatenate(parts)

    @classmethod
    def _of(cls, size: tuple[int, ...], regions: Array, words: Array) -> Masks:
        """Wraps packed masks. `regions` has each one's left, top, right and bottom, and `words` their rows in turn."""
        masks = cls.__new__(cls)
        masks._size, masks._regions, masks._words = size, regions, words
        return masks

    @classmethod
    def _checked(cls, size: object, regions: object, words: object) -> Masks:
        """Does what `_of` does for parts that come from outside, or raises a `GraphError` if they do not agree."""
        if not (
            isinstance(size, list)
            and len(size) == 2
            and all(type(side) is int and side > 0 for side in size)
            and size[0] * size[1] <= MAX_PIXELS
        ):
            raise GraphError(
                f"their size is {brief(size)}; use a height and a width, of up to {MAX_PIXELS:,} pixels"
            )
        if not (isinstance(regions, np.ndarray) and regions.dtype == "<i4" and regions.shape[1:] == (4,)):
            raise GraphError("their regions must be int32 of shape (objects, 4)")
        starts, ends = regions[:, :2], regions[:, 2:]
        if not ((starts >= 0) & (starts <= ends) & (ends <= size[::-1])).all():
            raise GraphError("each region must be a left, top, right and bottom within their size")
        count = word_offsets(regions)[-1]
        if not (isinstance(words, np.ndarray) and words.dtype == "<u4" and words.shape == (count,)):
            raise GraphError(f"their words must be uint32 of shape ({count},), to fill their regions")
        return cls._of(tuple(size), regions, words)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of objects, and the frame's height and width."""
        return len(self), *self._size

    def __len__(self) -> int:
        return len(self._regions)

    def _rows(self) -> list[Array]:
        """Returns the words of each mask, with a row for each row of its region."""
        offsets, across = word_offsets(self._regions), words_across(self._regions)
        down = self._regions[:, 3] - self._regions[:, 1]
        return [
            self._words[offsets[k] : offsets[k + 1]].reshape(down[k], across[k]) for k in range(len(self))
        ]

    def _patches(self) -> Iterator[tuple[tuple[slice, slice], Array]]:
        """Yields each mask's region as an index into the frame, and the mask within that region."""
        for (left, top, right, bottom), rows in zip(self._regions.tolist(), self._rows(), strict=True):
            pixels = np.unpackbits(rows.view(np.uint8), axis=1, bitorder="little").view(bool)
            yield np.s_[top:bottom, left:right], pixels[:, left % WORD_BITS :][:, : right - left]

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("masks are packed, so they cannot become an array without a copy")
        dense = np.zeros(self.shape, bool if dtype is None else dtype)
        for mask, (region, pixels) in zip(dense, self._patches(), strict=True):
            mask[region] = pixels
        return dense

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(each, Masks) for each in options.get("out", ())):
            raise ValueError("masks are read-only; change np.asarray(masks) instead")
        options = {
            key: np.asarray(each) if isinstance(each, Masks) else each for key, each in options.items()
        }
        return getattr(ufunc, method)(
            *(np.asarray(e) if isinstance(e, Masks) else e for e in inputs), **options
        )

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, tuple) or (chosen := np.arange(len(self))[key]).ndim > 1:
            return np.asarray(self)[key]
        offsets = word_offsets(self._regions)
        parts = [self._words[offsets[k] : offsets[k + 1]] for k in chosen.reshape(-1)]
        masks = Masks._of(
            self._size, self._regions[chosen.reshape(-1)], np.concatenate([self._words[:0], *parts])
        )
        return masks if chosen.ndim else np.asarray(masks)[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[number] for number in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        """Gives the methods of the unpacked array, such as `sum` and `astype`."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'Masks' object has no attribute {name!r}")
        dense = np.asarray(self)
        dense.flags.writeable = False
        return getattr(dense, name)

    def run_lengths(self) -> list[dict[str, list[int]]]:
        """Returns each mask in COCO's uncompressed form, `{"size": [height, width], "counts": [...]}`.

        The counts are the lengths of alternating runs of pixels outside and inside the mask, going down each column in
        turn.
        """
        (height, width), encoded = self._size, []
        for (left, top, right, _), rows in zip(self._regions.tolist(), self._rows(), strict=True):
            # A run ends where a row differs from the one above, and few words have such a bit.
            changes = np.zeros((len(rows) + 1, rows.shape[1]), "<u4")
            changes[:-1] = rows
            changes[1:] ^= rows
            y, word = np.nonzero(changes)
            flips = np.unpackbits(changes[y, word].view(np.uint8), bitorder="little")
            which, bit = np.divmod(np.flatnonzero(flips), WORD_BITS)
            x = (left // WORD_BITS + word[which]) * WORD_BITS + bit
            places = (x * height + top + y[which])[(x >= left) & (x < right)]
            # A run that reaches the foot of one column may go on at the head of the next.
            places, repeats = np.unique(places, return_counts=True)
            ends = places[(repeats == 1) & (places < height * width)]
            counts = np.diff(ends, prepend=0, append=height * width)
            encoded.append({"size": [height, width], "counts": counts.tolist()})
        return encoded

    def __reduce__(self) -> tuple[Any, ...]:
        return Masks._of, (self._size, self._regions, self._words)

    def __repr__(self) -> str:
        return f"Masks(shape={self.shape})"
