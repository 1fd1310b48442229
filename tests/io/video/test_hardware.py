"""Hardware decoding. Tests that take `gpu` run on stand-ins, and with `pytest -m nvdec` on the real thing."""

import itertools
import time
import zlib
from collections import defaultdict
from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace
from unittest.mock import Mock

import av
import numpy as np
import pytest
from typer.testing import CliRunner

from aclflow import DeviceError, Graph, SourceError, bottleneck, pipelines
from aclflow import nodes as n
from aclflow.cli import app
from aclflow.runtime import admission, frame_pools, gathering
from aclflow.runtime.gathering import Gatherer
from tests.support import finish, same
from tests.support.cameras import RtspCamera
from tests.support.faults import flaky_devices, nothing_leaked
from tests.support.footage import add_video, encoded, make, number_of
from tests.support.nvdec import LOST, OUT_OF_MEMORY, UUIDS, fake_nvdec, importing_cl, mapped

SIZE = 146, 202  # NVDEC takes nothing much smaller, and pads the rows of this
H265 = {"codec": "libx265", "x265-params": "log-level=none:pools=none:keyint=10"}
FRAME_BYTES = SIZE[0] * SIZE[1] * 3 // 2


@pytest.fixture
def machine():
    with fake_nvdec() as machine:
        yield machine


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.nvdec)])
def gpu(request):
    """The name of a device that imports the frames of the machine's hardware decoder."""
    with fake_nvdec() if request.param == "fake" else nullcontext():
        yield importing_cl() if request.param == "fake" else "cl"


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return make(tmp_path_factory.mktemp("clips") / "a.mp4", range(40), size=SIZE, bf="2")


@cache
def in_software(path, device="cpu"):
    return [frame["picture"] for frame in finish(Graph(picture=n.video(path)), device)[0]]


def in_hardware(path, device, **options):
    """Checks that the pictures are the software decoder's, and returns the statistics of the device and the source."""
    frames, stats, _ = finish(Graph(picture=n.video(path, hardware=True)), device, **options)
    for frame, expected in zip(frames, in_software(path), strict=True):
        same(frame["picture"], expected)
    return [*stats.devices.values()][-1], *stats.sources.values()


def importing(device):
    device.uuid, device.merges_launches, device.import_memory = UUIDS[0], True, mapped
    return device


@pytest.mark.parametrize(
    "video",
    [{"bf": "2"}, {"pixels": "yuvj420p", "size": (720, 160)}, H265, H265 | {"pixels": "yuv420p10le"}],
    ids=["H.264", "full range", "H.265", "10 bits"],
)
def test_frames_stay_on_the_device_and_equal_those_of_software(gpu, tmp_path, video):
    device, source = in_hardware(make(tmp_path / "a.mp4", range(12), **{"size": SIZE} | video), gpu)
    assert (device.uploads, device.downloads, source.decoder.hardware) == (0, 12, "used")


@pytest.mark.parametrize(
    ("degrees", "mirrored", "video"),
    [
        *((degrees, mirrored, {}) for degrees in (0, 90, 180, 270) for mirrored in (False, True)),
        (90, False, H265 | {"pixels": "yuv420p10le"}),
    ],
)
def test_a_video_is_turned_upright_on_the_device(gpu, tmp_path, degrees, mirrored, video):
    with av.open(path := tmp_path / "a.mp4", "w") as container:
        (stream := add_video(container, SIZE, **video)).set_display_rotation(degrees, hflip=mirrored)
        container.mux(list(encoded(stream, range(1, 4))))
    assert in_software(path)[0].shape[:2] == (SIZE[::-1] if degrees % 180 else SIZE)
    assert in_hardware(path, gpu)[0].uploads == 0


def joined(folder, *parts):
    """A transport stream whose parts have these options."""
    data = [
        make(folder / f"{k}.ts", range(10 * k, 10 * k + 10), **each).read_bytes()
        for k, each in enumerate(parts)
    ]
    (folder / "joined.ts").write_bytes(b"".join(data))
    return folder / "joined.ts"


