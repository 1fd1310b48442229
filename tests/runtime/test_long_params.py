"""A run does not keep the earlier values of its params."""

import tracemalloc

import numpy as np

from aclflow import Graph, Param
from aclflow import nodes as n


def test_an_array_that_is_set_for_each_frame_does_not_pile_up():
    picture = np.zeros((512, 512), np.uint8)
    mask = Param(picture)
    with Graph(out=n.count_nonzero(n.absdiff(n.input("image"), mask))).run("cpu") as run:
        run.submit(image=picture)
        tracemalloc.start()
        try:
            for level in range(50):
                run.set({mask: picture + level})
                run.submit(image=picture)
                run.submit({mask: picture + level}, image=picture)
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert held < 20 * picture.nbytes
