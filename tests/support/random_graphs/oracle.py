"""Runs a recipe, under poison and a watchdog, and checks it against its unfused run on NumPy.

A float that devices round differently would make every threshold after it doubtful. So the value of each `Rounded`
step is compared within its tolerance, and the NumPy run then goes on from the device's value. All else is exact.
"""

import random
import threading
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from aclflow import Graph, Item
from aclflow import nodes as n
from aclflow.backend import Backend
from aclflow.compiler.choices import Chooser, label
from aclflow.graph.operations import Control
from aclflow.graph.values import Datum
from aclflow.nodes.build.construction import add_node, like, output
from tests.support.map_checker import checking_maps
from tests.support.poison import poisoned
from tests.support.twins import twin

from .recipe import Script, pictures

HANG_SECONDS = 120


def check(recipe):
    """Gives the names of the devices that launched kernels for it."""
    rounded = {name: step for step in recipe.steps if step.share for name in step.names}
    *traits, kind = recipe.device.split("_")
    device = twin(kind, **dict.fromkeys(traits, True)) if traits else kind
    with ExitStack() as stack:
        stack.enter_context(poisoned())
        if "checked" in traits:
            stack.enter_context(checking_maps())
        stack.enter_context(patch.object(Backend, "affinity", recipe.affinity))
        if recipe.knobs is not None:
            stack.enter_context(patch.object(Chooser, "__call__", _by_lot(recipe.knobs)))
        options = {"depth": recipe.depth, "fuse": recipe.fuse, "memory_limit": recipe.memory_limit}
        actual, stats = _run(recipe, _as_drawn(recipe, rounded), device, **options)
    expected, _ = _run(recipe, _as_reference(recipe, actual), "cpu", depth=1, fuse=False)
    assert actual.keys() == expected.keys()
    for key, frame in actual.items():
        for name in frame.keys() - _undefined(recipe, expected):
            step, what = rounded.get(name), f"{name} in frame {key}"
            _compare(frame[name], expected[key][name], step, _least_scale(step, expected[key]), what)
    return [name for name, each in stats.devices.items() if each.launches]


def _by_lot(seed):
    choose = Chooser.__call__

    def by_lot(chooser, knob, options):
        options = list(options)
        chooser.wanted = {knob: label(random.Random(f"{seed} {knob}").choice(options))}
        return choose(chooser, knob, options)

    return by_lot


def _as_drawn(recipe, rounded):
    def build(script):
        for step in recipe.steps:
            script.streams.update(zip(step.names, script.make(step.text, step.pin), strict=True))
        return {name: script.streams[name] for name in (*recipe.results, *rounded)}

    return build


def _as_reference(recipe, actual):
    def as_the_device_had_it(name, stream):
        def step(now, own):
            value = actual[now.source, now.index][name]
            if value is not None and stream._padded:
                value = np.concatenate([value, own.data[len(value) :]])
            return own if value is None else Datum(value, own.spec)

        made = output(add_node(Control(lambda: step), [stream]), like(stream))
        return replace(made, _present=stream._present, _padded=stream._padded)

    def build(script):
        results = dict(script.streams)
        for step in recipe.steps:
            for name, stream in zip(step.names, script.make(step.text), strict=True):
                results[name] = stream
                script.streams[name] = as_the_device_had_it(name, stream) if step.share else stream
        return results

    return build


def _run(recipe, build, device, **options):
    """The frames by source and index. Cameras wait at the turn until Params have changed, to make it repeatable."""
    turned, hung = threading.Event(), threading.Event()

    def camera(number, shots):
        for index, picture in enumerate(pictures(recipe.format, shots, number)):
            if index == recipe.turn and script.later:
                turned.wait()
            yield picture

    def follower(number, shots):
        for index, picture in enumerate(pictures(recipe.format, shots, number + 10)):
            if (index + number) % 3 != 1:
                yield Item(picture, time=index / 30 + 0.005)

    def rig(*which):
        leader = n.frames(camera(*which), recipe.format)
        if not recipe.synced:
            return leader
        return n.sync(leader, n.frames(follower(*which), recipe.format), tolerance=0.02)

    cameras = {str(number): rig(number, shots) for number, shots in enumerate(recipe.cameras)}
    sources = n.merge(cameras) if len(cameras) > 1 else cameras["0"]
    lengths = [sum(shot.frames for shot in shots) for shots in recipe.cameras]
    script, frames = Script(sources if recipe.synced else [sources]), {}
    with Graph(**build(script)).run(device, **options) as run:
        watchdog = threading.Timer(HANG_SECONDS, lambda: (hung.set(), run.stop()))
        watchdog.start()
        try:
            for frame in run:
                assert frame.index == sum(source == frame.source for source, _ in frames), "out of order"
                frames[frame.source, frame.index] = frame
                if len(frames) == sum(min(length, recipe.turn) for length in lengths):
                    run.set(script.later)
                    turned.set()
        finally:
            watchdog.cancel()
            turned.set()
        assert not hung.is_set(), "it hung"
        assert len(frames) == sum(lengths)
        return frames, run.stats()


def _undefined(recipe, frames):
    """The values made from a NaN or an infinity, of which OpenGL ES promises little.

    The rank filters state what a NaN gives, so they are checked beside one too.
    """

    def is_wild(name):
        values = (np.asarray(frame[name]) for frame in frames.values())
        return any(value.dtype.kind == "f" and not np.isfinite(value).all() for value in values)

    names = set()
    for step in recipe.steps:
        takes_nans = step.text.startswith(("n.erode", "n.dilate", "n.median", "n.suppress_non_maxima"))
        if any(name in names or (is_wild(name) and not takes_nans) for name in step.operands):
            names.update(step.names)
    return names


def _least_scale(step, frame):
    """A mean's accuracy is stated against the deviation too."""
    if step and step.text.startswith("n.mean_stddev") and frame[step.names[-1]] is not None:
        return np.max(frame[step.names[-1]], initial=1)
    return 1


def _compare(actual, expected, rounded, least_scale, what):
    assert type(actual) is type(expected), f"{what} is {type(actual)}, not {type(expected)}"
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), (
        f"{what} has another shape or type"
    )
    if rounded is None or expected.dtype == object:
        np.testing.assert_array_equal(actual, expected, what)
        return
    if fields := expected.dtype.names:
        whole = [name for name in fields if expected.dtype[name].kind != "f"]
        np.testing.assert_array_equal(actual[whole], expected[whole], what)
        actual, expected = (structured_to_unstructured(each, np.float32) for each in (actual, expected))
    dtype, actual, expected = expected.dtype, actual.astype(float), expected.astype(float)
    largest = rounded.period or np.abs(expected[np.isfinite(expected)]).max(initial=least_scale)
    if dtype.kind == "f":
        tolerance = largest * max(rounded.share, float(np.finfo(dtype).eps))
    else:
        tolerance = max(1, largest * rounded.share * (dtype.itemsize > 1))
    if rounded.period:
        assert not ((actual < 0) | (actual > rounded.period)).any(), f"{what} is off the circle"
        actual -= np.round((actual - expected) / rounded.period) * rounded.period
    np.testing.assert_allclose(actual, expected, 0, tolerance, err_msg=what)