def test_the_frames_of_an_rtsp_camera_stay_on_the_device(machine, tmp_path):
    (camera := RtspCamera(tmp_path)).start(SIZE)
    try:
        with Graph(picture=n.video(camera.address, hardware=True)).run(importing_cl(), strict=True) as run:
            numbers = [number_of(frame["picture"]) for frame in itertools.islice(run, 20)]
            stats = run.stats()
    finally:
        camera.kill()
    [source], [device] = stats.sources.values(), stats.devices.values()
    assert numbers == sorted(set(numbers))
    assert (source.decoder.hardware, device.uploads) == ("used", 0)


@pytest.mark.parametrize("selection", [{"start": 2.3, "end": 4}, {"fps": 0.7}, {"keyframes": True}])
def test_a_selection_equals_that_of_software(gpu, tmp_path, selection):
    open_groups = {"bf": "3", "x264-params": "open-gop=1:b-adapt=0"}
    path = make(tmp_path / "a.mp4", range(50), size=SIZE, **open_groups)
    found = []
    for hardware in (False, True):
        with Graph(picture=n.convert(n.video(path, hardware=hardware, **selection), "i420")).run(gpu) as run:
            found.append([(frame.time, frame["picture"].tobytes()) for frame in run])
    assert found[0] == found[1] != []
    assert run.stats().sources["a.mp4"].decoder.hardware == "used"


def test_the_size_may_change_in_mid_stream(gpu, tmp_path):
    path = joined(tmp_path, {"size": SIZE}, {"size": (192, 320)}, {"size": SIZE})
    assert len({each.shape for each in in_software(path)}) == 2
    assert in_hardware(path, gpu)[0].uploads == 0


def test_a_file_that_the_decoder_refuses_is_decoded_in_software(gpu, tmp_path, caplog):
    device, source = in_hardware(make(tmp_path / "a.mp4", range(8), size=SIZE, pixels="yuv444p"), gpu)
    assert (device.uploads, source.decoder.hardware) == (8, "failed")
    assert "the hardware decoder refuses" in caplog.text


def test_a_part_that_the_decoder_refuses_goes_through_the_host(gpu, tmp_path):
    path = joined(tmp_path, {"size": SIZE}, {"size": SIZE, "pixels": "yuv444p"}, {"size": SIZE})
    assert in_hardware(path, gpu)[0].uploads == 10


def test_a_codec_that_has_no_hardware_is_decoded_in_software(gpu, tmp_path):
    device, source = in_hardware(make(tmp_path / "a.mkv", range(4), size=SIZE, codec="ffv1"), gpu)
    assert (device.uploads, source.decoder.hardware) == (4, "absent")


def test_a_device_that_cannot_import_gets_the_frames_through_the_host(gpu, clip):
    assert in_hardware(clip, "cpu")[1].decoder.hardware == "used"
    assert in_hardware(clip, "gles")[1].decoder.hardware == "used"


def test_video_is_decoded_on_the_gpu_that_the_run_uses(machine, clip):
    assert in_hardware(clip, importing_cl(UUIDS[1]))[0].uploads == 0
    assert list(machine.decoders) == [1]


def test_a_gpu_that_has_no_decoder_gets_the_frames_of_another_through_the_host(machine, clip):
    assert in_hardware(clip, importing_cl(bytes(16)))[0].uploads == machine.decoders[0].downloads == 40
    assert (machine.driver.calls["cuMemCreate"], machine.driver.allocations) == (1, {})


def checksums(paths, device, *, hardware, **options):
    cameras = n.merge({str(k): n.video(path, hardware=hardware) for k, path in enumerate(paths)})
    sums = defaultdict(list)
    with Graph(picture=n.convert(cameras, "i420")).run(device, **options) as run:
        for frame in run:
            sums[frame.source].append(zlib.crc32(frame["picture"]))
        return sums, run.stats()


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    return [make(folder / f"{k}.mp4", range(30 * k, 30 * k + 30), size=SIZE, bf="2") for k in range(8)]


def test_every_frame_of_many_streams_equals_its_twin_while_memory_is_reused(gpu, clips):
    sums, stats = checksums(clips, gpu, hardware=True, depth=8)
    assert sums == checksums(clips, "cpu", hardware=False)[0]
    [device] = stats.devices.values()
    assert device.uploads == 0
    assert device.peak_bytes < stats.frames * FRAME_BYTES


