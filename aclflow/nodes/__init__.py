"""The functions that build a graph. Each takes streams and gives streams; nothing runs until the graph does."""

from ._blobs import blobs
from ._drawing import draw_boxes
from ._filters import box, dilate, erode, gaussian, magnitude, sobel
from ._flow import count, every, hold, map, otherwise, previous, records, source, stateful, time, when
from ._foreground import foreground
from ._geometry import crop, fill_border, resize
from ._pixels import absdiff, add, cast, convert, subtract, threshold, to_tensor
from ._sinks import write_jsonl, write_video
from ._sources import frames, images, input, pattern, video
from ._statistics import count_nonzero, equalize, histogram, mean_stddev
from ._temporal import running_average

__all__ = [
    "absdiff",
    "add",
    "blobs",
    "box",
    "cast",
    "convert",
    "count",
    "count_nonzero",
    "crop",
    "dilate",
    "draw_boxes",
    "equalize",
    "erode",
    "every",
    "fill_border",
    "foreground",
    "frames",
    "gaussian",
    "histogram",
    "hold",
    "images",
    "input",
    "magnitude",
    "map",
    "mean_stddev",
    "otherwise",
    "pattern",
    "previous",
    "records",
    "resize",
    "running_average",
    "sobel",
    "source",
    "stateful",
    "subtract",
    "threshold",
    "time",
    "to_tensor",
    "video",
    "when",
    "write_jsonl",
    "write_video",
]
