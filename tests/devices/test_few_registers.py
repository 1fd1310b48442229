"""The forms of kernels for GPUs with few registers, such as Mali and V3D, give the same results as the others."""

import pytest

from aclflow import nodes as n
from aclflow.devices.gles.limits import target_of
from aclflow.layers import gemm
from aclflow.nodes import nn
from tests.nodes.features.test_optical_flow import keypoints, moved_pair, scattered
from tests.support import apply
from tests.support.kernel_cases import GENERATED, check
from tests.support.products import close, normal, reference
from tests.support.twins import twin

# As Mesa 25 reports them for a Mali-G57.
LIMITS = {
    "invocations": 256,
    "group_x": 256,
    "group_y": 256,
    "shared_bytes": 32768,
    "blocks": 8,
    "bindings": 8,
}
LIMITS |= {"block_bytes": 1 << 27, "uniform_components": 16384}
on_gles = pytest.mark.parametrize("driver", ["gles"], indirect=True)


@pytest.fixture
def small(driver):
    return twin(driver, few_registers=True)


@pytest.mark.parametrize(
    ("renderer", "few"),
    [
        ("V3D 7.1.7.0", True),
        ("Mali-G610 (Panfrost)", True),
        ("NVIDIA H100 80GB HBM3/PCIe/SSE2", False),
        ("llvmpipe (LLVM 15.0.6, 256 bits)", False),
    ],
)
def test_they_are_told_by_their_names(renderer, few):
    assert target_of(renderer, LIMITS).few_registers == few


@on_gles
@pytest.mark.parametrize("window", [21, 4, 31])
def test_optical_flow_is_the_same_to_the_bit(driver, small, window):
    inputs = *moved_pair(61, 83, 1.3, -0.6), keypoints(scattered(40, 61, 83, 16))
    ours, usual = (
        apply(lambda *s: n.optical_flow(*s, window=window, levels=2), *inputs, device=each)
        for each in (small, driver)
    )
    assert 10 < ours["tracking_status"].sum() < 40
    assert ours.tobytes() == usual.tobytes()


@on_gles
@pytest.mark.parametrize("name", GENERATED)
def test_generated_kernels_that_loop_over_their_pixels(small, name):
    check(GENERATED[name], small, strict=True)


@on_gles
@pytest.mark.parametrize("tile", [each for each in gemm._TILES if each.row_quads == 1], ids=str)
def test_matrix_products_are_the_same_to_the_bit(driver, small, tile, monkeypatch):
    monkeypatch.setattr(gemm, "_TILES", [tile])
    x, weights = normal(1, 15, 9, 16), normal(70, 15, 3, 3)
    ours, usual = (
        apply(lambda s: nn.convolution(s, weights, padding=1, method="gemm"), x, device=each)
        for each in (small, driver)
    )
    close(ours, reference(x, weights, padding=1))
    assert ours.tobytes() == usual.tobytes()


@on_gles
def test_float16_products_are_the_same_to_the_bit(driver, small, monkeypatch):
    monkeypatch.setattr(gemm, "_TILES", gemm._TILES[-1:])
    x, weights = normal(1, 5, 9, 7).astype("float16"), normal(18, 5, 3, 3).astype("float16")
    ours, usual = (
        apply(lambda s: nn.convolution(s, weights, padding=1, method="gemm"), x, device=each)
        for each in (small, driver)
    )
    assert ours.any()
    assert ours.tobytes() == usual.tobytes()