def test_frames_gather_into_full_batches_whose_writes_are_awaited_together(machine, clips, monkeypatch):
    sizes, take = [], Gatherer.take
    monkeypatch.setattr(Gatherer, "take", lambda self, batch: sizes.append(len(batch)) or take(self, batch))
    monkeypatch.setattr(gathering, "_GAP_PER_COST", 1000)
    monkeypatch.setattr(gathering, "_LONGEST_GAP", 1)
    cameras = n.merge({str(k): n.video(path, hardware=True) for k, path in enumerate(clips)})
    frames, _, _ = finish(Graph(time=n.time(cameras)), importing_cl(), depth=16)
    assert len(frames) == sum(sizes) == 240
    assert np.median(sizes) >= 7
    assert machine.driver.calls["cuStreamSynchronize"] <= len(sizes) + machine.driver.calls["cuMemCreate"]


def test_the_memory_of_a_dropped_frame_serves_a_later_one_while_its_copy_is_queued(gpu, tmp_path):
    path, numbers = make(tmp_path / "a.mp4", range(200), size=SIZE), []
    with Graph(picture=n.video(path, hardware=True, live=True)).run(gpu) as run:
        for frame in run:
            same(frame["picture"], in_software(path)[frame.index])
            numbers.append(frame.index)
    assert len(numbers) + run.stats().dropped == 200 > len(numbers)


@pytest.mark.parametrize(("hardware", "size"), [(False, 4), (True, 8)])
def test_slow_frames_leave_the_window_a_place_for_each_source(machine, clips, monkeypatch, hardware, size):
    """Many readers can make every batch slow, and a window of four would then pass next to nothing."""
    monkeypatch.setattr(admission, "_SLOW_ON_CPU", 0)
    cameras = n.merge({str(k): n.video(path, hardware=hardware) for k, path in enumerate(clips)})
    with Graph(time=n.time(cameras)).run(importing_cl()) as run:
        assert len(list(itertools.islice(run, 20))) == 20
        assert run._executor._context.window.size == size


def test_a_frame_is_wrong_if_it_is_read_before_its_write_has_ended(machine, clip, monkeypatch):
    """This shows that the other tests would notice."""
    monkeypatch.setattr(Gatherer, "take", lambda self, batch: self._send(batch))
    with pytest.raises(AssertionError, match="Mismatched elements"):
        in_hardware(clip, importing_cl())


@pytest.mark.nvdec
def test_worker_processes_keep_their_frames_on_the_device(clips):
    sums, stats = checksums(clips, "cl", hardware=True, processes=2)
    assert sums == checksums(clips, "cpu", hardware=False)[0]
    assert [each.uploads for each in stats.devices.values()] == [0, 0]
    assert {each.decoder.hardware for each in stats.sources.values()} == {"used"}


def test_worker_processes_report_their_decoders(clips):
    sums, stats = checksums(clips[:2], "cpu", hardware=True, processes=2)
    assert sums == checksums(clips[:2], "cpu", hardware=False)[0]
    assert all(each.decoder.busy > 0 for each in stats.sources.values())


def brightness(frames):
    return n.count_nonzero(n.convert(frames, "gray"))


@pytest.mark.parametrize(
    ("build", "reads"),
    [
        (lambda s: {"boxes": pipelines.motion(s)["boxes"]}, 0),
        (lambda s: {"geometry": n.letterbox(s, width=32, height=32)[1]}, 0),
        (lambda s: {"number": n.map(number_of, n.merge({"one": s}))}, 0),
        (lambda s: {"gray": n.convert(n.every(n.when(brightness(s), s), 4), "gray", device="cpu")}, 10),
    ],
    ids=["on the device", "geometry", "converted first", "another device"],
)
def test_a_frame_is_downloaded_only_if_the_host_reads_it(machine, clip, build, reads):
    with flaky_devices("flaky") as [device]:
        frames, _, _ = finish(Graph(**build(n.video(clip, hardware=True))), importing(device).name)
    for frame, expected in zip(frames, finish(Graph(**build(n.video(clip))))[0], strict=True):
        assert all(np.array_equal(frame[name], expected[name]) for name in expected)
    assert (machine.driver.calls["cuMemcpyDtoH_v2"], machine.decoders[0].downloads) == (reads, 0)


