"""Judges the condition of a run and of its sources, from one record of its statistics."""

from __future__ import annotations

from collections import Counter
from typing import Any, Literal, NamedTuple

from ..stats import SLOW_SECONDS, STUCK_SECONDS, SourceStats, Stats

Level = Literal["good", "idle", "warning", "bad"]
_DOWN = {"failed", "reconnecting"}


class Condition(NamedTuple):
    """How a run or a source is doing: one word for its `state`, how serious that is, and a sentence for a person.

    `words` may quote an error or a stage's name, so it must be redacted before it is shown.
    """

    state: str
    level: Level
    words: str


def source_condition(source: SourceStats, stats: Stats) -> Condition:
    """Returns the condition of one of the sources in `stats`.

    Its state is the source's own, or else "stuck", "silent", "compiling" or "slow". A source that is running while
    its recording is paused keeps its state, with a warning.
    """
    if source.state == "failed":
        return Condition("failed", "bad", _with_reason("It has failed", source.error))
    held_up = _held_up(source, stats)
    if source.unresponsive:
        # A call that blocks the scheduler's thread, or holds Python's lock, is the cause and can be named.
        stage = stats.stages.get(source.held_by or "")
        if held_up and stage and stage.running > SLOW_SECONDS:
            return held_up._replace(words=f"{held_up.words} The process is not responding meanwhile.")
        return _unresponsive(source.unresponsive, "The process that reads it")
    if source.state == "reconnecting":
        return Condition(
            "reconnecting", "bad", _with_reason("It is down, and being tried again", source.error)
        )
    if source.silent > source.patience and not (held_up and held_up.state == "stuck"):
        return Condition(
            "silent", "bad", f"It is connected, but has given no frame for {source.silent:.0f} s."
        )
    if held_up:
        return held_up
    if source.state == "running":
        if paused := [each for each in source.recordings.values() if each.state == "paused"]:
            return Condition("running", "warning", _with_reason("Its recording is paused", paused[0].error))
        return Condition("running", "good", "It is running.")
    words = {"waiting": "It is waiting for its turn.", "ended": "It has ended."}
    return Condition(source.state, "idle", words.get(source.state, "It is connecting."))


def _held_up(source: SourceStats, stats: Stats) -> Condition | None:
    """Returns the condition of a source whose frames are kept waiting, or None if they are not."""
    name, stage = source.held_by, stats.stages.get(source.held_by or "")
    if stage and source.held:
        # With several workers, one call may be stuck while the frames of other sources go on.
        if stage.running >= STUCK_SECONDS and source.held > SLOW_SECONDS:
            return _stuck(str(name), stage.running)
        if stage.compiling and (not source.frames or source.held > SLOW_SECONDS):
            return Condition("compiling", "idle", f"Its frames are waiting while stage {name} is compiled.")
    wait = max(source.held, source.last_held if source.state == "running" else 0.0)
    # The frames of a file queue up by design, so their wait says nothing unless a single call is long.
    if wait <= SLOW_SECONDS or not (
        source.live or (stage and max(stage.running, stage.last_call) > SLOW_SECONDS)
    ):
        return None
    cause = f"stage {name}" if stage else "the program to take their results"
    return Condition("slow", "warning", f"Its frames wait {wait:.0f} s for {cause}.")


