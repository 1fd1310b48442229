"""The short names under which the live page shows its cameras."""

import pytest

from aclflow.observe.page.names import real_names, short_names


@pytest.mark.parametrize(
    "wanted",
    [
        {"rtsp://admin:***@127.0.0.1:18554/cam1": "cam1", "rtsp://admin:***@127.0.0.1:18554/cam2": "cam2"},
        {
            "rtsp://u:***@10.0.0.1/Streaming/101": "10.0.0.1",
            "rtsp://u:***@10.0.0.2/Streaming/101": "10.0.0.2",
        },
        {"rtsp://a/live/101": "a/…/101", "rtsp://a/live/201": "a/…/201", "rtsp://b/live/101": "b/…/101"},
        {"rtsp://nvr/cam?channel=1&sub=0": "channel=1", "rtsp://nvr/cam?channel=2&sub=0": "channel=2"},
        {"rtsp://nvr/cam": "cam", "rtsp://nvr/cam/small": "small", "gate": "gate", "in/out": "in/out"},
        {"/videos/may/a.mp4": "a.mp4", "/videos/may/b.mp4": "b.mp4", "rtsp://u@gate/1": "gate/1"},
        {"rtsp://a@gate/1": "rtsp://a@gate/1", "rtsp://b@gate/1": "rtsp://b@gate/1"},
        {"rtsp://nvr/gate": "rtsp://nvr/gate", "rtsp://nvr/yard": "yard", "gate": "gate"},
        {"file://": "file://", "": ""},
    ],
)
def test_the_part_that_differs_is_kept(wanted):
    assert short_names(list(wanted)) == wanted


def test_a_camera_never_takes_the_displayed_name_of_one_that_has_just_gone():
    first, second, third = (f"rtsp://u:{password}@nvr/live" for password in "abc")
    before = real_names([first, second], {})
    assert before == {"rtsp://u:***@nvr/live": first, "rtsp://u:***@nvr/live #2": second}
    after = real_names([second, third], before)
    assert after == {"rtsp://u:***@nvr/live #2": second, "rtsp://u:***@nvr/live #3": third}
