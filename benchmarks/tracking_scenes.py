"""Seeded scenes for trackers: what a detector might report of moving objects, with the truth, and the scores."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from aclflow import DETECTION, Graph, Item
from aclflow import nodes as n

WIDTH, HEIGHT = 1280, 720


@dataclass(frozen=True)
class Scene:
    """A kind of scene. Pairs are ranges from which values are drawn, in pixels and seconds unless stated."""

    objects: int = 14
    frames: int = 200
    fps: float = 30
    width: tuple = (30, 60)
    aspect: tuple = (1.8, 2.8)  # height over width
    speed: tuple = (30, 150)
    paths: str = "anywhere"  # or "crossing", "lanes", "edges" or "bouncing"
    life: tuple | None = None  # in frames
    wander: float = 20  # the random change of velocity in one second
    turns: float = 0  # sudden turns a second
    stops: float = 0
    acceleration: float = 0
    sway: float = 0  # the amplitude of a swing from side to side
    growth: float = 0  # the greatest change in the logarithm of the size in one second
    pan: float = 0  # the camera's greatest speed
    shake: float = 0
    jitter: float = 0.02  # of each side, as a share of the box's size
    shift: float = 0  # jitter of the whole box
    outliers: float = 0  # the share of boxes with five times the jitter
    misses: float = 0.02
    gap: tuple | None = None  # frames for which an object is missed, about once in 60
    weak: tuple | None = None  # frames for which it scores low, as often
    halved: tuple | None = None  # frames for which only its upper half is boxed, as often
    occlusion: bool = False  # whether a covered object scores low, and then is missed
    scores: tuple = (0.72, 0.95)
    steady: bool = False  # whether each object keeps nearly the same score
    doubles: float = 0  # the share of objects that have a second, weak box
    false: float = 0  # false boxes that appear in a frame
    false_scores: tuple = (0.1, 0.55)
    false_life: int = 1  # the most frames that one lasts
    flicker: float = 0  # the share of boxes with a wrong class
    drop: int = 0  # frames that are dropped together, once in 45
    keep: float = 1  # the share of frames that are not dropped at random
    every: int = 1


SCENES = {
    "clean": Scene(jitter=0, misses=0, wander=0),
    "jitter": Scene(jitter=0.08, misses=0.05),
    "heavy jitter": Scene(jitter=0.15, misses=0.1),
    "small boxes that shift": Scene(width=(12, 30), jitter=0, shift=4, objects=20),
    "gaps of 5 frames": Scene(gap=(5, 5), jitter=0.04),
    "gaps of 20 frames": Scene(gap=(20, 20), jitter=0.04),
    "gaps of 29 frames": Scene(gap=(29, 29), misses=0),
    "low scores for a while": Scene(weak=(10, 35), jitter=0.04),
    "occlusion": Scene(occlusion=True, objects=25, paths="lanes", jitter=0.04),
    "false boxes": Scene(false=5, false_life=3),
    "confident false boxes": Scene(false=3, false_scores=(0.3, 0.9), jitter=0.04),
    "doubled boxes": Scene(doubles=0.25, jitter=0.04),
    "each with its own score": Scene(scores=(0.35, 0.95), steady=True, life=(20, 90), objects=40),
    "crossing": Scene(paths="crossing", jitter=0.04),
    "crowd": Scene(objects=70, frames=120, jitter=0.05, occlusion=True, false=1),
    "fast and small": Scene(width=(10, 20), aspect=(1, 1), speed=(250, 600), paths="edges", objects=30),
    "stops": Scene(stops=0.5, gap=(5, 15)),
    "turns": Scene(turns=0.7, speed=(80, 240), jitter=0.04),
    "acceleration": Scene(acceleration=200, gap=(3, 10)),
    "change of scale": Scene(growth=0.4, gap=(3, 15)),
    "entering at the edges": Scene(paths="edges", objects=30, speed=(100, 300), jitter=0.04),
    "short tracks": Scene(life=(4, 15), objects=100),
    "flickering class": Scene(flicker=0.3, jitter=0.04),
    "camera pan": Scene(pan=400, objects=20),
    "5 frames/s": Scene(fps=5, frames=80, paths="bouncing"),
    "60 frames/s": Scene(fps=60, jitter=0.06, gap=(5, 25)),
    "all scores low": Scene(scores=(0.3, 0.5), jitter=0.04, false=1, false_scores=(0.1, 0.3)),
    "scores are areas": Scene(scores=(200, 3000), jitter=0.06),
    "half a second dropped": Scene(drop=15, jitter=0.04),
    "70% of frames dropped": Scene(keep=0.3, frames=300, jitter=0.04, speed=(60, 240), paths="bouncing"),
    "every tenth frame": Scene(every=10, frames=500, paths="bouncing"),
    "motorway": Scene(
        paths="lanes", width=(60, 140), aspect=(0.5, 0.8), speed=(300, 700), objects=30, occlusion=True
    ),
    "bouncing balls": Scene(paths="bouncing", width=(20, 40), aspect=(1, 1), speed=(150, 450), gap=(2, 8)),
    "stray boxes": Scene(outliers=0.08, jitter=0.04, objects=20),
    "passers-by behind pillars": Scene(
        paths="edges", objects=40, speed=(120, 260), gap=(10, 25), jitter=0.05
    ),
    "half hidden": Scene(paths="edges", objects=30, speed=(100, 220), halved=(5, 20), jitter=0.04),
}

# The tracker's constants were chosen without these.
HELD_OUT = {
    "dancers": Scene(sway=90, width=(70, 110), speed=(0, 40), objects=12, occlusion=True, jitter=0.03),
    "shaking camera": Scene(shake=6, objects=25, jitter=0.03),
    "standing crowd": Scene(speed=(0, 8), wander=3, objects=60, frames=120, jitter=0.07, misses=0.2),
    "poor detector": Scene(scores=(0.25, 0.9), misses=0.3, jitter=0.07, false=2, false_life=5, flicker=0.1),
    "12 frames/s, all at once": Scene(
        fps=12, paths="edges", objects=40, turns=0.2, stops=0.1, occlusion=True, false=1, jitter=0.05, pan=60
    ),
    "a crowd with dropped frames": Scene(objects=45, drop=12, keep=0.7, jitter=0.05, occlusion=True),
    "small boxes, brief visits": Scene(
        width=(16, 32), life=(25, 70), objects=50, gap=(4, 12), shift=1.5, false=1
    ),
    "players": Scene(fps=25, objects=22, turns=0.5, stops=0.2, pan=150, speed=(60, 220), occlusion=True),
}


class Shot(NamedTuple):
    """One frame that reaches the tracker. `truth` has each box's object, or -1, and `present` counts the objects."""

    index: int
    time: float
    boxes: np.ndarray
    truth: np.ndarray
    present: int


