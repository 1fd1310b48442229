"""The exposition of a run's statistics for Prometheus."""

import re

from prometheus_client.parser import text_string_to_metric_families

from aclflow.observe.latencies import Latencies
from aclflow.observe.page.metrics import exposition
from aclflow.observe.stats import DeviceStats, RecordingStats, SourceStats, StageStats, Stats, latency_of

SECONDS = [0.0005, 0.01, 0.0101, 0.7, 100.0]


def exposed():
    latencies = Latencies(0.0)
    for each in SECONDS:
        latencies.add(each)
    recordings = {"clips/{source}": RecordingStats("paused", "the disk is full", 2, 9)}
    source = SourceStats(5, 0, None, "running", None, 0, 0, 0.0, None, recordings, since=1e9, silent=4.0)
    stages = {
        "1: map(find)": StageStats("host", 5, 9.0, 1.0, running=7.0),
        "2: gray": StageStats("cpu", 0, 1, 9, compiling=True),
    }
    sources, devices = {"rtsp://me:secret@door": source}, {"cpu": DeviceStats(0, 0, 0, 0, 0, 0)}
    stats = Stats(
        5, 0, 10.0, latency_of([]), sources, stages, devices, latency_histogram=latencies.read(0.0)[1]
    )
    return exposition(stats).decode()


def test_latency_is_a_cumulative_histogram():
    [family] = [each for each in text_string_to_metric_families(exposed()) if "latency" in each.name]
    *buckets, count, total = family.samples
    assert (family.name, family.type, buckets[-1].labels) == (
        "aclflow_latency_seconds",
        "histogram",
        {"le": "+Inf"},
    )
    for bucket in buckets:
        assert bucket.value == sum(each <= float(bucket.labels["le"]) for each in SECONDS)
    assert (count.value, total.value) == (len(SECONDS), sum(SECONDS))


def test_names_follow_the_rules_of_prometheus():
    for family in text_string_to_metric_families(exposed()):
        assert re.fullmatch("aclflow(_[a-z]+)+", family.name) and family.documentation.endswith(".")
        assert family.samples
        for sample in family.samples if family.type != "histogram" else ():
            assert sample.name.endswith("_total") == (family.type == "counter")
            assert not sample.name.endswith(("_count", "_sum", "_bucket", "_created"))
            assert not sample.labels.keys() & {"le", "quantile"}


def test_work_in_progress_silence_and_recordings_are_exposed_without_secrets():
    lines, door = exposed().splitlines(), 'source="rtsp://me:***@door"'
    assert 'aclflow_stage_running_seconds{stage="1: map(find)"} 7.0' in lines
    assert 'aclflow_stage_compiling{stage="2: gray"} 1.0' in lines
    assert f"aclflow_source_silent_seconds{{{door}}} 4.0" in lines
    assert f'aclflow_recording_paused{{path="clips/{{source}}",{door}}} 1.0' in lines
    assert "secret" not in exposed()
