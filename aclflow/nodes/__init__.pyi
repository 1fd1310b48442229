from . import nn as nn
from ._arithmetic import (
    absdiff as absdiff,
    add as add,
    add_weighted as add_weighted,
    bitwise_and as bitwise_and,
    bitwise_not as bitwise_not,
    bitwise_or as bitwise_or,
    bitwise_xor as bitwise_xor,
    multiply as multiply,
    subtract as subtract,
)
from ._blobs import blobs as blobs
from ._canny import canny as canny
from ._channels import combine_channels as combine_channels, extract_channel as extract_channel
from ._clahe import clahe as clahe
from ._convolution import convolve as convolve
from ._corners import fast_corners as fast_corners, harris_corners as harris_corners
from ._crops import crops as crops
from ._detections import detections as detections
from ._draw_boxes import draw_boxes as draw_boxes
from ._drawing import draw_mask as draw_mask, draw_points as draw_points, draw_tracks as draw_tracks
from ._feeds import receive as receive, record as record, replay as replay, send as send
from ._filters import box as box, gaussian as gaussian
from ._flow import (
    every as every,
    hold as hold,
    otherwise as otherwise,
    previous as previous,
    source as source,
    time as time,
    when as when,
)
from ._foreground import foreground as foreground
from ._geometry import (
    crop as crop,
    fill_border as fill_border,
    flip as flip,
    rotate as rotate,
    transpose as transpose,
)
from ._gradients import (
    derivative as derivative,
    magnitude as magnitude,
    phase as phase,
    scharr as scharr,
    sobel as sobel,
)
from ._histograms import equalize as equalize, histogram as histogram, otsu_level as otsu_level
from ._hog import hog_descriptor as hog_descriptor, hog_detect as hog_detect, hog_gradient as hog_gradient
from ._hog_model import HogModel as HogModel
from ._integral import integral as integral
from ._labels import top_labels as top_labels
from ._letterbox import letterbox as letterbox
from ._lookup import lookup as lookup
from ._media import decode as decode, images as images, video as video
from ._merging import merge as merge, sync as sync
from ._min_max import min_max as min_max, min_max_locations as min_max_locations
from ._onnx import onnx as onnx
from ._optical_flow import optical_flow as optical_flow
from ._pixels import (
    cast as cast,
    convert as convert,
    in_range as in_range,
    threshold as threshold,
    to_tensor as to_tensor,
)
from ._pyramids import (
    gaussian_pyramid as gaussian_pyramid,
    laplacian_pyramid as laplacian_pyramid,
    laplacian_reconstruct as laplacian_reconstruct,
)
from ._python import map as map, stateful as stateful
from ._rank import (
    dilate as dilate,
    erode as erode,
    median as median,
    suppress_non_maxima as suppress_non_maxima,
)
from ._records import count as count, records as records
from ._resize import resize as resize
from ._sinks import write_clips as write_clips, write_jsonl as write_jsonl, write_video as write_video
from ._sources import frames as frames, input as input, pattern as pattern
from ._stabilization import estimate_motion as estimate_motion, steady_motion as steady_motion
from ._statistics import count_nonzero as count_nonzero, mean_stddev as mean_stddev
from ._temporal import (
    accumulate as accumulate,
    accumulate_squared as accumulate_squared,
    running_average as running_average,
)
from ._tracking import track as track
from ._warps import (
    remap as remap,
    undistort as undistort,
    warp_affine as warp_affine,
    warp_perspective as warp_perspective,
)
