"""Cameras that send JPEGs over HTTP, in all the ways that they do."""

import base64
import hashlib
import io
import itertools
import random
import ssl
import time
from urllib.request import parse_http_list, parse_keqv_list

import numpy as np
import pytest
import trustme
from PIL import Image

from aclflow import Graph
from aclflow import nodes as n
from aclflow.io.video.picture_splitter import PictureSplitter
from aclflow.runtime.sources.reader import Reader
from tests.io.video.test_cameras import readers
from tests.io.video.test_odd_files import numbers, read
from tests.support.cameras import PATIENCE, http_server, respond, wait_until
from tests.support.footage import number_of, numbered, numbers_in

MULTIPART = "multipart/x-mixed-replace;boundary=cut"


def picture(number, format="JPEG", **options):
    Image.fromarray(numbered(number)).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def with_thumbnail(number):
    exif = b"Exif\0\0II*\0\x08\0\0\0\0\0\0\0\0\0\r\n" + picture(255)
    return b"\xff\xd8\xff\xe1" + (len(exif) + 2).to_bytes(2) + exif + picture(number)[2:]


def with_preview(number):
    return picture(number, "MPO", save_all=True, append_images=[Image.fromarray(numbered(255))])


def body(part, pictures):
    return b"".join(part.replace(b"SIZE", b"%d" % len(each)).replace(b"PICTURE", each) for each in pictures)


USUAL = b"--cut\r\nContent-Type: image/jpeg\r\nContent-Length: SIZE\r\n\r\nPICTURE\r\n"
PARTS = {
    "usual": USUAL,
    "boundary after": b"Content-Type: image/jpeg\r\nContent-Length: SIZE\r\n\r\nPICTURE\r\n--cut\r\n",
    "no type": b"\r\n--cut\r\nContent-Length: SIZE\r\nX-Timestamp: 1.5\r\n\r\nPICTURE",
    "no length": b"--cut\r\nContent-Type: image/jpeg\r\n\r\nPICTURE\r\n",
    "no headers": b"--cut\r\n\r\nPICTURE",
    "no dashes": b"cut\r\ncontent-type: image/jpg\r\n\r\nPICTURE\r\n",
    "line feeds": b"--cut\nContent-Type: image/jpeg\nContent-Length: SIZE\n\nPICTURE\n",
    "too long": USUAL.replace(b"SIZE", b"SIZE0"),
    "too short": USUAL.replace(b"SIZE", b"10"),
    "text between": b"--cut\r\nContent-Type: text/plain\r\n\r\ncaf\xc3\xa9\r\n" + USUAL,
    "padded": USUAL.replace(b"PICTURE", b"PICTURE\0\0\0"),
    "bare": b"PICTURE",
}


def split(data, size):
    stream, damaged = io.BytesIO(data), []
    return list(PictureSplitter(lambda: stream.read(size), lambda: damaged.append(1))), len(damaged)


@pytest.mark.parametrize("part", PARTS)
def test_every_kind_of_mjpeg_gives_its_pictures(part):
    pictures = [
        picture(0),
        with_thumbnail(1),
        picture(2, progressive=True),
        picture(3, restart_marker_rows=1),
    ]
    data = body(PARTS[part], pictures)
    for size in (1, 7, 1 << 16):
        assert split(data, size) == (pictures, 0)
    with http_server(lambda request, _: respond(request, data, sized=False, content_type=MULTIPART)) as host:
        assert numbers(read(f"http://{host}/", live=False)[0]) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "content_type", [MULTIPART, 'multipart/x-mixed-replace; boundary="--x"', "text/html"]
)
def test_the_stream_of_an_esp32_in_chunks(data, content_type):
    stream = (data / "awkward" / "mjpeg_boundary_after.body").read_bytes()

    def answer(request, _):
        head = f"HTTP/1.1 200 OK\r\nContent-Type: {content_type}\r\nTransfer-Encoding: chunked\r\n\r\n"
        chunks = [stream[at : at + 500] for at in range(0, len(stream), 500)]
        request.wfile.write(head.encode() + b"".join(b"%x\r\n%s\r\n" % (len(c), c) for c in [*chunks, b""]))

    with http_server(answer) as host:
        frames, _ = read(f"http://{host}/stream", live=False)
    parts = [part.partition(b"\r\n\r\n")[2] for part in stream.split(b"\r\n--cut\r\n") if part]
    assert len(frames) == len(parts) == 5
    for frame, part in zip(frames, parts, strict=True):
        assert (
            np.abs(frame["picture"] - np.array(Image.open(io.BytesIO(part)).convert("RGB"), int)).mean() < 3
        )


