"""The node that tracks boxes from frame to frame, and its NumPy definition."""

from __future__ import annotations

import math

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.records import DETECTION, HEADER_WORDS, Array, pack_records, packed_words, unpack_records
from ...graph.spec import plain_spec
from ...graph.stream import Stream
from ...ir.expr import INT
from ...ir.routine import Launch, Target, routine
from ...ir.settings import derived, whole
from ...ir.state import Counter, State
from ...ir.tensor import Tensor, constant_tensor
from ..algorithms.coordinates import box_corners
from ..build import checks as check
from ..build.checks import Number
from ..build.construction import compute, node, records_of
from ..build.operands import records

_TRACK = np.dtype(
    [
        ("corners", "f4", 4),
        ("velocity", "f4", 2),
        ("kind", "i4"),
        ("name", "i4"),
        ("missed", "i4"),
        ("matched", "i4"),
    ]
)
_STEPS = 1 << 12  # overlaps are rounded down to multiples of 1 / _STEPS, so every device ranks them alike
_LAST_ID = 2_000_000_000  # low enough that int32 still holds the ids of the frame that exceeds it
_MAX_TRACKS = 1 << 12
_MAX_PATIENCE = 1 << 20


def _areas(corners: Array) -> Array:
    return np.asarray((corners[:, 2] - corners[:, 0]) * (corners[:, 3] - corners[:, 1]))


def _matches(boxes: Array, tracks: Array, least: int) -> tuple[list[int], list[int]]:
    """Pairs boxes with tracks greedily, greatest overlap first. Returns the box indices and the track indices."""
    seen, predicted = boxes["corners"][:, None], tracks["corners"]
    sides = np.minimum(seen[..., 2:], predicted[:, 2:]) - np.maximum(seen[..., :2], predicted[:, :2])
    shared = sides.clip(0).prod(2)
    box, track = np.nonzero((shared > 0) & (boxes["kind"][:, None] == tracks["kind"]))
    both = shared[box, track]
    either = _areas(boxes["corners"])[box] + _areas(predicted)[track] - both
    steps = np.zeros_like(both)
    for bit in (_STEPS >> shift for shift in range(_STEPS.bit_length())):
        steps[(steps + bit) * either <= _STEPS * both] += bit
    order = np.argsort(-steps, kind="stable")[: np.count_nonzero(steps >= least)]
    box_of: dict[int, int] = {}
    taken = set()
    for one_box, one_track in zip(box[order].tolist(), track[order].tolist(), strict=True):
        if one_box not in taken and one_track not in box_of:
            box_of[one_track] = one_box
            taken.add(one_box)
    return list(box_of.values()), list(box_of)


def _update_tracks(
    boxes: Array,
    before: Array,
    ids_before: Array,
    named: Array,
    after: Array,
    ids_after: Array,
    least: int,
    patience: int,
    capacity: int,
) -> None:
    """Advances the tracks by one frame. It is the NumPy definition of `kernels/track.kernel`."""
    found, total = unpack_records(boxes, DETECTION)
    if total < 0:  # The frame has failed.
        after[:], ids_after[:] = before, ids_before
        pack_records(found, total, named)
        return
    old = before[HEADER_WORDS:].view(_TRACK)[: before[0]].copy()
    old["corners"] += np.tile(old["velocity"], 2)
    new = np.zeros(min(len(found), capacity), _TRACK)
    new["corners"], new["kind"] = box_corners(found[:capacity]), found["idx_class"][:capacity]

    own, kept = _matches(new, old, least)
    residual = (new["corners"][own] - old["corners"][kept]).reshape(-1, 2, 2).sum(1)
    halvings = old["matched"][kept] + np.frexp(old["missed"][kept] + 1)[1]
    new["velocity"][own] = old["velocity"][kept] + np.ldexp(residual, -halvings[:, None])
    new["name"][own], new["matched"][own] = old["name"][kept], 1
    unmatched = np.flatnonzero(new["matched"] == 0)
    last_id = min(ids_before[0], _LAST_ID)
    new["name"][unmatched] = last_id + 1 + np.arange(len(unmatched))
    ids_after[0] = max(ids_before[0], last_id + len(unmatched))

    unseen = np.delete(old, kept)
    unseen["missed"] += 1
    tracks = np.concatenate([new, unseen[unseen["missed"] <= patience]])[:capacity]
    after[0] = len(tracks)
    after[HEADER_WORDS:].view(_TRACK)[: len(tracks)] = tracks
    found["track_id"] = -1
    found["track_id"][:capacity] = new["name"]
    pack_records(found, total, named)


@node
def track(
    boxes: Stream,
    *,
    min_overlap: Number = 0.1,
    patience: Number = 10,
    capacity: int = 1024,
    device: str | None = None,
) -> Stream:
    """Gives each `DETECTION` a `track_id` that stays with its object from frame to frame.

    Each track is expected to keep its velocity. Boxes and tracks of one `idx_class` are paired, greatest
    intersection over union first, down to `min_overlap`; a box left over starts a track. A track outlasts
    `patience` frames without a box. Of more than `capacity` tracks, those unseen for longest end first, and
    boxes after the first `capacity` of a frame get the id -1.

    Ids count up from 1 for each source, and none is used twice for one source name within a run. At a
    discontinuity all tracks end, and the ids go on from the last one. Needing more than two billion ids for
    one source is an error.

    Accuracy: every device gives the same ids.
    """
    check.number("min_overlap", min_overlap, 0, 1)
    check.number("patience", patience, 0)
    capacity = check.fixed("capacity", capacity, 1, _MAX_TRACKS)

    def define(found: Tensor) -> Tensor:
        def launches(_: Target) -> list[Launch]:
            constants = {"TRACK_WORDS": _TRACK.itemsize // 4, "STEPS": _STEPS, "LAST_ID": _LAST_ID}
            grid, scratch = (max(capacity, found.spec.shape[0]),), {"bids": plain_spec((capacity,), INT)}
            return [
                Launch(
                    kernel_source("boxes") + kernel_source("track"),
                    entry,
                    grid,
                    constants=constants,
                    scratch=scratch,
                )
                for entry in ("clear_bids", "match_boxes", "update_tracks")
            ]

        spec = plain_spec((packed_words(_TRACK, capacity),), INT)
        tracks = State(constant_tensor(spec))
        ids = Counter(_LAST_ID, f"track has given this source all its {_LAST_ID:,} ids; start a new run")
        named, tracks.after, ids.after = routine(
            "track",
            {"boxes": found, "before": tracks.before, "ids_before": ids.before},
            {"named": found.spec, "after": spec, "ids_after": ids.before.spec},
            scalars={
                "least": derived(min_overlap, lambda share: max(math.floor(share * _STEPS), 1), INT),
                "patience": whole(patience, (0, _MAX_PATIENCE)),
                "capacity": capacity,
            },
            numpy=_update_tracks,
            launches=launches,
        )
        return named

    return compute(define, records(boxes, DETECTION), gives=records_of(DETECTION), device=device)