def run_condition(stats: Stats) -> Condition:
    """Returns the condition of a run, which is the first of these that applies.

    | State | When |
    |---|---|
    | "stuck" | A call has run for 30 s, or a process has been unresponsive for as long |
    | "down" | Every source has failed or is reconnecting |
    | "silent" | A process is unresponsive outside any call, or no source gives frames and one is connected |
    | "stalled" | A sink has been blocked for over a second |
    | "slow" | A call has run for 1.5 s, or some source is slow |
    | "degraded" | Some sources are down or silent, or a recording is paused |
    | "compiling" | Frames are waiting for the compiler |
    | "live" | Some source is running |
    | "connecting", "ended", "idle" | No source is running yet, none is any more, or there are none |
    """
    longest = max(stats.stages, key=lambda name: stats.stages[name].running, default="")
    running = stats.stages[longest].running if longest else 0.0
    if running >= STUCK_SECONDS:
        return _stuck(longest, running)
    if stats.unresponsive >= STUCK_SECONDS:
        return _unresponsive(stats.unresponsive, "A process of the run")
    if _is_down(stats):
        return Condition("down", "bad", "Every source has failed or is reconnecting.")
    if stats.unresponsive and running <= SLOW_SECONDS:
        return _unresponsive(stats.unresponsive, "A process of the run")
    sources = [(each, source_condition(each, stats)) for each in stats.sources.values()]
    states = Counter(condition.state for _, condition in sources)
    if states["silent"] and states.keys() <= {"silent", "ended", "connecting", *_DOWN}:
        seconds = min(each.silent for each, condition in sources if condition.state == "silent")
        return Condition("silent", "bad", f"No source has given a frame for {seconds:.0f} s.")
    if stalled := {name: stage.stalled for name, stage in stats.stages.items() if stage.stalled}:
        name = max(stalled, key=stalled.__getitem__)
        return Condition("stalled", "warning", f"Stage {name} has been blocked for {stalled[name]:.0f} s.")
    if slow := [each for each, condition in sources if condition.state == "slow"]:
        worst = max(slow, key=lambda each: max(each.held, each.last_held))
        return Condition(
            "slow", "warning", source_condition(worst, stats).words.replace("Its frames", "Frames", 1)
        )
    if running > SLOW_SECONDS:
        return Condition("slow", "warning", f"A call of stage {longest} has run for {running:.0f} s.")
    if lost := sum(condition.level == "bad" for _, condition in sources):
        verb = "gives" if lost == 1 else "give"
        return Condition("degraded", "warning", f"{lost:,} of {len(sources):,} sources {verb} no frames.")
    if any(each.state == "paused" for source, _ in sources for each in source.recordings.values()):
        return Condition("degraded", "warning", "A recording is paused.")
    if compiling := [name for name, stage in stats.stages.items() if stage.compiling]:
        return Condition("compiling", "idle", f"Frames are waiting while stage {compiling[0]} is compiled.")
    if states["running"]:
        return Condition("live", "good", "The run is live.")
    if states["connecting"] or states["waiting"]:
        return Condition("connecting", "idle", "No source has given a frame yet.")
    if states:
        return Condition("ended", "idle", "Every source has ended.")
    return Condition("idle", "idle", "The run has no sources.")


def health(stats: Stats) -> tuple[int, dict[str, Any]]:
    """Returns the status code and the body of /healthz, which needs no token and so reveals no names.

    The check fails only if the run is stuck or down. Its `status` is then "stalled" if the call that is stuck is a
    sink's, and otherwise "stuck" or "down". `condition` is the state that `run_condition` gives.
    """
    state = run_condition(stats).state
    stalls = [stage.stalled for stage in stats.stages.values() if stage.stalled]
    status = state if state in ("stuck", "down") else "ok"
    body: dict[str, Any] = {
        "status": "stalled" if status == "stuck" and max(stalls, default=0.0) >= STUCK_SECONDS else status,
        "condition": state,
        "sources": dict(Counter(each.state for each in stats.sources.values())),
    }
    if stalls:
        body["stalled_sinks"] = len(stalls)
    return 200 if status == "ok" else 503, body


def _is_down(stats: Stats) -> bool:
    return bool(stats.sources) and all(each.state in _DOWN for each in stats.sources.values())


def _stuck(stage: str, seconds: float) -> Condition:
    return Condition("stuck", "bad", f"Stage {stage} is stuck: one call has run for {seconds:.0f} s.")


def _unresponsive(seconds: float, subject: str) -> Condition:
    state = "stuck" if seconds >= STUCK_SECONDS else "silent"
    return Condition(state, "bad", f"{subject} has not responded for {seconds:.0f} s.")


def _with_reason(words: str, reason: str | None) -> str:
    return f"{words}: {reason.rstrip('.')}." if reason else f"{words}."
