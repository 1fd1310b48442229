import cv2
import numpy as np
from case import Case, picture, rgb

from aclflow import nodes as n

FROM_RGB = {"hsv": cv2.COLOR_RGB2HSV, "i420": cv2.COLOR_RGB2YUV_I420, "yuyv": cv2.COLOR_RGB2YUV_YUYV}


def conversion(source, target, code, tolerance=0):
    def inputs(width, height):
        if source in FROM_RGB:
            return [cv2.cvtColor(picture(width, height, "rgb"), FROM_RGB[source])]
        return [picture(width, height, "gray" if source.startswith("bayer") else source)]

    return Case(
        f"convert {source} to {target}",
        inputs,
        lambda s: n.convert(s, target),
        lambda image, out: cv2.cvtColor(image, code, dst=out),
        tolerance,
        format=source,
    )


def p010(width, height):
    return [picture(width, height, "nv12") * np.uint16(256)]


def three_grays(width, height):
    return cv2.split(picture(width, height, "rgb"))


CASES = [
    conversion("rgb", "gray", cv2.COLOR_RGB2GRAY),
    conversion("rgb", "bgr", cv2.COLOR_RGB2BGR),
    conversion("rgb", "rgba", cv2.COLOR_RGB2RGBA),
    conversion("rgb", "hsv", cv2.COLOR_RGB2HSV),
    conversion("rgb", "i420", cv2.COLOR_RGB2YUV_I420),
    conversion("rgb", "yuyv", cv2.COLOR_RGB2YUV_YUYV),
    conversion("gray", "rgb", cv2.COLOR_GRAY2RGB),
    conversion("hsv", "rgb", cv2.COLOR_HSV2RGB, tolerance=1),
    conversion("nv12", "rgb", cv2.COLOR_YUV2RGB_NV12),
    conversion("i420", "rgb", cv2.COLOR_YUV2RGB_I420),
    conversion("yuyv", "rgb", cv2.COLOR_YUV2RGB_YUYV),
    conversion("bayer_rggb", "rgb", cv2.COLOR_BayerRGGB2RGB),
    conversion("bayer_rggb", "gray", cv2.COLOR_BayerRGGB2GRAY),
    Case("convert p010 to rgb", p010, lambda s: n.convert(s, "rgb", bits=8), None, format="p010"),
    Case(
        "extract_channel",
        rgb,
        lambda s: n.extract_channel(s, 1),
        lambda image, out: cv2.extractChannel(image, 1, dst=out),
    ),
    Case(
        "combine_channels", three_grays, n.combine_channels, lambda *planes, out: cv2.merge(planes, dst=out)
    ),
]
