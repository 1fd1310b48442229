"""When software decoding is named as the bottleneck."""

from dataclasses import replace

import pytest

from aclflow import bottleneck
from aclflow.cli import progress
from aclflow.observe.stats import DecoderStats, SourceStats, StageStats, Stats, latency_of


def stats(hardware, busy=9.0, waiting=0.5, stage_busy=2.0, elapsed=10.0, **waits):
    source = SourceStats(100, 0, None, "running", None, 0, 0, 10.0, DecoderStats(hardware, busy, waiting))
    stages = {"1: letterbox": StageStats("cl:0", 100, stage_busy, elapsed - stage_busy)}
    return Stats(round(10 * elapsed), 0, elapsed, latency_of([]), {"a.mp4": source}, stages, {}, **waits)


@pytest.mark.parametrize(
    ("record", "kind", "words"),
    [
        (stats("unused"), "source", "use it with --hardware"),
        (stats("unused", stage_busy=9.8), "source", "use it with --hardware"),  # A GPU always holds a frame.
        (stats("failed"), "source", "has refused the video"),
        (stats("used"), "source", None),
        (stats("absent"), "source", None),
        (stats("unused", busy=2.0, waiting=8.0), "source", None),
        (stats("unused", busy=0.1, waiting=0.0), "source", None),  # a file that waits for a slower source
        (stats("unused", busy=0.1, waiting=0.0, stage_busy=9.8), "stage", None),
        (stats("unused", stage_busy=9.8, input_waiting=9.0), "stage", None),
        (stats("unused", output_waiting=9.0), "consumer", None),
    ],
)
def test_software_decoding_is_blamed_only_where_hardware_might_help(record, kind, words):
    found, summary = bottleneck(record), progress._summary(record, 1.0, [], None)
    assert (found.kind, found.is_software_decoding) == (kind, words is not None)
    for text in found.words, summary:
        assert ("Software decoding is the bottleneck" in text) == (words is not None)
        assert words is None or words in text


@pytest.mark.parametrize(
    ("hardware", "count", "advises"), [("used", 32, True), ("used", 2, False), ("absent", 32, False)]
)
def test_many_streams_from_hardware_are_pointed_to_processes(hardware, count, advises):
    record = stats(hardware, stage_busy=9.8)
    record = replace(record, sources={str(k): record.sources["a.mp4"] for k in range(count)})
    assert ("--processes" in bottleneck(record).words) == advises


def test_only_the_decoding_between_two_records_counts():
    before, after = stats("unused"), stats("unused", busy=10.0, waiting=2.5, elapsed=13.0)
    assert bottleneck(after).is_software_decoding
    assert not bottleneck(after, before).is_software_decoding
    assert bottleneck(after, replace(before, sources={})).is_software_decoding
