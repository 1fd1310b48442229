"""Webcams, against stand-ins for FFmpeg's avfoundation.m and dshow.c, and for Linux's lists of devices."""

import errno
import io
import itertools
import threading
from fractions import Fraction
from types import SimpleNamespace

import av
import av.logging
import pytest
from rich.console import Console

from aclflow import Graph, SourceError
from aclflow import nodes as n
from aclflow.cli import webcams as listing
from aclflow.cli.source_list import read_source_list
from aclflow.cli.sources import open_sources
from aclflow.config.loading import SiteFile
from aclflow.config.site import Site
from aclflow.graph.joins import source_of
from aclflow.io import locations
from aclflow.io.video import connection, webcams
from tests.support.cameras import wait_until
from tests.support.footage import make, number_of

NAMES = ["FaceTime HD Camera", "4K: Caméra", "USB Camera", "USB Camera"]
BUILT_IN = [(1920, 1080, 30), (1280, 720, 30), (640, 480, 60), (720, 1280, 30), (1552, 1552, 30)]
MODES = [BUILT_IN, [(1280, 720, 10), (640, 480, 30.00003)], [(720, 576, 25)], BUILT_IN]
real_open = av.open


class Capturing:
    """An open camera. Most reads find no frame ready, and it falls silent after the last."""

    def __init__(self, container, *, blocks):
        self._container, self._blocks, self.flags = container, blocks, 0
        self._packets, self._reads = container.demux(), itertools.count()

    def __getattr__(self, name):
        return getattr(self._container, name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._container.close()

    def demux(self, stream):
        assert self.flags & av.container.Flags.non_block.value or not self._blocks, "it would wait for ever"
        while next(self._reads) % 3 == 0 and (packet := next(self._packets, None)) and packet.size:
            yield packet
        raise av.error.BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")


class System:
    """The cameras of a machine. Camera number k shows the picture numbered 10 k. `opened` has those switched on."""

    def __init__(self, folder):
        self.folder, self.names, self.opened, self.is_denied = folder, list(NAMES), [], False

    def open(self, target, mode="r", format=None, container_options=None, **keywords):
        if format not in ("avfoundation", "dshow"):
            return real_open(target, mode, format, container_options=container_options, **keywords)
        number = getattr(self, format)(target, container_options)
        self.opened.append((number, container_options))
        pixels = "nv12" if format == "avfoundation" else "yuyv422"
        path = make(self.folder / f"{number}.nut", [10 * number] * 5, codec="rawvideo", pixels=pixels)
        return Capturing(real_open(path), blocks=format == "dshow")

    @staticmethod
    def fail(level=av.logging.ERROR, *messages):
        for message in messages:
            av.logging.log(level, "indev", message)
        raise av.error.OSError(errno.EIO, "Input/output error")

    def avfoundation(self, target, options):
        if options.get("list_devices"):
            lines = [f"[{k}] {name}\n" for k, name in enumerate([*self.names, "Capture screen 0"])]
            sound = "AVFoundation audio devices:\n", "[0] MacBook Pro Microphone\n"
            self.fail(av.logging.INFO, "AVFoundation video devices:\n", *lines, *sound)
        video, _, audio = target.partition(":")
        assert audio == "none" and int(video) < len(self.names), "it would record a microphone or the screen"
        if self.is_denied:
            self.fail(av.logging.ERROR, "Failed to create AV capture input device: Cannot use it\n")
        modes, rate = MODES[int(video)], float(Fraction(options.get("framerate", "30000/1001")))
        rates = [most for w, h, most in modes if options.get("video_size") in (None, f"{w}x{h}")]
        if not any(abs(rate - most) < 0.01 for most in rates):
            lines = [f"  {w}x{h}@[{1:f} {most:f}]fps\n" for w, h, most in modes]
            refusal = f"Selected framerate ({rate:f}) is not supported by the device.\n"
            self.fail(av.logging.ERROR, refusal, "Supported modes:\n", *lines)
        return int(video)

    def dshow(self, target, options):
        unique = [
            rf"@device_pnp_\\?\usb#vid_046d&pid_0825#{k}#{{65e8773d}}\global" for k in range(len(self.names))
        ]
        if options.get("list_devices"):
            devices = [("Virtual Camera", [" (none)"], "@device_sw_{860BB310}")]
            devices += [
                (name, [" (video", ")"], other) for name, other in zip(self.names, unique, strict=True)
            ]
            devices += [("Microphone (video)", [" (audio", ")"], "@device_cm_{33D9A762}")]
            parts = [
                [f'"{name}"', *kinds, "\n", f'  Alternative name "{other}"\n']
                for name, kinds, other in devices
            ]
            self.fail(av.logging.INFO, *itertools.chain(*parts))
        kind, _, name = target.partition(":")[0].partition("=")
        if self.is_denied or kind != "video" or name not in unique + self.names:
            self.fail()
        assert int(options.get("rtbufsize", 3041280)) > 1920 * 1080 * 2, "it would drop frames"
        return (unique + self.names).index(name) % len(unique)


@pytest.fixture(params=["darwin", "win32"])
def system(request, monkeypatch, tmp_path):
    monkeypatch.setattr(locations, "sys", SimpleNamespace(platform=request.param))
    monkeypatch.setattr(webcams, "DEMUXER", {"darwin": "avfoundation", "win32": "dshow"}[request.param])
    monkeypatch.setattr(connection, "check_options", lambda *_: None)  # This FFmpeg has neither demuxer.
    monkeypatch.setattr(av, "open", (made := System(tmp_path)).open)
    return made


on_macos = pytest.mark.parametrize("system", ["darwin"], indirect=True)


def first_of(stream):
    with Graph(picture=stream).run("cpu") as run:
        return number_of(next(run)["picture"])


def listed():
    listing.print_webcams(Console(file=(text := io.StringIO()), width=200, markup=False))
    return [" ".join(line.split()) for line in text.getvalue().splitlines()]


def test_a_webcam_opens_by_number_and_by_name(system):
    for source, number in {0: 0, 3: 3, "webcam:2": 2, "webcam:facetime": 0, "webcam:4K: Caméra": 1}.items():
        assert first_of(n.video(source, reconnect=False)) == 10 * number
    assert first_of(open_sources(["1"])) == 10
    assert av.logging.get_level() is None


def test_a_site_names_its_webcams(system, tmp_path):
    (file := tmp_path / "site.toml").write_text('[cameras.a]\nurl = "2"\n[cameras.b]\nurl = "webcam:4K"\n')
    site = Site(SiteFile(file, "edges", None, None, True))
    assert {name: first_of(stream) for name, stream in site.sources.items()} == {"a": 20, "b": 10}


def test_a_wrong_choice_is_answered_with_the_right_ones(system):
    for source, message in {
        4: "no such camera; use 0 for 'FaceTime HD Camera', 1 for",
        "webcam:Microphone": "no such camera",
        "webcam:USB Camera": "several cameras have that name; use 2 for 'USB Camera', 3 for",
    }.items():
        with pytest.raises(SourceError, match=message):
            first_of(n.video(source, reconnect=False))
    system.is_denied = True
    with pytest.raises(SourceError, match=r"Settings > Privacy"):
        first_of(n.video(0, reconnect=False))
    assert not system.opened


def test_a_webcam_is_waited_for_and_a_silent_one_is_opened_again(system):
    system.names = []
    with Graph(picture=n.video("webcam:FaceTime", timeout=0.2)).run("cpu") as run:
        wait_until(lambda: "no camera is connected" in (run.stats().sources["FaceTime"].error or ""))
        system.names = ["Other", "FaceTime HD Camera"]
        assert number_of(next(run)["picture"]) == 10
        assert next(frame for frame in run if len(system.opened) > 1 and frame.discontinuity)


def test_the_wait_for_a_silent_webcam_can_be_given_up(system):
    assert first_of(n.video(0, timeout=1e6)) == 0
    container = Capturing(real_open(system.folder / "0.nut"), blocks=True)
    with container:
        assert len(list(webcams.packets(container, None, None, iter([False] * 30 + [True]).__next__))) == 5


@on_macos
@pytest.mark.parametrize(
    ("number", "given", "mode"),
    [
        (0, {}, ("1280x720", 30)),
        (1, {}, ("640x480", 30.00003)),
        (2, {}, ("720x576", 25)),
        (0, {"framerate": 60}, ("640x480", 60)),
        (1, {"video_size": "1280x720"}, ("1280x720", 10)),
    ],
)
def test_avfoundation_is_asked_for_a_mode_that_the_camera_has(system, number, given, mode):
    assert first_of(n.video(number, options=given, reconnect=False)) == 10 * number
    [(_, options)] = system.opened
    assert (options["video_size"], float(options["framerate"]), options["pixel_format"]) == (*mode, "nv12")


@on_macos
def test_a_mode_that_the_camera_lacks_is_answered_with_those_it_has(system):
    with pytest.raises(SourceError, match=r"it has 1280x720 at 10, 640x480 at 30$"):
        first_of(n.video(1, options={"framerate": 50}, reconnect=False))


def test_listing_switches_no_camera_on(system):
    assert listed() == [
        "Camera Name Source",
        '0 FaceTime HD Camera 0 or "webcam:FaceTime HD Camera"',
        '1 4K: Caméra 1 or "webcam:4K: Caméra"',
        "2 USB Camera 2",
        "3 USB Camera 3",
    ]
    system.names = []
    assert listed() == ["No camera is connected to this machine."] and not system.opened


def test_listing_gives_up_on_a_driver_that_hangs(monkeypatch):
    monkeypatch.setattr(webcams, "list_webcams", (released := threading.Event()).wait)
    monkeypatch.setattr(listing, "_PATIENCE_SECONDS", 0.01)
    assert "a driver has not answered" in listed()[0]
    released.set()


def test_linux_lists_the_devices_that_capture(monkeypatch, tmp_path):
    devices = {
        910: ("Rear", 0, None),
        911: ("Rear", 1, None),
        92: ("Front", 1, ":capture:"),
        93: ("codec", 0, ":"),
    }
    for number, (name, index, abilities) in devices.items():
        (folder := tmp_path / f"video{number}").mkdir()
        for file, text in {"name": name, "index": index, "dev": f"81:{number}"}.items():
            (folder / file).write_text(f"{text}\n")
        if abilities:
            (tmp_path / f"c81:{number}").write_text(
                f"E:ID_V4L_VERSION=2\nE:ID_V4L_CAPABILITIES={abilities}\n"
            )
    monkeypatch.setattr(webcams, "_V4L2_DEVICES", tmp_path)
    monkeypatch.setattr(webcams, "_UDEV_DATA", tmp_path)
    assert webcams.list_webcams() == [(92, "Front", "/dev/video92"), (910, "Rear", "/dev/video910")]
    assert webcams.prepare("webcam:rear", {}) == ("/dev/video910", "v4l2", {})


def test_words_for_webcams_give_way_to_files_and_hide_passwords(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    make(tmp_path / "a.mp4").rename("7")
    assert [source_of(n.video(word)._origin).shown for word in ("7", "8", 7)] == [
        "7",
        "/dev/video8",
        "/dev/video7",
    ]
    assert "hunter2" not in source_of(n.video("webcam:hunter2@host/a")._origin).shown
    (tmp_path / "list.txt").write_text("webcam:Front door  # by the bell\n")
    assert read_source_list(tmp_path / "list.txt") == ["webcam:Front door"]
