"""Reads a detector's outputs for a batch of tiles as one list, and joins the boxes that several tiles found.

Two boxes of one class from different tiles *match* if they agree within the region that both tiles see. Each box is
linked to its best match in each other tile, if that is mutual, and linked boxes are one object. Its box is that of
its *seed*, which is the strongest box that no tile's edge has cut, or else the strongest. The seed grows to hold
the boxes that reach beyond its own tile. A cut box with no link is dropped if it lies within a larger box.

`kernels/join_tiles.kernel` has the same steps.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.errors import GraphError
from ...graph.records import DETECTION, Array, pack_records, unpack_records
from ...graph.spec import plain_spec, records_spec
from ...ir.network import Shape
from ...ir.routine import Launch, Target, routine
from ...ir.tensor import Tensor
from ._candidates import DetectionHead, as_float32
from .layouts import Layout

MOST_JOINED = 4096  # boxes of all tiles, unless the capacity is larger; each is compared with every other
_LEAST_MATCH = 0.4  # the intersection over union of two boxes, within the region that both tiles see
_COVERED = 0.7  # the share of a cut box that must lie within another for it to be dropped
_EDGE_SHARE, _LEAST_EDGE = (
    1 / 64,
    2.0,
)  # A box this near a tile's edge is cut: a share of the tile, and pixels.
_WORK_WORDS = 12


def tile_shapes(outputs: Sequence[Tensor], tiles: int, *, has_batch_axis: bool) -> list[Shape]:
    """Returns the shapes that the outputs would have for one tile."""
    shapes = [each.spec.shape for each in outputs]
    if any(len(shape) < 3 or shape[0] != tiles for shape in shapes):
        given = " and ".join(map(str, shapes))
        raise GraphError(
            f"for {tiles} tiles, the outputs must have the shape ({tiles}, ..., ...), not {given}"
        )
    return [(1, *shape[1:]) if has_batch_axis else shape[1:] for shape in shapes]


def rows_of_tiles(output: Tensor, tiles: int, *, by_column: bool = False, is_shared: bool = False) -> Tensor:
    """Returns float32 `(1, tiles * boxes, values)`, with the rows of each tile in turn.

    With `by_column` a box is a column of `output`. One that `is_shared` has one set of rows, which every tile gets.
    """
    output = as_float32(output)
    boxes, values = output.spec.shape[-2:][:: -1 if by_column else 1]
    spec = plain_spec((1, tiles * boxes, values), np.float32)
    if not (by_column or is_shared):
        return output.viewed(spec)

    def numpy(given: Array, rows: Array, **_: int) -> None:
        given = given.reshape(-1, *given.shape[-2:])
        rows.reshape(tiles, boxes, values)[:] = given.swapaxes(1, 2) if by_column else given

    steps = {"box_step": 1, "value_step": boxes} if by_column else {"box_step": values, "value_step": 1}
    return routine(
        "tile rows",
        {"given": output},
        {"rows": spec},
        scalars={**steps, "tile_step": boxes * values * (not is_shared), "per_tile": boxes, "values": values},
        numpy=numpy,
        launches=lambda _: [Launch(kernel_source("join_tiles"), "tile_rows", (boxes, tiles), (64, 1))],
    )[0]


def head_of_tiles(outputs: Sequence[Tensor], shapes: Sequence[Shape], layout: Layout) -> DetectionHead:
    """Returns the outputs for all tiles as one head. `shapes` are those for one tile."""
    classes, tiles = layout.score_count(shapes), outputs[0].spec.shape[0]
    rows = [rows_of_tiles(each, tiles, by_column=layout.by_column) for each in outputs]
    return DetectionHead(replace(layout, by_column=False), rows[0], rows[-1], rows[0].spec.shape[1], classes)


def _area(boxes: Array) -> Array:
    return np.asarray((boxes[..., 2:] - boxes[..., :2]).clip(0).prod(-1))


def _common(first: Array, second: Array) -> Array:
    near, far = np.maximum(first[..., :2], second[..., :2]), np.minimum(first[..., 2:], second[..., 2:])
    return np.concatenate([near, far], -1)


def _objects(kinds: Array, tiles: Array, stretched: Array, views: Array) -> Array:
    """Returns for each box the first box of its object."""
    best: dict[tuple[int, int], int] = {}  # each box's best match in each other tile
    for a in range(len(kinds)):
        others = np.flatnonzero((kinds == kinds[a]) & (tiles != tiles[a]))
        shared = _common(views[a], views[others])
        own, other = _common(stretched[a], shared), _common(stretched[others], shared)
        both = _area(_common(own, other))
        agreement = np.where(both > 0, both / (_area(own) + _area(other) - both), 0)
        for k in np.argsort(-agreement, kind="stable")[
            : np.count_nonzero(agreement > np.float32(_LEAST_MATCH))
        ]:
            best.setdefault((a, tiles[others[k]]), others[k])
    roots = np.arange(len(kinds))
    for (a, _), b in best.items():
        if best.get((b, tiles[a])) == a:
            roots[roots == max(roots[a], roots[b])] = min(roots[a], roots[b])
    return roots


@np.errstate(all="ignore")
def _join(boxes: Array, geometry: Array, records: Array, per_tile: int, capacity: int, **_: float) -> None:
    found, total = unpack_records(boxes, DETECTION)
    tiles, kinds = found["track_id"] // per_tile, found["idx_class"]
    shifts, frame, size = np.split(geometry.reshape(-1, 8)[tiles, 2:], 3, axis=1)
    near = np.stack([found["x"], found["y"]], 1) - shifts
    far = near + np.stack([found["width"], found["height"]], 1)
    bounds = np.hstack([-shifts, size - shifts])
    placed = _common(np.hstack([near, far]), np.hstack([0 * frame, frame]))
    edge = np.maximum(size * np.float32(_EDGE_SHARE), np.float32(_LEAST_EDGE))
    views = bounds + np.hstack([-edge, edge])
    is_inner = np.hstack([shifts < 0, size - shifts < frame])
    is_cut = is_inner & np.hstack([placed[:, :2] < edge - shifts, placed[:, 2:] > size - shifts - edge])
    roots = _objects(kinds, tiles, np.where(is_cut, views, placed), views)
    kept = []
    for root in np.flatnonzero((roots == np.arange(len(found))) & (_area(placed) > 0)):
        members = np.flatnonzero(roots == root)
        seed = members[is_cut[members].any(1).argmin()]
        box, area = placed[seed], _area(placed[seed])
        if len(members) == 1 and is_cut[seed].any():
            covers = _area(_common(box, placed)) > np.float32(_COVERED) * area
            if (covers & (kinds == kinds[seed]) & (tiles != tiles[seed]) & (_area(placed) > area)).any():
                continue
        parts = placed[members]
        parts = np.vstack([box, parts[(_common(parts, bounds[seed]) != parts).any(1) & (members != seed)]])
        start, end = parts[:, :2].min(0), parts[:, 2:].max(0)
        kept.append((*start, *(end - start), kinds[root], found["score"][root], -1))
    pack_records(np.array(kept[:capacity], DETECTION), len(kept) + total - len(found), records)


def joined_tiles(found: Tensor, geometry: Tensor, per_tile: int, capacity: int) -> Tensor:
    """Returns the objects in the frame's coordinates, strongest first.

    `found` has the boxes of all tiles, strongest first, each in its tile's coordinates. Their `track_id` is their row,
    of which each tile has `per_tile`.
    """
    [room] = found.spec.shape

    def launches(_: Target) -> list[Launch]:
        scratch = {"work": plain_spec((room, _WORK_WORDS), np.int32)}
        constants = {"LEAST_MATCH": _LEAST_MATCH, "COVERED": _COVERED, "WORK_WORDS": _WORK_WORDS}
        constants |= {"EDGE_SHARE": _EDGE_SHARE, "LEAST_EDGE": _LEAST_EDGE}
        steps = "place_boxes", "link_boxes", "find_roots", "grow_seeds", "list_objects"
        source = kernel_source("join_tiles")
        return [Launch(source, each, (room,), (32,), constants, scratch=scratch) for each in steps]

    return routine(
        "join tiles",
        {"boxes": found, "geometry": geometry},
        {"records": records_spec(DETECTION, capacity)},
        scalars={"per_tile": per_tile, "capacity": capacity},
        numpy=_join,
        launches=launches,
    )[0]