def _starts(scene, random):
    """Returns each object's first frame, and its centre and velocity there."""
    count, extent = scene.objects, np.array([WIDTH, HEIGHT])
    first = np.zeros(count, int)
    place, angle = random.uniform(0.1, 0.9, (count, 2)) * extent, random.uniform(0, 2 * np.pi, count)
    if scene.paths in ("edges", "lanes"):
        side = random.integers(0, 2, count)
        first = random.integers(0, scene.frames * 3 // 4, count)
        place[:, 0] = side * WIDTH + (2 * side - 1) * scene.width[1] / 2
        angle = side * np.pi + random.normal(0, 0.3 if scene.paths == "edges" else 0.01, count)
    if scene.paths == "lanes":
        place[:, 1] = 250 + 45 * random.integers(0, 5, count) + random.normal(0, 6, count)
    velocity = random.uniform(*scene.speed, (count, 1)) * np.stack([np.cos(angle), np.sin(angle)], 1)
    if scene.paths == "crossing":
        meeting = random.uniform(0.3, 0.7, (count, 3))[np.arange(count) // 3]
        place = meeting[:, :2] * extent - velocity * meeting[:, 2:] * scene.frames / scene.fps
    if scene.life:
        first = random.integers(0, scene.frames, count)
    return first, place, velocity


def _true_corners(scene, random):
    """Yields the corners of all objects in each frame, and which of them exist."""
    count, step = scene.objects, 1 / scene.fps
    first, place, velocity = _starts(scene, random)
    last = first + (random.integers(*scene.life, count, endpoint=True) if scene.life else scene.frames)
    width = random.uniform(*scene.width, count)
    size = np.stack([width, width * random.uniform(*scene.aspect, count)], 1)
    push, growth = random.normal(0, 1, (count, 2)), random.uniform(-1, 1, (count, 1)) * scene.growth
    phase, rate = random.uniform(0, 7, count), random.uniform(1.5, 4, count)
    moving, pace = np.ones(count, bool), np.ones(count)
    for index in range(scene.frames):
        time, started = index * step, index >= first
        turn = random.uniform(-2, 2, count) * (random.random(count) < scene.turns * step)
        turned = (velocity @ [1, 1j]) * np.exp(1j * turn)
        change = random.normal(0, scene.wander * step**0.5, (count, 2))
        change += push * scene.acceleration * step * np.cos(time + phase)[:, None]
        velocity = np.where(started[:, None], np.stack([turned.real, turned.imag], 1) + change, velocity)
        moving ^= random.random(count) < scene.stops * step
        pace += np.clip(moving - pace, -5 * step, 5 * step)
        place = place + velocity * step * (pace * started)[:, None]
        if scene.paths == "bouncing":
            inward = np.where(place < size / 2, 1, np.where(place > [WIDTH, HEIGHT] - size / 2, -1, 0))
            velocity = np.where(inward, inward * abs(velocity), velocity)
        centre = place + scene.pan / 1.5 * np.sin(1.5 * time) * np.array([1, 0.2])
        centre += random.normal(0, scene.shake, 2)
        centre[:, 0] += scene.sway * np.sin(rate * time + phase)
        half = size / 2 * np.exp(growth * 3 * np.sin(time / 3))
        yield np.hstack([centre - half, centre + half]), started & (index < last)


def _spells(lengths, scene, random):
    """Returns for each frame and object whether it is in one of the spells, which have these lengths."""
    inside = np.zeros((scene.frames, scene.objects), bool)
    for column in inside.T if lengths else ():
        start = random.integers(8, 60)
        while start < scene.frames:
            end = start + random.integers(*lengths, endpoint=True)
            column[start:end], start = True, end + random.integers(15, 70)
    return inside


def _covered(corners, visible):
    """Returns the greatest share of each box that a nearer one covers."""
    sides = np.minimum(corners[:, None, 2:], corners[:, 2:]) - np.maximum(
        corners[:, None, :2], corners[:, :2]
    )
    nearer = (corners[:, 3] > corners[:, None, 3]) & visible
    return (sides.clip(0).prod(2) * nearer).max(1) / (corners[:, 2:] - corners[:, :2]).prod(1).clip(1)


def shots(scene, seed):
    """Returns the frames of one scene of this kind."""
    random, result, false = np.random.default_rng(seed), [], []
    count, kinds = scene.objects, np.arange(scene.objects) % 2 * (scene.flicker > 0)
    gaps, weak = _spells(scene.gap, scene, random), _spells(scene.weak, scene, random)
    halved = _spells(scene.halved, scene, random)
    for index, (whole, exists) in enumerate(_true_corners(scene, random)):
        corners = whole.clip(0, [WIDTH, HEIGHT] * 2)
        size = corners[:, 2:] - corners[:, :2]
        visible = exists & (size.prod(1) > 0.3 * (whole[:, 2:] - whole[:, :2]).prod(1))
        covered = _covered(corners, visible) * scene.occlusion
        is_weak = weak[index] | (covered > 0.4)
        scores = np.where(is_weak, random.uniform(0.12, 0.5, count), random.uniform(*scene.scores, count))
        if scene.steady:
            scores = 0.1 * scores + 0.9 * np.linspace(*scene.scores, count)
        noise = scene.jitter * np.where(random.random(count) < scene.outliers, 5, 1 + 0.5 * is_weak)
        corners += random.normal(0, 1, (count, 4)).clip(-3, 3) * np.tile(size, 2) * noise[:, None]
        corners += np.tile(random.normal(0, scene.shift, (count, 2)), 2)
        corners[:, 3] -= halved[index] * size[:, 1] / 2
        seen = visible & ~gaps[index] & (covered < 0.8) & (random.random(count) >= scene.misses)
        classes = np.where(random.random(count) < scene.flicker, random.integers(0, 4, count), kinds)
        rows = [
            (*corners[k, :2], *(corners[k, 2:] - corners[k, :2]).clip(2), classes[k], scores[k], k)
            for k in np.flatnonzero(seen)
        ]
        for row in [row for row in rows if scene.doubles and random.random() < scene.doubles]:
            box = row[:4] + random.normal(0, 0.1, 4) * np.tile(row[2:4], 2)
            rows.append((*box, 0, random.uniform(*scene.false_scores), -1))
        false = [each for each in false if each[0] > index]
        for width in random.uniform(*scene.width, random.poisson(scene.false)):
            box = *random.uniform(0, [WIDTH, HEIGHT]), width, width * random.uniform(*scene.aspect)
            false.append((index + random.integers(scene.false_life) + 1, np.array(box)))
        for _, box in false:
            rows.append((*(box + random.normal(0, 2, 4)), 0, random.uniform(*scene.false_scores), -1))
        boxes = random.permutation(np.array(rows, DETECTION))
        truth, boxes["track_id"] = boxes["track_id"].copy(), -1
        if index % 45 < 45 - scene.drop and index % scene.every == 0 and random.random() < scene.keep:
            result.append(Shot(index, index / scene.fps, boxes, truth, int(visible.sum())))
    return result


def track_ids(frames, device, **options):
    """Returns the ids that `n.track` gives in each frame. The source's other frames are skipped with `when`."""
    boxes, period = {each.index: each.boxes for each in frames}, frames[-1].time / frames[-1].index
    indices = n.frames([Item(np.int32([[index]]), index * period) for index in range(frames[-1].index + 1)])
    kept = n.when(n.map(lambda index: index.item() in boxes, indices), indices)
    graph = Graph(tracks=n.track(n.map(lambda index: boxes[index.item()], kept), **options))
    with graph.run(device, strict=True) as run:
        return [frame["tracks"]["track_id"] for frame in run if frame.index in boxes]


def idf1(frames, ids):
    """Returns IDF1, given the track id of each box in each frame. A box with a negative id is not reported."""
    truth, ids = np.concatenate([each.truth for each in frames]), np.concatenate(ids)
    both = (truth >= 0) & (ids >= 0)
    shared = np.zeros((truth.max() + 1, ids.max() + 2))
    np.add.at(shared, (truth[both], ids[both]), 1)
    right = shared[linear_sum_assignment(shared, maximize=True)].sum()
    return 2 * right / (sum(each.present for each in frames) + np.count_nonzero(ids >= 0))


def switches(frames, ids):
    """Returns how often an object's id differs from the one that it had last."""
    truth, ids = np.concatenate([each.truth for each in frames]), np.concatenate(ids)
    histories = (ids[(truth == each) & (ids >= 0)] for each in range(truth.max() + 1))
    return sum(int(np.count_nonzero(np.diff(each))) for each in histories)
