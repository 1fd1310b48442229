"""The IDF1 of `track` beside ByteTrack's, on the same synthetic detections: python benchmarks/tracking.py [WORD ...]

Words choose the scenes whose names contain them. `track` always has its defaults.

It needs the package `trackers`. Install that in a separate environment, because it replaces the tests' build of OpenCV.
"Tuned" is the best of several settings of ByteTrack for each kind of scene, chosen on the very scenes that are scored.
"""

import argparse

import numpy as np
import supervision
from trackers import ByteTrackTracker
from trackers.utils.iou import BIoU
from trackers.utils.state_representations import XCYCSRStateEstimator
from tracking_scenes import HELD_OUT, SCENES, idf1, shots, switches, track_ids


def bytetrack_ids(frames, *, timed=False, **settings):
    tracker, ids = ByteTrackTracker(**settings), []
    for frame in frames:
        x, y, width, height, _, scores, _ = (frame.boxes[name] for name in frame.boxes.dtype.names)
        # It reorders the boxes and ignores their classes, so those can carry their places.
        boxes = supervision.Detections(
            np.stack([x, y, x + width, y + height], 1), confidence=scores, class_id=np.arange(len(x))
        )
        result = tracker.update(boxes, timestamp=frame.time if timed else None)
        ids.append(np.full(len(x), -1))
        if len(result):
            ids[-1][result.class_id] = result.tracker_id
    return ids


def expert_settings(scene):
    """Returns settings for someone who knows the scene's scores and frame rate, and whether it drops frames."""
    level = min(scene.scores[0], 0.7)
    known = {
        "timed": bool(scene.drop or scene.keep < 1 or scene.every > 1),
        "frame_rate": scene.fps,
        "lost_track_buffer": round(35 * 30 / scene.fps),
        "track_activation_threshold": level,
        "high_conf_det_threshold": min(level, 0.6),
    }
    changes = [
        {"minimum_iou_threshold": 0.03},
        {"minimum_iou_threshold": 0.25, "lost_track_buffer": 10},
        {"state_estimator_class": XCYCSRStateEstimator},
        {"iou": BIoU(buffer_ratio=0.5)},
    ]
    return [known | each for each in changes]


def scored(scenes, tracker):
    """Returns the mean IDF1 of the scenes, and their id switches in all."""
    results = [(frames, tracker(frames)) for frames in scenes]
    return np.mean([idf1(*each) for each in results]), sum(switches(*each) for each in results)


def compare(scene, seeds, device):
    scenes = [shots(scene, seed) for seed in seeds]
    peers = [
        scored(scenes, lambda frames, settings=settings: bytetrack_ids(frames, **settings))
        for settings in [{}, *expert_settings(scene)]
    ]
    return scored(scenes, lambda frames: track_ids(frames, device)), peers[0], max(peers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[200, 201, 202, 203])
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    print("| Scene | `track` | ByteTrack | ByteTrack, tuned |\n|---|--:|--:|--:|")
    for name, scene in (SCENES | HELD_OUT).items():
        if any(word in name for word in arguments.words or [""]):
            results = compare(scene, arguments.seeds, arguments.device)
            cells = [f"{score:.3f} ({count})" for score, count in results]
            print(f"| {name}{' *' * (name in HELD_OUT)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
