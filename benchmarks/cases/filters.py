import cv2
from case import Case, gray, rgb

from aclflow import nodes as n

CASES = [
    Case("gaussian 5", gray, n.gaussian, lambda image, out: cv2.GaussianBlur(image, (5, 5), 0, dst=out)),
    Case("gaussian 5, RGB", rgb, n.gaussian, lambda image, out: cv2.GaussianBlur(image, (5, 5), 0, dst=out)),
]
