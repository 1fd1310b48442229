"""The forms that objects' masks and keypoints have on a device, and the nodes that convert to and from them.

Users get streams of `Masks` and of arrays, which are on the host. A node that is given one of those straight from
its decoder reads the decoder's own tensors instead, so nothing is downloaded for the sake of drawing.

Masks are two int32 tensors. The first row of the *table* is the number of masks, the frame's height and width, and
the number of tiles. Each further row is a mask's left, top, right and bottom, its first word, and its first tile.
The *words* are those of `Masks`. Both have a number of rows that is a power of two and suits the frame's masks, so
few plans are made and few spare bytes are moved.
"""

from __future__ import annotations

import numpy as np

from ...graph.errors import GraphError, brief
from ...graph.masks import Masks, word_offsets, words_across
from ...graph.operations import Control
from ...graph.records import Array, DType
from ...graph.spec import Spec, describe, plain_spec
from ...graph.stream import Known, Stream
from ...graph.values import Datum, FrameInfo
from . import checks as check
from .construction import add_node, gated_by, output

TABLE_COLUMNS = 6
TILE_ROWS = 8  # A tile is one word wide, and one work-item decodes it.
TILES_PER_ROW = 32  # of the words' tensor
_LEAST_ROWS = 512  # holds the default capacity of boxes, and masks that cover a 1080p frame twice


def mask_table(size: tuple[int, ...], regions: Array) -> Datum:
    """Returns the table for masks in these regions of a frame whose height and width are `size`."""
    count = len(regions)
    tiles = words_across(regions) * -((regions[:, 1] - regions[:, 3]) // TILE_ROWS)
    ends = tiles.cumsum(dtype=np.int64)
    total = int(ends[-1]) if count else 0
    rows = 1 << (max(_LEAST_ROWS, count + 1, -(-total // TILES_PER_ROW)) - 1).bit_length()
    table = np.zeros((rows, TABLE_COLUMNS), np.int32)
    table[0, :4] = count, *size, total
    entries = table[1 : count + 1]
    entries[:, :4], entries[:, 4], entries[:, 5] = regions, word_offsets(regions)[:-1], ends - tiles
    return Datum(table, plain_spec(table.shape, np.int32))


def words_spec(table: Spec) -> Spec:
    """Returns the description of the words that go with a table."""
    return plain_spec((table.shape[0], TILES_PER_ROW * TILE_ROWS), np.int32)


def masks_in(table: Array, words: Array) -> Masks:
    """Returns a copy of the masks that a table and its words hold."""
    count, height, width = table[0, :3].tolist()
    regions = table[1 : count + 1, :4].copy()
    return Masks._of(
        (height, width), regions, words.reshape(-1)[: word_offsets(regions)[-1]].view("<u4").copy()
    )


def _masks_on_host(_: FrameInfo, table: Datum, words: Datum) -> Datum:
    return Datum(masks_in(table.data, words.data))


def _as_masks(_: FrameInfo, value: Datum) -> Datum:
    if not isinstance(value.data, Masks | np.ndarray):
        raise GraphError(
            f"it takes Masks or an array of shape (boxes, height, width), not {brief(value.data)}"
        )
    return Datum(value.data if isinstance(value.data, Masks) else Masks(value.data))


def _table_of(_: FrameInfo, masks: Datum) -> Datum:
    return mask_table(masks.data._size, masks.data._regions)


def _words_of(_: FrameInfo, masks: Datum, table: Datum) -> Datum:
    assert table.spec is not None
    spec, used = words_spec(table.spec), masks.data._words
    words = np.zeros(spec.shape, np.int32)
    words.reshape(-1)[: len(used)] = used.view(np.int32)
    return Datum(words, spec)


def values_record(*shape: int) -> DType:
    """Returns the type of a record that holds one box's float32 values, such as its keypoints."""
    return np.dtype([("values", "<f4", shape)])


def _keypoints_on_host(_: FrameInfo, records: Datum) -> Datum:
    # It is left undescribed, because its shape would pass for that of an RGB image.
    return Datum(records.data["values"])


def _keypoint_records(_: FrameInfo, value: Datum) -> Datum:
    points = value.data
    if not (
        isinstance(points, np.ndarray)
        and points.dtype.kind in "iuf"
        and points.shape[2:] in ((2,), (3,))
        and points.shape[1]
    ):
        raise GraphError(f"it takes keypoints of shape (boxes, K, 3) or (boxes, K, 2), not {brief(points)}")
    records = np.ones(len(points), values_record(points.shape[1], 3))
    records["values"][..., : points.shape[2]] = points
    return Datum(records, describe(records.shape, records.dtype))


_MASKS_ON_HOST = Control(lambda: _masks_on_host)
_KEYPOINTS_ON_HOST = Control(lambda: _keypoints_on_host)


def masks_stream(table: Stream, words: Stream) -> Stream:
    """Returns the stream of `Masks` that users get for a table and its words."""
    return output(add_node(_MASKS_ON_HOST, [table, words]), Known("masks"))


def packed_masks(masks: Stream) -> tuple[Stream, Stream]:
    """Returns the table and the words of a stream of `Masks`, or of arrays of shape (boxes, height, width)."""
    maker = check.stream(masks, "masks")._port.node
    if maker.operation is _MASKS_ON_HOST:
        table, words = maker.streams
        return gated_by(table, masks), words
    packed = output(add_node(Control(lambda: _as_masks), [masks._presented()]))
    table = output(add_node(Control(lambda: _table_of), [packed]))
    return table, output(add_node(Control(lambda: _words_of), [packed, table]))


def keypoints_stream(records: Stream) -> Stream:
    """Returns the stream of arrays that users get for a record of keypoints for each box."""
    return output(add_node(_KEYPOINTS_ON_HOST, [records]))


def packed_keypoints(keypoints: Stream) -> Stream:
    """Returns a stream of keypoints as a record for each box, whose values have the shape (K, 3)."""
    maker = check.stream(keypoints, "keypoints")._port.node
    if maker.operation is _KEYPOINTS_ON_HOST:
        return gated_by(maker.streams[0], keypoints)
    return output(add_node(Control(lambda: _keypoint_records), [keypoints._presented()]))
