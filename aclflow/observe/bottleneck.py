"""Finds what limits a run's speed, from its statistics."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from .stats import SLOW_SECONDS, Stats

_MAJORITY = 0.5  # of the time
_SATURATED = 0.9
_FEW_DROPS = 0.02  # of the frames
_DECODING_SHARE = 0.75  # of the time in which a source is decoding or waiting for its input
_MANY_STREAMS = 16  # A hardware decoder then gives more frames than one process can schedule.


@dataclass(frozen=True)
class Bottleneck:
    """The part of a run that limits its speed, as found by `bottleneck`.

    Something limits every run, so a bottleneck is not always a problem.

    - `kind` is "source", "stage" or "consumer", or None while no frames are flowing.
    - `words` explains the finding. `str` returns the same text.
    - `stage` is the stage's key in `Stats.stages`, if `kind` is "stage".
    - `is_software_decoding` is true if a source is limited by decoding on the CPU, although the machine has a hardware
      decoder.
    - `is_trouble` is true if frames are being dropped, a call has been running for seconds, or no source is producing
      frames.
    - `keeps_up` is true if live sources set the pace and none of their frames are being dropped.
    """

    kind: Literal["source", "stage", "consumer"] | None
    words: str
    stage: str | None = None
    is_software_decoding: bool = False
    is_trouble: bool = False
    keeps_up: bool = False

    def __str__(self) -> str:
        return self.words


def busy_shares(stats: Stats, since: Stats | None) -> dict[str, float]:
    """Returns the fraction of the time that each stage was busy, over the whole run or `since` an earlier record.

    The reports of worker processes come at intervals, so a short time can hold more busy time than its length.
    Fractions are therefore capped at 1.
    """
    seconds = stats.elapsed - (since.elapsed if since else 0.0)
    before = {name: stage.busy for name, stage in since.stages.items()} if since else {}
    return {name: _share(stage.busy - before.get(name, 0.0), seconds) for name, stage in stats.stages.items()}


def _share(part: float, whole: float) -> float:
    return min(1.0, max(0.0, part / whole)) if whole > 0 else 0.0


def bottleneck(stats: Stats, since: Stats | None = None) -> Bottleneck:
    """Finds what limited a run's speed from snapshots of `run.stats()`, and returns a `Bottleneck`.

    With one snapshot, it analyses the whole run so far. With two snapshots, in either order, it analyses the time
    between them. A sink that is stalled in the later snapshot takes priority over any other finding. Next in priority
    is any other call that has been running for more than 1.5 s.
    """
    if since is not None and since.elapsed > stats.elapsed:
        stats, since = since, stats

    if stalled := {name: stage.stalled for name, stage in stats.stages.items() if stage.stalled}:
        name = max(stalled, key=stalled.__getitem__)
        words = f"Stage {name} is stalled: it has been blocked for {stalled[name]:.0f} s, and holds back its sources."
        return Bottleneck("stage", words, name, is_trouble=True)
    if slow := {name: stage.running for name, stage in stats.stages.items() if stage.running > SLOW_SECONDS}:
        name = max(slow, key=slow.__getitem__)
        words = f"Stage {name} is the bottleneck: one call has been running for {slow[name]:.0f} s."
        return Bottleneck("stage", words, name, is_trouble=True)
    if stats.unresponsive:
        words = f"A process of the run has not responded for {stats.unresponsive:.0f} s."
        return Bottleneck(None, words, is_trouble=True)
    for name, stage in stats.stages.items():
        if stage.compiling:
            return Bottleneck("stage", f"Stage {name} is compiling, and frames are waiting for it.", name)

    def change(field: str) -> float:
        return float(getattr(stats, field) - getattr(since, field, 0))

    frames, dropped = change("frames"), change("dropped")
    entering, leaving = (
        _share(change(each), change("elapsed")) for each in ("input_waiting", "output_waiting")
    )
    shares = busy_shares(stats, since)
    name = max(shares, key=shares.__getitem__, default="")
    busy = shares.get(name, 0.0)
    losing = dropped > _FEW_DROPS * frames
    # Cameras always lose frames while the first one waits for the compiler.
    is_starting = since is not None and (
        not since.frames or any(each.compiling for each in since.stages.values())
    )
    loss = f", and {_share(dropped, dropped + frames):.0%} of the frames are dropped" if losing else ""
    if leaving > _MAJORITY and busy < max(leaving, _SATURATED):
        words = f"The consumer is the bottleneck: results wait to be taken {leaving:.0%} of the time{loss}."
        return Bottleneck("consumer", words, is_trouble=losing)
    if (lost := _lost_sources(stats)) and (lost.is_trouble or not frames):
        return lost
    active = [source for source in stats.sources.values() if source.state == "running"]
    is_live = bool(stats.sources) and all(source.live for source in active or stats.sources.values())
    if not frames and not busy:
        states = {source.state for source in stats.sources.values()}
        ended = states and states <= {"ended", "failed"}
        return Bottleneck(
            None, "Every source has ended." if ended else "No frame has come through in this time."
        )
    held_up = entering > _MAJORITY or (losing and busy > leaving)
    if not held_up and (decoding := _software_decoding(stats, since)):
        return decoding
    is_slow = bool(name) and stats.stages[name].last_call > SLOW_SECONDS
    keeps_up = is_live and not losing and not held_up and not is_slow
    if keeps_up and busy > _SATURATED:
        words = f"The run keeps up with its sources, although stage {name} is busy {busy:.0%} of the time."
        return Bottleneck("stage", words, name, keeps_up=True)
    if busy and (held_up or busy > _SATURATED):
        place = "the host" if (device := stats.stages[name].device) == "host" else device
        # A stage that takes several frames at once can be always busy, and still keep up.
        verdict = "the bottleneck" if held_up else "the likely bottleneck"
        words = f"Stage {name} is {verdict}: it is busy on {place} {busy:.0%} of the time{loss}."
        if busy < _SATURATED and sum(shares.values()) > _SATURATED:
            words += " More frames in flight (depth=) may let the stages overlap."
        if (
            sum(bool(s.decoder and s.decoder.hardware == "used") for s in stats.sources.values())
            >= _MANY_STREAMS
        ):
            words += (
                " With so many streams, Python's GIL may be the real limit: try more processes (--processes)."
            )
        return Bottleneck("stage", words, name, is_trouble=(losing and not is_starting) or is_slow)
    spare = f", and its busiest stage works {busy:.0%} of the time" if shares else ""
    if is_live and not losing:
        return Bottleneck("source", f"The run keeps up with its sources{spare}.", keeps_up=True)
    return Bottleneck("source", f"The source is the bottleneck: the graph waits for frames{spare}.")


def _software_decoding(stats: Stats, since: Stats | None) -> Bottleneck | None:
    """Returns the finding if some source is kept busy by decoding that the machine's hardware might do.

    A camera that keeps up spends much of its time waiting for packets, and so does not count. Nor do files that
    are mostly paused, because something else is slower.
    """
    reasons, decoding = set(), 0.0
    for name, source in stats.sources.items():
        if (now := source.decoder) and now.hardware in ("unused", "failed"):
            before = since and name in since.sources and since.sources[name].decoder
            busy = now.busy - (before.busy if before else 0.0)
            waiting = now.waiting - (before.waiting if before else 0.0)
            if busy > 0 and busy > _DECODING_SHARE * (busy + waiting):
                reasons.add(now.hardware)
                decoding += busy
    if not reasons or decoding < _MAJORITY * (stats.elapsed - (since.elapsed if since else 0.0)):
        return None
    if "unused" in reasons:
        advice = "This machine has a hardware decoder: use it with --hardware, or hardware=True."
    else:
        advice = "The hardware decoder has refused the video, or has failed."
    return Bottleneck("source", f"Software decoding is the bottleneck. {advice}", is_software_decoding=True)


def _lost_sources(stats: Stats) -> Bottleneck | None:
    """Returns the finding if some source ought to be giving frames, and none is."""
    states = {source.state for source in stats.sources.values()}
    running = [source for source in stats.sources.values() if source.state == "running"]
    if running and all(source.silent > source.patience for source in running):
        words = (
            f"The source is the bottleneck: it has given no frame for {min(s.silent for s in running):.0f} s."
        )
        return Bottleneck("source", words, is_trouble=True)
    if states & {"connecting", "reconnecting"} and not running and "waiting" not in states:
        words = "The source is the bottleneck: it is not connected."
        return Bottleneck("source", words, is_trouble="reconnecting" in states)
    return None