def test_a_picture_is_given_before_anything_follows_it():
    def answer(request, closing):
        respond(request, body(b"--cut\r\n\r\nPICTURE", [picture(9)]), sized=False, content_type=MULTIPART)
        closing.wait()

    with http_server(answer) as host:
        with Graph(picture=n.video(f"http://{host}/", timeout=10 * PATIENCE)).run("cpu") as run:
            assert number_of(next(iter(run))["picture"]) == 9
        wait_until(lambda: not readers())


def test_a_picture_that_breaks_off_is_counted_and_costs_no_other():
    first, second, third = pictures = [picture(0), with_thumbnail(1), picture(2)]
    for kept in range(3, len(picture(1)) - 2):
        data = body(PARTS["no length"], [first, picture(1)[:kept], third, third])
        assert split(data, 300) == ([first, third, third], 1), kept
    assert split(body(USUAL, pictures)[:-20], 300) == ([first, second], 1)


def test_a_picture_without_its_end_marker_is_whole_if_it_has_its_length():
    pictures = [picture(number)[:-2] for number in range(3)]
    assert split(body(USUAL, pictures), 300) == (pictures, 0)


def test_noise_never_stalls_the_search_for_pictures():
    chance = random.Random(0)
    for _ in range(200):
        noise = bytes(chance.choices(b"\xff\xff\xff\xd8\xd9\xda\xe1\0\1\n", k=200))
        assert split(body(USUAL, [noise, picture(1), picture(2)]), 64)[0][-1] == picture(2)


@pytest.fixture
def pauses(monkeypatch):
    """A source's sleeps are recorded, and last until its frames have been taken."""
    asked = []
    monkeypatch.setattr(
        Reader, "sleep", lambda reader, seconds: asked.append(seconds) or reader.wait_for_delivery()
    )
    return asked


def snapshots(make=picture, fails_at=None, **how):
    count = itertools.count()

    def answer(request, _):
        number = next(count)
        request.send_error(503) if number == fails_at else respond(request, make(number % 256), **how)

    return answer


@pytest.mark.parametrize(
    ("name", "make", "sized"),
    [
        ("snapshot.jpg", picture, True),
        ("cgi-bin/snapshot.cgi?channel=1", with_thumbnail, False),
        ("latest.mp4", with_preview, True),
        ("100%25d.png", lambda number: picture(number, "PNG"), True),
        ("one-part", lambda number: body(USUAL, [picture(number)]), False),
    ],
)
def test_an_address_that_gives_one_picture_is_polled_with_state_kept(name, make, sized, pauses, caplog):
    with http_server(snapshots(make, sized=sized)) as host:
        video = n.video(f"http://{host}/{name}")
        with Graph(picture=video, before=n.previous(n.convert(video, "rgb"))).run("cpu") as run:
            frames = list(itertools.islice(run, 6))
    assert numbers(frames) == list(range(6))
    assert [number_of(frame["before"]) for frame in frames[1:]] == list(range(5))
    assert not any(frame.discontinuity for frame in frames) and not caplog.text
    assert frames[0].time > 1e9 and len(pauses) >= 5 and max(pauses) <= 0.2


def test_polls_are_a_fifth_of_a_second_apart(pauses, monkeypatch):
    monkeypatch.setattr("aclflow.io.video.picture_camera.time", type("Still", (), {"monotonic": lambda: 0.0}))
    with http_server(snapshots(fails_at=4)) as host:
        read(f"http://{host}/", "Server Error.*, after 4 frames", reconnect=False)
    assert pauses.count(0.2) == 4


def test_a_poll_that_fails_is_a_disconnect_and_a_clip_spans_the_polls_before_it(pauses, tmp_path):
    with http_server(snapshots(fails_at=4)) as host:
        video = n.video(f"http://{host}/")
        clips = n.write_clips(video, n.time(video), tmp_path / "{index}.mkv")
        with Graph(clips, picture=video).run("cpu") as run:
            frames = list(itertools.islice(run, 7))
    assert numbers(frames) == [0, 1, 2, 3, 5, 6, 7]
    assert [frame.index for frame in frames if frame.discontinuity] == [4]
    assert numbers_in(tmp_path / "0.mkv") == [0, 1, 2, 3]