def test_the_live_page_downloads_a_frame_a_second_and_those_that_it_is_asked_for(machine, clip, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: clock.now, time=time.time, time_ns=time.time_ns, now=100.0)
    monkeypatch.setattr("aclflow.observe.page.pictures.time", clock)
    graph = Graph(boxes=pipelines.motion(n.video(clip, hardware=True))["boxes"])
    with flaky_devices("flaky") as [device], graph.run(importing(device).name, depth=2, preview=0) as run:
        [name] = {next(run).source for _ in range(10)}
        assert machine.driver.calls["cuMemcpyDtoH_v2"] == 1
        clock.now += 1.5
        for _ in range(10):
            next(run)
        assert machine.driver.calls["cuMemcpyDtoH_v2"] == 2
        assert name in run._executor.pictures({name: None}, 64)
        assert len(list(run)) == 20
        assert machine.driver.calls["cuMemcpyDtoH_v2"] in (3, 4)  # The next batch may have two frames.


@pytest.mark.parametrize("packet", [0, 1, 9, 10, 11, 12, 25, 39, 40])
@pytest.mark.parametrize("suffix", ["mp4", "h264"])
def test_software_takes_over_from_a_decoder_that_fails_and_no_frame_is_lost(
    machine, tmp_path, packet, suffix
):
    path = make(tmp_path / f"a.{suffix}", range(40), bf="2")
    machine.nvdec().fails_at = packet
    _, source = in_hardware(path, "cpu")
    assert (source.decoder.hardware, source.damaged) == ("failed", 0)


@pytest.mark.parametrize("packet", [3, 22, 35])
@pytest.mark.parametrize("suffix", ["ts", "h264"])
def test_software_repeats_no_frame_of_a_stream_that_was_joined_between_key_frames(
    machine, tmp_path, packet, suffix
):
    path = make(tmp_path / f"a.{suffix}", range(60), edit=lambda packets: list(packets)[4:])
    machine.nvdec().fails_at = packet
    assert in_hardware(path, "cpu")[1].decoder.hardware == "failed"


def test_software_takes_over_if_the_first_picture_cannot_be_copied(machine, clip, monkeypatch):
    monkeypatch.setattr("aclflow.io.video.cuda.PlaneCopier.copy", Mock(side_effect=DeviceError("lost")))
    assert in_hardware(clip, importing_cl())[1].decoder.hardware == "failed"


def test_synced_frames_give_way_to_plans_under_a_memory_limit(machine, clip, tmp_path):
    other = make(tmp_path / "b.mp4", range(100, 140), size=SIZE)
    a, b = n.sync(n.video(clip, hardware=True), n.video(other, hardware=True))
    frames, _, _ = finish(Graph(a=a, b=b), importing_cl(), memory_limit=60 * FRAME_BYTES)
    assert [(number_of(each["a"]), number_of(each["b"])) for each in frames] == [
        (k, 100 + k) for k in range(40)
    ]


@pytest.mark.parametrize("call", ["submit", "run"])
def test_frames_on_a_device_that_fails_are_handed_over(machine, clip, call):
    with flaky_devices("first", "second") as devices, nothing_leaked(*devices):
        importing(devices[0]).break_at(call, after=7)
        assert in_hardware(clip, "auto", depth=4)[0].uploads > 0
        assert devices[0].broken and machine.driver.calls["cuMemcpyDtoH_v2"] > 0
    assert not machine.driver.allocations


@pytest.mark.parametrize(("function", "after"), [("cuStreamSynchronize", 5), ("cuLaunchKernel", 5)])
def test_a_file_whose_frames_are_lost_with_the_gpu_fails(machine, clip, function, after):
    machine.driver.fail(function, LOST, after)
    frames = []
    with pytest.raises(SourceError, match="unspecified launch failure"):  # noqa: SIM117
        with Graph(picture=n.video(clip, hardware=True)).run(importing_cl(), depth=2) as run:
            frames.extend(run)
    assert frames
    for frame, expected in zip(frames, in_software(clip), strict=False):
        same(frame["picture"], expected)
    assert in_hardware(clip, importing_cl())[0].uploads == 40  # Later runs do without the hardware.


