"""Follows docs/site.md against a real RTSP server and a real broker.

Only the addresses, the model and the clock that dates the frames are stand-ins.
"""

import json
import re
import shlex
import threading
import time
import urllib.request
from contextlib import chdir, contextmanager
from fractions import Fraction
from urllib.parse import quote

import av
import cv2
import local_rtsp
import numpy as np
import onnx
import onnx.parser
from typer.testing import CliRunner

from aclflow.cli import app
from tests.support import manual
from tests.support.brokers import Mosquitto
from tests.support.cameras import PATIENCE
from tests.support.environment import ROOT, missing
from tests.support.footage import add_video
from tests.support.sites import serving

RATE, WALK_FRAMES, TONE = 10, 30, 440
RED, GREEN, BLUE = range(3)
# The colour of each thing that passes a camera, its direction, and the frame at which it comes. Blue is a car.
SCENES = {
    "gate": [(RED, 1, 0), (GREEN, 1, 8)],
    "door": [(RED, -1, 0)],
    "yard": [(BLUE, 1, 0)],
    "shop": [(RED, 1, 0), (GREEN, -1, 0), (BLUE, 1, 0)],
}
# It finds one box for each colour, at that colour's centre of mass, in the layout of YOLOv8.
DETECTOR = """<ir_version: 8, opset_import: ["": 17]> model (float[1, 3, 64, 64] images) => (float[1, 6, 21] output0)
    <float level = {0.7}, float tiny = {0.001}, float zero = {0}, float last = {64}, float one = {1},
     float sure = {0.9}, float[1, 1, 3] widths = {16, 16, 16}, float[1, 1, 3] heights = {10, 10, 10},
     float[1, 2, 3] classes = {1, 1, 0, 0, 0, 1}, int64[2] plane = {2, 3}, int64[2] column = {64, 1},
     int64[3] row = {1, 1, 3}, int64[6] pads = {0, 0, 0, 0, 0, 18}> {
    above = Sub(images, level)  bright = Relu(above)
    xs = Range(zero, last, one)  ys = Reshape(xs, column)
    by_x = Mul(bright, xs)  by_y = Mul(bright, ys)
    mass = ReduceSum(bright, plane)  sum_x = ReduceSum(by_x, plane)  sum_y = ReduceSum(by_y, plane)
    divisor = Add(mass, tiny)  mean_x = Div(sum_x, divisor)  mean_y = Div(sum_y, divisor)
    x = Reshape(mean_x, row)  y = Reshape(mean_y, row)  masses = Reshape(mass, row)
    present = Min(masses, sure)  scores = Mul(present, classes)
    found = Concat <axis = 1> (x, y, widths, heights, scores)
    output0 = Pad(found, pads) }"""
# A pause of the machine is no pause in the scene, which would end the tracks and the events.
STEADY_CLOCK = f"""
import time
from aclflow.io.video.playout import Playout

def release(playout, stamp):
    playout.last = getattr(playout, "last", time.time()) + 1 / {RATE}
    return playout.last

Playout.release = release
"""


