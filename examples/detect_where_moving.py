"""Run a detector only on frames where something moves, and track what it finds.

python detect_where_moving.py [VIDEO MODEL.onnx]

With no arguments, it generates a scene and a tiny model that detects bright patches.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx.numpy_helper
import onnx.parser

from aclflow import Graph, pipelines
from aclflow import nodes as n

# The model reports a 16x16 box every 4 pixels, with the box's brightness as its score, in YOLOv8's layout.
TINY_MODEL = """
<ir_version: 8, opset_import: ["": 13]>
bright (float[1, 3, 64, 128] image) => (float[1, 5, 377] found) <int64[3] flat = {1, 1, 377}> {
    windows = AveragePool <kernel_shape = [16, 16], strides = [4, 4]> (image)
    brightness = ReduceMean <axes = [1]> (windows)
    scores = Reshape(brightness, flat)
    found = Concat <axis = 1> (boxes, scores)
}
"""


def save_tiny_model(path):
    model, (y, x) = onnx.parser.parse_model(TINY_MODEL), 8 + 4 * np.indices((13, 29)).reshape(2, -1)
    boxes = np.float32([[x, y, np.full(377, 16), np.full(377, 16)]])
    model.graph.initializer.append(onnx.numpy_helper.from_array(boxes, "boxes"))
    onnx.save(model, path)
    return path


def scene():
    """Yields dark frames, which a white square crosses after a while."""
    for left in range(-130, 400, 10):
        picture = np.full((160, 320, 3), 40, np.uint8)
        picture[60:100, max(left, 0) : max(left + 40, 0)] = 255
        yield picture


def watch(frames, model, **settings):
    moving = n.blobs(n.foreground(frames), min_area=100)
    boxes = pipelines.detect(n.when(moving, frames), model, **settings)["boxes"]
    with Graph(tracks=n.track(boxes)).run() as run:
        for frame in run:
            if frame["tracks"] is None:
                print(frame.index, "still")
            else:
                confirmed = frame["tracks"][frame["tracks"]["track_id"] > 0]
                print(frame.index, *(f"#{t['track_id']} at {t['x']:.0f}, {t['y']:.0f}" for t in confirmed))


if len(sys.argv) == 3:
    watch(n.video(sys.argv[1]), sys.argv[2])
else:
    with tempfile.TemporaryDirectory() as folder:
        watch(n.frames(scene()), save_tiny_model(Path(folder, "bright.onnx")), threshold=0.7, max_overlap=0.1)
