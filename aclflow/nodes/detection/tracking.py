"""The node that tracks boxes from frame to frame."""

from __future__ import annotations

import math

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.errors import GraphError, brief
from ...graph.operations import Control
from ...graph.records import DETECTION
from ...graph.spec import plain_spec
from ...graph.stream import Stream
from ...ir import clock
from ...ir.expr import INT
from ...ir.routine import Launch, Target, routine
from ...ir.settings import derived, real, whole
from ...ir.state import Counter, State
from ...ir.tensor import Tensor, constant_tensor
from ..build import checks as check
from ..build.checks import Number
from ..build.construction import add_node, compute, node, output, records_of
from ..build.operands import records
from . import _assignment, _track_clock, _track_motion, _tracks
from ._looks import looks_of
from ._track_motion import STEPS
from ._tracks import CHOICES, FIRST_PRIORS, PRIORS, SOURCE, track_type, update_tracks

_LAST_ID = 2_000_000_000  # low enough that int32 still holds the ids of the frame that exceeds it
_MAX_TRACKS = 1 << 12
_MAX_PATIENCE = 1 << 20
_MAX_HITS = 10_000
_WORK_WORDS = CHOICES + 14  # of scratch memory, for each track
_KERNELS = "boxes", "track_clock", "track_motion", "assignment", "track"


def _constants(has_looks: bool) -> dict[str, float]:
    """Returns what the kernels share with their NumPy definition: its constants, and the offsets of its fields."""
    shared = vars(_assignment) | vars(_track_clock) | vars(_track_motion) | vars(_tracks)
    constants = {
        name: value for name, value in shared.items() if name.isupper() and type(value) in (int, float)
    }
    for layout in (SOURCE, track_type(has_looks)):
        constants |= {name.upper(): field[1] // 4 for name, field in (layout.fields or {}).items()}
    constants |= {f"FIRST_{name.upper()}": first for name, first in zip(PRIORS, FIRST_PRIORS, strict=True)}
    sizes = {"SOURCE_WORDS": SOURCE.itemsize // 4, "TRACK_WORDS": track_type(has_looks).itemsize // 4}
    return constants | sizes | {"HAS_LOOKS": int(has_looks)}


@node
def track(
    boxes: Stream,
    *,
    min_overlap: Number | None = None,
    patience: Number = 30,
    min_hits: Number = 2,
    start_score: Number | None = None,
    by_class: bool = False,
    appearance: Stream | None = None,
    capacity: int = 1024,
    device: str | None = None,
) -> Stream:
    """Tracks objects across frames, by giving each `DETECTION` a `track_id` that stays with its object.

    The records are otherwise unchanged. Each track has a Kalman filter that uses the frames' timestamps. The node finds
    the most likely overall assignment of boxes to tracks. It assigns the strong boxes first, and then assigns the weak
    boxes to the remaining tracks.

    - `start_score` is the minimum `score` of a strong box. A strong box that matches no track starts a new one. By
      default the levels adapt to the source's own scores, and a track whose scores resemble the source's false
      detections needs four times as many hits.
    - `min_hits` is the number of boxes that confirm a track. `track_id` is -1 until then. A track's second box counts
      only if it overlaps the first.
    - `patience` is the number of the source's frames for which a confirmed track survives without a box, including
      dropped and skipped frames. A track always survives until the next frame that reaches this node, if that frame
      comes within 2 s.
    - `min_overlap` is the minimum intersection over union between a box and its track's predicted box.
    - `by_class=True` matches a box only to a track with the same `idx_class`.
    - `appearance` is a stream with an embedding of any length for each box, such as a network computes from `crops`.
      The cosine similarity of the embeddings then also affects the matching. It may be skipped on any frame.
    - `capacity` is the maximum number of tracks. If there are more, the tracks that have been unseen for longest end
      first. Boxes after the first `capacity` in a frame get the id -1.

    Each source's ids count up from 1 as tracks are confirmed. Within a run, an id is never reused for the same source
    name. At a discontinuity all tracks end, and new ids continue from the last one. A source that needs more than two
    billion ids raises an error.

    Accuracy: every device produces the same ids.
    """
    if min_overlap is not None:
        check.number("min_overlap", min_overlap, 0, 1)
    if start_score is not None:
        check.number("start_score", start_score)
    check.number("patience", patience, 0, whole=True)
    check.number("min_hits", min_hits, 1, _MAX_HITS, whole=True)
    if not isinstance(by_class, bool | np.bool_):
        raise GraphError(f"by_class={brief(by_class)} is not valid; use True or False")
    capacity = check.fixed("capacity", capacity, 1, _MAX_TRACKS)
    has_looks = appearance is not None

    def define(found: Tensor, *looks: Tensor) -> Tensor:
        def launches(_: Target) -> list[Launch]:
            source, constants = "".join(map(kernel_source, _KERNELS)), _constants(has_looks)
            scratch = {"work": plain_spec((_WORK_WORDS * capacity + 1,), INT)}
            steps = [
                ("rank_tracks", capacity, 64),
                ("assign_boxes", 1, 1),
                ("update_tracks", max(capacity, found.spec.shape[0]), 64),
            ]
            return [
                Launch(source, entry, (items,), (group,), constants, scratch=scratch)
                for entry, items, group in steps
            ]

        spec = plain_spec(((SOURCE.itemsize + capacity * track_type(has_looks).itemsize) // 4,), INT)
        tracks = State(constant_tensor(spec))
        ids = Counter(_LAST_ID, f"track has given this source all its {_LAST_ID:,} ids; start a new run")
        inputs = {"boxes": found, "before": tracks.stored, "ids_before": ids.before}
        named, tracks.after, ids.after = routine(
            "track",
            inputs | ({"looks": looks[0]} if looks else {}),
            {"named": found.spec, "after": spec, "ids_after": ids.before.spec},
            scalars={
                **clock.clock_scalars(),
                "fresh": tracks.fresh,
                "least": 0 if min_overlap is None else derived(min_overlap, _least_steps, INT),
                "patience": whole(patience, (0, _MAX_PATIENCE)),
                "min_hits": whole(min_hits, (1, _MAX_HITS), "ceil"),
                "start_score": real(0 if start_score is None else start_score),
                "adapts": int(start_score is None),
                "by_class": int(by_class),
                "capacity": capacity,
                "most_ids": _LAST_ID,
            },
            numpy=update_tracks,
            launches=launches,
        )
        return named

    operands: list[object] = [records(boxes, DETECTION)]
    if appearance is not None:
        streams = [boxes, check.stream(appearance, "appearance")._unpadded()]
        operands.append(
            output(add_node(Control(lambda: looks_of), streams, follows=[boxes], name="appearance"))
        )
    return compute(define, *operands, gives=records_of(DETECTION), device=device)


def _least_steps(share: float) -> int:
    return max(math.floor(share * STEPS), 1)
