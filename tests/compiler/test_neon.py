"""The strips that are tuned for Arm are right on any processor. tests/platforms/neon.py checks their code on Arm."""

import cv2
import numpy as np
import pytest

from aclflow import nodes as n
from aclflow.compiler.render.strips import neon
from aclflow.ir.expr import INT, X, const, make
from tests.platforms.arm_loops import innermost_loops
from tests.platforms.neon import faults_of
from tests.support import apply, noise, same
from tests.support.environment import require
from tests.support.kernel_cases import CASES, GENERATED, check
from tests.support.twins import twin


@pytest.fixture
def arm():
    return twin(require("cl"), neon=True)


def test_converted_and_resized_video_equals_opencv(arm):
    picture = noise((36, 202))
    rgb = cv2.cvtColor(picture, cv2.COLOR_YUV2RGB_NV12)
    same(apply(lambda s: n.convert(s, "rgb"), picture, device=arm, format="nv12"), rgb)
    smaller = apply(
        lambda s: n.resize(n.convert(s, "rgb"), width=67, height=5), picture, device=arm, format="nv12"
    )
    same(smaller, cv2.resize(rgb, (67, 5)))


@pytest.mark.parametrize(("dtype", "channels"), [("uint8", 2), ("uint8", 4), ("int16", 3), ("float32", 3)])
def test_channels_are_separated_and_interleaved(arm, dtype, channels):
    picture = noise((5, 70, channels), dtype)

    def reversed_channels(s):
        return n.combine_channels(*(n.extract_channel(s, channel) for channel in reversed(range(channels))))

    same(apply(reversed_channels, picture, device=arm), picture[..., ::-1])


@pytest.mark.heavy
@pytest.mark.parametrize("name", [*(name for name in GENERATED if "in blocks" not in name), "foreground"])
def test_generated_kernels_equal_numpy(arm, name):
    check(CASES[name], arm, strict=True)


def test_a_box_filter_divides_exactly(arm):
    picture = noise((20, 70))
    picture[:, 40:] = 255
    same(apply(lambda s: n.box(s, size=15), picture, device=arm), cv2.blur(picture, (15, 15)))


@pytest.mark.parametrize("most", [255, 20_000, 57_487, 65_535])
def test_every_reciprocal_is_exact(most):
    values, found = np.arange(most + 1), 0
    for divisor in (*range(2, 40), 225, 255, 961, 40_000):
        dividend = make("and", (X, const(most, INT)), INT, (0, most))
        if pair := neon.reciprocal(make("div", (dividend, const(divisor, INT)), INT, (0, most // divisor))):
            found += 1
            assert np.array_equal(values * pair[0] >> pair[1], values // divisor)
    assert found > 20


@pytest.mark.parametrize(
    ("extra", "faults"),
    [
        ("umlal\tv0.4s, v1.4h, v2.4h", []),
        ("ldrb\tw8, [x9, x10]", ["is mostly scalar"]),
        ("umov\tw8, v0.b[3]", ["moves single lanes"]),
        ("str\tq3, [sp, #32]", ["spills registers"]),
        ("bl\t400 <sqrtf>", ["is mostly scalar", "calls a function"]),
    ],
)
def test_the_check_of_arms_code_finds_poor_loops(extra, faults):
    inner = [*["add\tv0.8h, v0.8h, v1.8h"] * 4, *[extra] * 5, "b.le\t4 <f+0x4>"]
    lines = ["mov\tx0, #0", *inner, "b.ne\t0 <f>", "ret"]
    [loop] = innermost_loops("\n".join(f"  {4 * place:x}:\t{line}" for place, line in enumerate(lines)))
    assert (len(loop.instructions), faults_of(loop)) == (10, faults)
