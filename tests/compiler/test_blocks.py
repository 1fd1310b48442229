"""Large images take another schedule on GPUs, which must give what NumPy does."""

import numpy as np
import pytest

from aclflow import nodes as n
from aclflow.compiler.render import step as render
from tests.support import apply, noise, same
from tests.support.twins import twin

HEIGHT, WIDTH = 480, 560
GRAY, RGB, NV12 = (HEIGHT, WIDTH), (HEIGHT, WIDTH, 3), (HEIGHT * 3 // 2, WIDTH)
CASES = {
    "edges": (GRAY, None, lambda s: n.threshold(n.magnitude(*n.sobel(n.gaussian(s, size=3)), norm="l1"), 90)),
    "two outputs": (GRAY, None, lambda s: n.sobel(s, border="replicate")),
    "constant border": (
        GRAY,
        None,
        lambda s: n.erode(n.dilate(s, size=3), size=3, border="constant", value=9),
    ),
    "colour": (RGB, None, lambda s: n.box(s, size=3)),
    "float": (GRAY, None, lambda s: n.gaussian(n.add(n.cast(s, np.float32), 0.5), size=3)),
    "video": (NV12, "nv12", lambda s: n.convert(s, "rgb")),
    "tensor": (RGB, None, lambda s: n.to_tensor(s, std=256)),
}


@pytest.mark.parametrize("case", CASES)
def test_blocks_equal_numpy(case, driver, monkeypatch):
    shape, format, build = CASES[case]
    monkeypatch.delattr(render, "render_tiles")
    actual, expected = (
        apply(build, noise(shape), device=device, format=format) for device in (twin(driver, gpu=True), "cpu")
    )
    same(np.asarray(actual), np.asarray(expected))
