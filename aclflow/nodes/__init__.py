"""The functions that build a graph. Each takes streams and gives streams; nothing runs until the graph does."""

# ruff: noqa: F403 (each family lists its own nodes, so that a new one touches one file)

from . import nn as nn
from ._arithmetic import *
from ._blobs import *
from ._canny import *
from ._channels import *
from ._corners import *
from ._crops import *
from ._detections import *
from ._drawing import *
from ._feeds import *
from ._filters import *
from ._flow import *
from ._foreground import *
from ._geometry import *
from ._gradients import *
from ._histograms import *
from ._hog import *
from ._integral import *
from ._labels import *
from ._letterbox import *
from ._media import *
from ._merging import *
from ._onnx import *
from ._optical_flow import *
from ._pixels import *
from ._pyramids import *
from ._python import *
from ._rank import *
from ._records import *
from ._resize import *
from ._sinks import *
from ._sources import *
from ._stabilization import *
from ._statistics import *
from ._temporal import *
from ._tracking import *
from ._warps import *