def picture(scene, step, height):
    """The scene at a step of its walk, which is negative before it."""
    image = np.full((96, 128, 3), 70, np.uint8)
    for colour, direction, start in scene:
        if 0 <= step - start < WALK_FRAMES:
            x = 64 + direction * (3 * (step - start) - 45)
            image[10 + 28 * colour : 30 + 28 * colour, x - 16 : x + 16] = 255 * np.eye(3)[colour]
    return cv2.resize(image, (height * 4 // 3, height), interpolation=cv2.INTER_NEAREST)


class Cameras:
    """Sends an empty scene and a tone to each address, and the walks once `walk` is called."""

    def __init__(self, address_of):
        self._address_of, self._frame, self._began = address_of, 0, None
        self.is_over, self.is_sending = threading.Event(), threading.Event()
        self._steps = threading.Semaphore(0)

    def walk(self):
        """From now on each frame waits for `step`."""
        self._began = self._frame + 2

    def step(self):
        self._steps.release()

    def _is_due(self):
        if self._began is None:
            return not self.is_over.wait(1 / RATE)
        while not (self.is_over.is_set() or self._steps.acquire(timeout=0.05)):
            pass
        return not self.is_over.is_set()

    def _open(self, name, stream):
        deadline = time.monotonic() + PATIENCE
        while True:
            container = local_rtsp.publishing(self._address_of(f"{name}/{stream}"))
            video = add_video(container, (240, 320) if stream == "stream" else (192, 256), tune="zerolatency")
            codec = "pcm_mulaw" if name == "door" else "aac"
            audio = container.add_stream(codec, 8000, layout="mono") if stream == "stream" else None
            try:
                container.start_encoding()
                return name, container, video, audio
            except av.FFmpegError:  # The server is still starting.
                assert time.monotonic() < deadline
                time.sleep(0.05)

    def send(self):
        outputs = [self._open(name, "stream") for name in SCENES] + [self._open("gate", "small")]
        self.is_sending.set()
        end = 0
        while self._is_due():
            step = -1 if self._began is None else self._frame - self._began
            # The sound is given early, since the muxer would hold a frame back until it had the sound for it.
            start, end = end, (self._frame + 15) * 8000 // RATE
            tone = 8000 * np.sin(2 * np.pi * TONE / 8000 * np.arange(start, end))
            for name, container, video, audio in outputs:
                frame = av.VideoFrame.from_ndarray(picture(SCENES[name], step, video.height), "rgb24")
                frame.pts, frame.time_base = self._frame, Fraction(1, RATE)
                container.mux(video.encode(frame))
                if audio:
                    sound = av.AudioFrame.from_ndarray(tone.astype(np.int16)[None], "s16", "mono")
                    sound.sample_rate, sound.pts = 8000, start
                    container.mux(audio.encode(sound))
            self._frame += 1
        for _, container, _, _ in outputs:
            container.close()


@contextmanager
def cameras_on_loopback(folder, password):
    """Yields the cameras and their server's host."""
    if not local_rtsp.find_mediamtx():
        missing(local_rtsp.MISSING)
    server = local_rtsp.RtspServer(folder)
    host = server.address("").rpartition("@")[2].rstrip("/")
    cameras = Cameras(lambda path: f"rtsp://admin:{quote(password, safe='')}@{host}/{path}")
    server.start()
    sender = threading.Thread(target=cameras.send)
    sender.start()
    try:
        assert cameras.is_sending.wait(PATIENCE)
        yield cameras, host
    finally:
        cameras.is_over.set()
        sender.join()
        server.kill()


def check_recording(path):
    """It has the main stream's pictures, and the tone for as long as they last. Returns the pictures."""
    with av.open(str(path)) as container:
        pictures = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    with av.open(str(path)) as container:
        frames = list(container.decode(audio=0))
    sound, rate = np.concatenate([frame.to_ndarray()[0] for frame in frames]), frames[0].sample_rate
    assert pictures[0].shape == (240, 320, 3)
    # The server aligns the tracks by when they arrive, and the cameras send their sound 1.5 s early.
    assert abs(len(sound) / rate - len(pictures) / RATE) < 2.5
    assert abs(np.abs(np.fft.rfft(sound)).argmax() * rate / len(sound) - TONE) < 5
    return pictures


def shows_a_person(image):
    return bool(((image[..., RED] > 200) & (image[..., 1:].max(axis=-1) < 60)).mean() > 0.02)


def test_the_tutorial_counts_records_and_publishes(tmp_path, monkeypatch):
    page = dict(manual.snippets(ROOT / "docs" / "site.md"))
    assert len(page["toml"].splitlines()) < 40
    (_, assignment), check, run = map(shlex.split, page["sh"].splitlines())
    variable, _, password = assignment.partition("=")
    monkeypatch.setenv(variable, password)
    monkeypatch.setattr(local_rtsp, "PASSWORD", password)
    (site := tmp_path / "site").mkdir()
    model = onnx.parser.parse_model(DETECTOR)
    onnx.helper.set_model_props(model, {"names": "{0: 'person', 1: 'car'}"})
    onnx.save(model, site / "yolov8n.onnx")

    with Mosquitto(tmp_path) as broker, cameras_on_loopback(tmp_path, password) as (cameras, host):
        text = re.sub(r"(?<=rtsp://admin@)", f"{host}/", page["toml"])
        text = text.replace("mqtt://broker", f"mqtt://127.0.0.1:{broker.port}")
        assert set(re.findall(r"://(?:admin@)?([^:/]+)", text)) == {"127.0.0.1"}
        (site / "site.toml").write_text(text)
        with chdir(site):
            assert "is valid" in CliRunner().invoke(app, check[1:], catch_exceptions=False).stdout
        received = broker.subscribe()

        def ended():
            return [each for each in received if (each.line["events"] or {}).get("state") == "end"]

        assert run == ["aclflow", "run", "--config", "site.toml", "--preview", "8000"]
        with serving(
            site / "site.toml", "--preview", "0", "--device", "cpu", prelude=STEADY_CLOCK
        ) as service:
            service.until(lambda: "watch it at" in "".join(service.log))
            url = re.search(r"watch it at (\S+)", "".join(service.log))[1]

            def frame_counts():
                time.sleep(0.03)
                with urllib.request.urlopen(f"{url}metrics") as answer:
                    text = answer.read().decode()
                counts = dict(re.findall(r'aclflow_source_frames_total\{source="(\w+)"\} (\S+)', text))
                return np.array([float(counts.get(name, 0)) for name in SCENES])

            service.until(lambda: min(frame_counts()) >= 5)
            service.until(lambda: all(any(site.glob(f"recordings/{name}/*.mp4")) for name in SCENES))
            cameras.walk()
            for _ in range(PATIENCE * RATE):  # The cameras wait for the graph, so that it misses nothing.
                before = frame_counts()
                cameras.step()
                service.until(lambda before=before: all(frame_counts() > before))
                if len(ended()) == 3:
                    break
    assert password not in "".join(service.log) + service.summary

    messages = {name: [each.line for each in received if each.target == f"site/{name}"] for name in SCENES}
    crossings = {
        name: sorted(
            (each["line"], each["class"], each["direction"]) for m in lines for each in m["crossings"] or ()
        )
        for name, lines in messages.items()
    }
    assert crossings == {
        "gate": [("entrance", "person", 1)] * 2,
        "door": [("doorway", "person", -1)],
        "yard": [],
        "shop": [("aisle", "person", -1), ("aisle", "person", 1)],
    }
    assert messages.pop("yard") == []
    totals = {
        name: [m["counts"]["lines"] for m in lines if m["counts"]][-1] for name, lines in messages.items()
    }
    assert totals == {
        "gate": {"entrance": {"in": 2, "out": 0}},
        "door": {"doorway": {"in": 0, "out": 1}},
        "shop": {"aisle": {"in": 1, "out": 1}},
    }
    shown, first = json.loads(page["json"]), messages["gate"][0]
    assert (first.keys(), first["events"].keys()) == (shown.keys(), shown["events"].keys())
    assert (first["crossings"], first["counts"]) == (shown["crossings"], shown["counts"])

    for name, lines in messages.items():
        start, end = (m["events"] for m in lines if m["events"])  # Two who cross together share one event.
        assert (start["state"], end["state"], start["id"]) == ("start", "end", end["id"])
        assert [start["snapshot"]] == list(map(str, site.glob(f"snapshots/{name}/*")))
        assert [end["clip"]] == list(map(str, site.glob(f"clips/{name}/*.mp4")))
        assert shows_a_person(cv2.imread(start["snapshot"])[..., ::-1])
        assert any(map(shows_a_person, check_recording(end["clip"])))
    for name in SCENES:
        first, *_ = sorted(site.glob(f"recordings/{name}/*.mp4"))
        assert any(map(shows_a_person, check_recording(first))) == (name != "yard")