def test_a_snapshot_that_is_half_written_is_passed_over_but_not_for_ever(pauses):
    answers = {0: picture(0), 1: picture(1)[:700], 2: b"", 3: picture(3)}
    with http_server(snapshots(lambda number: answers.get(number, b""))) as host:
        frames, stats = read(f"http://{host}/", "ended, after 2 frames", reconnect=False)
    assert (numbers(frames), stats.damaged, frames[1].discontinuity) == ([0, 3], 1, False)


@pytest.mark.parametrize("step", [-86_400, 86_400])
def test_a_camera_s_times_follow_the_system_clock_when_it_is_set(step, pauses, monkeypatch):
    with http_server(snapshots()) as host, Graph(picture=n.video(f"http://{host}/")).run("cpu") as run:
        frames, true_time = [next(iter(run))], time.time
        monkeypatch.setattr(time, "time", lambda: true_time() + step)
        frames += itertools.islice(run, 6)
    [marked] = [frame for frame in frames if frame.discontinuity]
    for frame in frames:
        assert frame.time == pytest.approx(true_time() + step * (frame.index >= marked.index), abs=PATIENCE)


def test_a_picture_that_is_not_live_is_fetched_once():
    with http_server(snapshots()) as host:
        assert numbers(read(f"http://{host}/a.jpg", live=False)[0]) == [0]


def md5(*parts):
    return hashlib.md5(":".join(parts).encode()).hexdigest()


def is_authorised(header, password):
    kind, _, proof = header.partition(" ")
    if kind != "Digest":
        return proof == base64.b64encode(f"admin:{password}".encode()).decode()
    got = parse_keqv_list(parse_http_list(proof))
    secret, request = md5("admin", "camera", password), md5("GET", got["uri"])
    return got["response"] == md5(secret, "once", got["nc"], got["cnonce"], "auth", request)


@pytest.mark.parametrize(
    "challenge", ['Basic realm="camera"', 'Digest realm="camera", nonce="once", qop="auth"']
)
def test_every_poll_gives_its_password_and_headers(challenge, pauses):
    snapshot = snapshots()

    def answer(request, closing):
        if is_authorised(request.headers.get("Authorization", ""), "1#/?@[+ x") and request.headers["X-Site"]:
            return snapshot(request, closing)
        request.send_response(401)
        request.send_header("WWW-Authenticate", challenge)
        return request.end_headers()

    with http_server(answer) as host:
        video = n.video(f"http://admin:1%23%2F%3F@[+ x@{host}/a", options={"headers": "X-Site: 1\r\n"})
        with Graph(picture=video).run("cpu") as run:
            assert numbers(itertools.islice(run, 3)) == [0, 1, 2]
        read(f"http://admin:wrong@{host}/a", "401", reconnect=False)


def test_snapshots_over_https(tmp_path, pauses):
    signer, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    signer.issue_cert("127.0.0.1").configure_cert(tls)
    signer.cert_pem.write_to_path(signers := tmp_path / "signers.pem")
    with http_server(snapshots(), tls) as host:
        read(f"https://{host}/", "certificate .*ca_file", reconnect=False)
        for options in ({"ca_file": signers}, {"tls_verify": 0}):
            with Graph(picture=n.video(f"https://{host}/", options=options)).run("cpu") as run:
                assert np.diff(numbers(itertools.islice(run, 3))).tolist() == [1, 1]


@pytest.mark.parametrize("page", [b"<html>Log in</html>", b"--cut\r\n\r\nbusy", b"", picture(1)[:700]])
def test_an_answer_without_a_picture_is_an_error(page):
    with http_server(lambda request, _: respond(request, page)) as host:
        assert not read(f"http://{host}/", "no video|no whole picture", reconnect=False)[0]


def test_a_run_ends_while_a_poll_is_unanswered():
    asked = []

    def answer(request, closing):
        asked.append(request.path)
        closing.wait() if len(asked) > 1 else respond(request, picture(0))

    with http_server(answer) as host:
        with Graph(picture=n.video(f"http://{host}/", timeout=10 * PATIENCE)).run("cpu") as run:
            next(iter(run))
            wait_until(lambda: len(asked) == 2)
        wait_until(lambda: not readers())
