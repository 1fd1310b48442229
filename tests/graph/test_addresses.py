"""The secrets in an address are shown nowhere."""

import itertools
import json
import logging
import re
from functools import partial

import av.logging
import pytest

from aclflow import Graph, GraphError, Param
from aclflow import nodes as n
from aclflow.cli.sources import open_sources
from aclflow.graph.errors import redact
from aclflow.io.locations import locate_address
from tests.io.video.test_http_cameras import snapshots
from tests.io.video.test_odd_files import read
from tests.support.cameras import http_server, respond


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("/a.cgi?loginuse=admin&loginpas=x&channel=1", "/a.cgi?loginuse=***&loginpas=***&channel=1"),
        ("/cam/realmonitor?Channel=2&subtype=0", "/cam/realmonitor?Channel=2&subtype=0"),
        ("/a?usr=a;psw=x;fps=5", "/a?usr=***;psw=***;fps=5"),
        ("/a;jsessionid=x;channel=1", "/a;jsessionid=***;channel=1"),
        ("/user=admin&password=x&channel=1&stream=0.sdp?", "/user=***&password=***&channel=1&stream=0.sdp?"),
        (
            "/user=admin_password=x_y/z_channel=1_stream=0.sdp",
            "/user=***_password=***_channel=1_stream=0.sdp",
        ),
        ("/user=admin_password=_channel=1", "/user=***_password=***_channel=1"),
        ("/channel=1_pw=x", "/channel=***"),
        ("/a?token", "/a?***"),
        ("/a?dG9rZW4=&dG9rZQ==", "/a?***&***"),
        ("/a?pwd=x&y", "/a?pwd=***&***"),
        ("/a?pwd=x#y&channel=1", "/a?pwd=***#***"),
        ("/a?pwd=x@y'z \"w)&channel=1", "/a?pwd=***&channel=1"),
        ("/a#token", "/a#***"),
        ("/a?src=rtsp://admin:x@camera/", "/a?src=***"),
        ("/@site/Streaming/Channels/101", None),
    ],
)
def test_only_harmless_values_are_shown(address, shown):
    host = "http://127.0.0.1" + (":81" if shown else "")
    address, shown = host + address, host + (shown or address)
    assert locate_address(address).label == shown
    assert redact(f"cannot read {address!r}: no").replace('"', "'") == f"cannot read '{shown}': no"
    for text in (shown, f"{shown}#2", f"at {shown}, (and {shown})."):
        assert redact(text) == text


def test_no_part_of_a_password_with_punctuation_is_shown_or_taken_for_the_host():
    for pieces in itertools.product(["777", "QQ", "#", "?", "/", "@", ":", "="], repeat=4):
        password = "".join(pieces)
        address = f"rtsp://admin:{password}@127.0.0.1:554/live"
        try:
            location = locate_address(address)
            shown = location.shown
            assert "#" not in password
            assert not set(password) & set("/?") or "%2F" in location.advice
        except GraphError as error:
            shown = str(error)
            assert set(password) & set("#/?") and "%23" in shown and error.__context__ is None
        assert not re.search("777|QQ", shown + redact(f"at {address} and {address!r}")), password


@pytest.mark.parametrize("password", ["123#45", "123/45", "123?45", "#45", "a@b#45"])
def test_a_bare_number_sign_in_a_password_is_refused_with_its_cure(password):
    with pytest.raises(GraphError, match=r"'rtsp://admin:\*\*\*@127.0.0.1/a' .*# in a password as %23"):
        n.video(f"rtsp://admin:{password}@127.0.0.1/a")


def test_a_bare_number_sign_in_a_field_is_named_when_the_camera_refuses():
    with http_server(lambda request, _: request.send_error(403)) as host:
        read(f"http://{host}/a?pwd=123#45", r"pwd=\*\*\*#\*\*\*'.*403.*%23", reconnect=False)


def test_an_address_without_its_scheme_or_its_host_is_hidden_too():
    read("127.0.0.1/a.cgi?psw=hunter2", r"'127.0.0.1/a.cgi\?psw=\*\*\*'")
    with pytest.raises(GraphError, match=r"'rtsp://admin:\*\*\*' is not"):
        n.video("rtsp://admin:hunter2")


def test_cameras_that_differ_only_in_secrets_have_their_own_names_and_show_none(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    asked, snapshot = set(), snapshots()

    def answer(request, closing):
        asked.add(request.path)
        respond(request, b"no") if "hunter3" in request.path else snapshot(request, closing)

    av.logging.set_level(av.logging.DEBUG)
    try:
        with http_server(answer) as host:
            paths = [f"/pw=hunter{each}/a?loginpas=hunter{each}&channel=1" for each in (1, 2, 3)]
            video = open_sources([f"http://{host}{path}" for path in paths])
            sinks = (
                n.write_video(video, tmp_path / "{source}.mkv"),
                n.write_jsonl(tmp_path / "r", {"t": n.time(video)}),
            )
            with Graph(*sinks, picture=video).run("cpu", trace=tmp_path / "trace.json") as run:
                seen = set()
                for frame in run:
                    if frame.index:  # so it has been polled
                        seen.add(frame.source)
                    if len(seen) == 2 and "trying again" in caplog.text:
                        break
                shown = f"{run.stats()} {run.explain()} {frame!r} {video!r} {seen}"
    finally:
        av.logging.set_level(None)
    assert asked == set(paths) and len({redact(name) for name in run.stats().sources}) == 3
    assert {json.loads(line)["source"] for line in (tmp_path / "r").read_text().splitlines()} == seen
    assert len(list(tmp_path.glob("*.mkv"))) == 2
    files = [(tmp_path / name).read_text() for name in ("r", "trace.json")]
    assert "hunter" not in f"{shown} {caplog.text} {files} {list(tmp_path.iterdir())}"


def test_a_source_that_is_named_by_its_address_shows_no_secret(tmp_path):
    names = [f"rtsp://admin:hunter{each}@camera/a" for each in (1, 2, 3)]
    shown = [f"rtsp://admin:***@camera/a{number}" for number in ("", "#2", "#3")]
    level, small = Param(1), partial(n.pattern, width=64, height=48)
    cameras = n.merge({name: small() for name in names[:2]})
    levels = n.map(lambda _, value: value, cameras, level)
    with Graph(n.write_jsonl(tmp_path / "r", {"level": levels}), level=levels).run("cpu") as run:
        run.add_source(names[2], small())
        run.set({level: 7}, source=names[1])
        assert next(frame.source for frame in run if frame["level"] == 7) == shown[1]
        next(frame for frame in run if frame.source == shown[2])
        assert list(run.stats().sources) == shown
        assert "hunter" not in run.explain() + repr(run.plan())
        run.remove_source(names[0])
        run.remove_source(shown[2])
        assert list(run.stats().sources) == shown[1:2]
    assert "hunter" not in (tmp_path / "r").read_text()
