"""Create a node from a function that computes one pixel, and change its setting between frames."""

import numpy as np

import aclflow
from aclflow import nodes as n


@aclflow.kernel
def sharpen(pixel, blurred, amount):
    return pixel + amount * (pixel - blurred)


amount = aclflow.Param(0.5)
image = n.input("image")
graph = aclflow.Graph(sharp=sharpen(image, n.gaussian(image), amount))

step = np.uint8([[50, 50, 50, 150, 150, 150]])
for amount.value in (0.5, 2):
    print(amount.value, graph.apply(image=step)["sharp"])