def test_a_camera_drops_the_frames_that_are_lost_with_the_gpu_and_goes_on_in_software(machine, clip):
    machine.driver.fail("cuStreamSynchronize", LOST)
    camera = n.video(clip, hardware=True, live=True, pace=True, reconnect=True)
    with Graph(picture=camera).run(importing_cl()) as run:
        picture = next(iter(run))["picture"]
        same(picture, in_software(clip)[number_of(picture)])
        assert [each.decoder.hardware for each in run.stats().sources.values()] == ["failed"]
        assert run.stats().dropped


def test_frames_go_through_the_host_while_the_gpu_has_no_memory_for_them(machine, clip, caplog):
    machine.driver.fail("cuMemSetAccess", OUT_OF_MEMORY)
    with nothing_leaked():
        assert in_hardware(clip, importing_cl())[0].uploads == 40
    assert caplog.text.count("out of memory") == 1
    assert not machine.driver.allocations


def test_a_run_leaves_no_memory_or_descriptor_behind(gpu, clip):
    in_hardware(clip, gpu)
    with nothing_leaked():
        for _ in range(3):
            with Graph(picture=n.video(clip, hardware=True)).run(gpu) as run:
                next(iter(run))
        del run


def test_the_frames_count_as_memory_and_an_idle_pool_is_freed(machine, clip, monkeypatch):
    def held():
        return sum(len(memory) for _, memory in machine.driver.allocations.values())

    cameras = n.merge({"one": n.video(clip, hardware=True)})
    with Graph(count=brightness(cameras)).run(importing_cl()) as run:
        for _ in zip(range(40), run, strict=False):
            pass
        [before], frames = run.stats().devices.values(), held()
        assert before.bytes_held >= frames >= FRAME_BYTES
        monkeypatch.setattr(frame_pools, "IDLE_SECONDS", 0)
        while held():
            time.sleep(0.02)
        assert [each.bytes_held <= before.bytes_held - frames for each in run.stats().devices.values()] == [
            True
        ]


@pytest.mark.parametrize("frames", [7, 9, 12, 20, 40])
def test_frames_give_way_to_plans_under_a_memory_limit(machine, clips, frames):
    limit, peak, create = frames * FRAME_BYTES, [], machine.driver.cuMemCreate

    def create_and_measure(*arguments):
        create(*arguments)
        peak.append(sum(len(memory) for _, memory in machine.driver.allocations.values()))

    machine.driver.cuMemCreate = create_and_measure
    sums, stats = checksums(clips[:4], importing_cl(), hardware=True, memory_limit=limit)
    assert sums == checksums(clips[:4], "cpu", hardware=False)[0]
    [device] = stats.devices.values()
    assert max(peak) <= device.peak_bytes <= limit
    assert device.uploads < stats.frames or frames < 20


def test_a_limit_that_no_frame_fits_is_still_an_error(machine, clip):
    with pytest.raises(DeviceError, match="memory_limit"):
        in_hardware(clip, importing_cl(), memory_limit=2 * FRAME_BYTES)


def test_a_source_says_whether_the_machine_has_hardware_that_it_does_not_use(gpu, clip):
    _, stats, _ = finish(Graph(time=n.time(n.video(clip))))
    [decoder] = [each.decoder for each in stats.sources.values()]
    assert decoder.hardware == "unused" and decoder.busy > 0


def test_a_paced_source_that_keeps_up_is_not_blamed_on_its_decoder(machine, tmp_path):
    _, stats, _ = finish(Graph(time=n.time(n.video(make(tmp_path / "a.mp4", range(6)), pace=True))))
    [decoder] = [each.decoder for each in stats.sources.values()]
    assert decoder.waiting > 0.1
    assert not bottleneck(stats).is_software_decoding


@pytest.mark.parametrize("option", ["", "--hardware"])
def test_the_command_uses_the_hardware_only_if_it_is_asked_to(machine, clip, option, monkeypatch):
    monkeypatch.setattr("aclflow.cli.signal", Mock())  # The command would take over this process's SIGTERM.
    ended = CliRunner().invoke(app, f"run edges {clip} --device cpu {option}", catch_exceptions=False)
    assert ended.stdout.startswith("40 frames")
    assert machine.nvdec().downloads == (40 if option else 0)
