"""Operators that are written with the public interface alone, in a module whose annotations are evaluated."""

import subprocess
import sys
from collections.abc import Callable

import cv2
import numpy as np
import pytest

from aclflow import Graph, GraphError, Launch, Param, Stream
from aclflow import nodes as n
from aclflow.nodes import build as b
from tests.support import CV_BORDERS, apply, noise, same, stream


@b.node
def rise(s: Stream, border: str = "reflect", *, upward: bool = False, device: str | None = None) -> Stream:
    borders, step = b.BorderOptions(border, 7), -1 if upward else 1

    def define(picture):
        beyond = borders.for_tensor(picture)
        return b.per_channel(picture, lambda c: c.near(step, 0, beyond) - c.here, picture.spec.typed("int16"))

    return b.compute(define, b.image(s, b.BYTES), gives=b.array_of("int16"), device=device)


@b.node
def unannotated(s, amount):
    return b.compute(
        lambda picture: b.per_channel(picture, lambda c: c.here + b.real(amount)),
        b.values(s),
        gives=b.like(s),
        device=None,
    )


@b.node
def tabulated(function: Callable[[np.ndarray], np.ndarray], s: Stream, gain: float | Param = 1) -> Stream:
    b.checks.number("gain", gain, 0, 4)

    def define(picture):
        [levels] = b.table(lambda k: (k * function(np.arange(256))).astype(np.float32), gain).channels
        return b.per_channel(picture, lambda c: levels.at(0, c.here))

    return b.compute(define, b.gray(s, b.BYTES), gives=b.like(s), device=None)


@pytest.mark.parametrize("border", CV_BORDERS)
def test_an_operator_reads_neighbours_under_a_border(device, border):
    picture = noise((9, 13, 3))
    padded = cv2.copyMakeBorder(picture, 0, 1, 0, 0, CV_BORDERS[border], value=(7, 7, 7))
    same(apply(lambda s: rise(s, border), picture, device=device), np.diff(padded.astype(np.int16), axis=0))


def test_an_operator_may_have_several_outputs_of_other_sizes(device):
    @b.node
    def halves(s: Stream):
        def define(picture):
            half = picture.spec.resized(picture.spec.height, picture.spec.width // 2)
            return [
                b.per_channel(picture, lambda c, start=start: c.at(b.Y, b.X + b.uniform(start)), half)
                for start in (0, half.width)
            ]

        return b.compute_many(define, b.planes(s), gives=[b.like(s)] * 2, device=None)

    picture = noise((5, 12))
    for ours, theirs in zip(apply(halves, picture, device=device), np.hsplit(picture, 2), strict=True):
        same(ours, theirs)


def test_a_table_follows_a_param_which_is_held_to_its_range(device):
    picture, gain = noise((6, 7)), Param(1.0)
    with Graph(out=tabulated(lambda v: v // 8, n.input("image"), gain)).run(device, strict=True) as run:
        same(run.submit(image=picture)["out"], picture // 8)
        run.set({gain: 3.0})
        same(run.submit(image=picture)["out"], picture // 8 * 3)
        with pytest.raises(GraphError, match="gain=5"):
            run.set({gain: 5.0})


def test_a_state_starts_again_at_a_change_of_size_and_a_counter_does_not(device):
    @b.node
    def peak_and_count(s: Stream):
        def define(picture):
            peak, frames = b.State(b.constant_tensor(picture.spec)), b.Counter(100, "too many frames")
            peak.after = b.computed(
                picture.spec, [b.maximum(picture.channels[0].here, peak.before.channels[0].here)]
            )
            frames.after = b.per_channel(frames.before, lambda c: c.here + 1)
            return [peak.after, frames.after]

        return b.compute_many(define, b.gray(s), gives=[b.like(s), b.array_of("int32")], device=None)

    pictures = [noise((4, 5), seed=1), noise((4, 5), seed=2), noise((3, 3), seed=3)]
    peaks = stream(lambda s: peak_and_count(s)[0], pictures, device=device)
    for ours, theirs in zip(peaks, [pictures[0], np.maximum(*pictures[:2]), pictures[2]], strict=True):
        same(ours, theirs)
    counts = stream(lambda s: peak_and_count(s)[1], pictures, device=device)
    assert [each.item() for each in counts] == [1, 2, 3]


def test_a_routine_runs_its_kernel_or_its_numpy_function(device):
    source = """
void sum_rows() {
    if (global_x >= height) return;
    int sum = 0;
    for (int x = 0; x < width; x++) sum += int(load(pixels, global_x * width + x));
    sums[global_x] = sum;
}
"""

    @b.node
    def row_sums(s: Stream):
        def define(picture):
            height, width = picture.spec.shape
            return b.routine(
                "row_sums",
                {"pixels": picture},
                {"sums": b.plain_spec((height,), np.int32)},
                scalars={"height": height, "width": width},
                numpy=lambda pixels, sums, **_: np.einsum("yx->y", pixels.astype(np.int32), out=sums),
                launches=lambda _: [Launch(source, "sum_rows", (height,))],
            )[0]

        return b.compute(define, b.gray(s, b.BYTES), gives=b.array_of(np.int32), device=None)

    picture = noise((70, 33))
    same(apply(row_sums, picture, device=device), picture.sum(axis=1, dtype=np.int32))


def test_an_operator_needs_no_annotations():
    assert apply(lambda s: unannotated(s, 2), np.uint8([[1, 254]]), device="cpu").tolist() == [[3, 255]]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: rise(s, "wrap"), "border='wrap' is not valid"),
        (lambda s: rise(s, upward="yes"), "upward='yes'"),
        (lambda s: rise("reflect", s), "cannot come first"),
        (lambda s: rise(rise(s)), "it takes uint8, not int16"),
        (lambda s: tabulated(s, np.sqrt), "cannot come first"),
    ],
)
def test_errors_name_the_operator_and_the_callers_line(build, message):
    with pytest.raises(GraphError, match=rf"(rise|tabulated) \(.*test_build.py:\d+\).*{message}"):
        build(n.input("image"))


def test_the_interface_is_imported_only_when_it_is_used():
    script = "import sys, aclflow.nodes; print([m for m in sys.modules if m.startswith('aclflow.nodes.')])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
