"""A feed's client gets one answer for each of its frames, in order, whatever becomes of the frame."""

import socket
import threading

import cv2
import numpy as np
import pytest

from aclflow import Graph, SinkError
from aclflow import nodes as n
from aclflow.io.feeds.answer_order import AnswerOrder
from tests.support import finish, noise, same
from tests.support.feeds import Client, address_of, loopback, pack, serving, until

GOOD = [noise((6, 8), seed=seed) for seed in range(2)]


@pytest.fixture
def server():
    with loopback() as listening:
        yield listening


def answers_to(server, streams, messages, device="cpu"):
    """Sends all the messages before it reads any answer."""
    with serving(Graph(n.send(server, streams, listen=True)), device), Client(server) as client:
        client.socket.sendall(b"".join(map(pack, messages)))
        client.socket.shutdown(socket.SHUT_WR)
        answers = list(client.messages)
    assert [each["meta"]["index"] for each in answers] == list(range(len(messages)))
    return answers


def failed(answers):
    return ["error" in each["meta"] for each in answers]


BAD = {
    "no 'image'": {"picture": GOOD[0]},
    "only []": {},
    "needs an array": {"image": "text"},
    "does not fit": {"image": np.zeros((2, 2), np.uint8)},
    "crop": {"image": np.zeros((2, 2, 2, 9))},
    "complex": {"image": GOOD[0] * 1j},
    "nv12 needs": {"image": noise((5, 5, 3)), "meta": {"formats": {"image": "nv12"}}},
    "mauve": {"image": GOOD[0], "meta": {"formats": {"image": "mauve"}}},
}


@pytest.mark.parametrize("reason", BAD)
def test_a_bad_frame_is_answered_in_turn_and_state_goes_on(server, reason, device, caplog):
    image = n.receive(server, listen=True)["image"]
    corner = n.crop(image, x=2, y=2, width=4, height=4)
    streams = {"before": n.previous(corner), "held": n.hold(n.every(corner, 100))}
    messages = [{"image": GOOD[0]}, BAD[reason], BAD[reason], {"image": GOOD[1]}]
    answers = answers_to(server, streams, messages, device)
    assert failed(answers) == [False, True, True, False]
    error = answers[2]["meta"]["error"]
    assert reason in error and reason in caplog.text and __file__ not in error
    assert (answers[2]["before"], answers[2]["held"]) == (None, None)
    same(answers[3]["before"], GOOD[0][2:6, 2:6])
    same(answers[3]["held"], GOOD[0][2:6, 2:6])
    assert not any(each["meta"].get("discontinuity") for each in answers)


def test_bytes_that_are_no_picture_are_answered(server):
    good = {"png": cv2.imencode(".png", GOOD[0])[1].tobytes()}
    out = n.decode(n.receive(server, listen=True)["png"], workers=2)
    answers = answers_to(server, {"out": out}, [good, {"png": b"no picture"}, {"png": 3}, good])
    assert failed(answers) == [False, True, True, False]
    same(answers[3]["out"], GOOD[0])


def test_a_function_that_raises_and_a_result_that_cannot_be_sent_are_answered(server):
    out = n.map(lambda v: 1 << (100 // v), n.receive(server, listen=True)["v"])
    answers = answers_to(server, {"out": out}, [{"v": v} for v in (50, 0, 1, 100)])
    assert [each["out"] for each in answers] == [4, None, None, 2]
    assert "ZeroDivisionError" in answers[1]["meta"]["error"]
    assert "cannot write 'out'" in answers[2]["meta"]["error"]


def test_a_frame_that_fails_in_another_branch_is_answered_once(server):
    v = n.receive(server, listen=True)["v"]
    graph = Graph(n.send(server, {"v": v}, listen=True), inverse=n.map(lambda each: 1 / each, v))
    with serving(graph), Client(server) as client:
        assert [client.ask(v=v)["meta"]["index"] for v in (1, 0, 0, 2)] == [0, 1, 2, 3]


def test_a_frame_over_the_memory_limit_is_answered(server):
    out = n.gaussian(n.receive(server, listen=True)["image"])
    with Graph(n.send(server, {"out": out}, listen=True)).run("cpu", memory_limit=1 << 20) as run:
        (thread := threading.Thread(target=run.wait)).start()
        with Client(server) as client:
            answers = [client.ask(image=each) for each in (GOOD[0], noise((1500, 1500)), GOOD[1])]
    thread.join()
    assert failed(answers) == [False, True, False]


def test_a_failed_frame_that_restarted_the_state_passes_on_its_mark(server):
    def narrow(picture):
        assert picture.shape[1] == 8
        return picture

    before = n.map(narrow, n.previous(n.receive(server, listen=True)["image"]))
    marked = {"meta": {"discontinuity": True}}
    messages = [{"image": GOOD[0]}, {"image": noise((6, 9))}, {"image": GOOD[1]}, marked | {"other": 1}]
    answers = answers_to(server, {"before": before}, [*messages, {"image": GOOD[0]}])
    assert [each["meta"].get("discontinuity") for each in answers] == [None, None, True, None, True]
    same(answers[2]["before"], GOOD[1])
    same(answers[4]["before"], GOOD[0])


def test_frames_that_a_live_source_drops_are_answered_in_turn(server):
    gate = threading.Event()
    out = n.map(lambda v: gate.wait(60) and v, n.receive(server, listen=True, live=True)["v"])
    with serving(Graph(n.send(server, {"v": out}, listen=True))) as run, Client(server) as client:
        for number in range(30):
            client.send(v=number, meta={"source": "abc"[number % 3], "index": number})
        until(lambda: run.stats().dropped >= 20)
        gate.set()
        answers = [next(client.messages) for _ in range(30)]
        assert sum(failed(answers)) == run.stats().dropped
    assert [each["meta"]["index"] for each in answers] == list(range(30))
    assert [each["v"] for each in answers] == [None if bad else k for k, bad in enumerate(failed(answers))]


def test_an_answer_that_a_full_backlog_drops_leaves_an_error_in_its_place(server):
    large = n.map(lambda _: np.zeros((1024, 1024), np.uint8), n.receive(server, listen=True)["v"])
    sink = n.send(server, {"large": large}, listen=True, on_full="drop", backlog=1)
    with serving(Graph(sink)) as run, Client(server) as client:
        client.socket.sendall(pack({"v": 1}) * 60)
        until(lambda: run.stats().frames == 60)
        answers = [next(client.messages) for _ in range(60)]
    assert [each["meta"]["index"] for each in answers] == list(range(60))
    assert 0 < sum(failed(answers)) == sum(stage.dropped for stage in run.stats().stages.values())


def test_a_client_that_waits_for_its_answer_is_not_idle(server, caplog):
    gate = threading.Event()
    out = n.map(lambda v: gate.wait(60) and v, n.receive(server, listen=True, timeout=1)["v"])
    with serving(Graph(n.send(server, {"v": out}, listen=True))), Client(server) as client:
        client.send(v=1)
        with Client(server) as idle:
            assert idle.is_closed()
        assert caplog.text.count("idle for 1 s") <= 1
        gate.set()
        assert [next(client.messages)["v"], client.ask(v=2)["v"]] == [1, 2]


def test_the_leader_of_a_sync_is_answered(server):
    v, _ = n.sync(n.receive(server, listen=True)["v"], n.frames([]))
    assert failed(answers_to(server, {"v": v}, [{"v": 1}, {"w": 2}, {"v": 3}])) == [False, True, False]


def test_a_sink_that_breaks_still_ends_the_run(server, tmp_path):
    v = n.receive(server, listen=True)["v"]
    graph = Graph(
        n.send(server, {"v": v}, listen=True), n.record(tmp_path / "r", {"v": n.map(lambda _: object(), v)})
    )
    with pytest.raises(SinkError), graph.run("cpu") as run, Client(server) as client:
        client.send(v=1)
        run.wait()


def test_receive_and_replay_take_an_error_for_a_skipped_frame(server, tmp_path, caplog):
    def failing(v):
        raise ValueError("é" * 1000)

    answers = answers_to(server, {"v": n.map(failing, n.receive(server, listen=True)["v"])}, [{"v": 1}])
    assert len(answers[0]["meta"]["error"]) == 256  # the most that any reader of version 1 takes
    (path := tmp_path / "answers").write_bytes(pack(answers[0]) + pack({"v": 2}))
    caplog.clear()
    assert [frame["v"] for frame in finish(Graph(v=n.replay(path)["v"]))[0]] == [None, 2]
    with Graph(v=n.receive(address_of(server))["v"]).run("cpu") as run:
        server.settimeout(30)
        with Client(connection=server.accept()[0]) as publisher:
            publisher.socket.sendall(path.read_bytes())
            assert [next(run)["v"], next(run)["v"]] == [None, 2]
    assert caplog.text.count("could not process it") == 2


def test_answers_are_released_once_and_in_turn():
    order = AnswerOrder()
    released = [order.put(*each) for each in [(1, "b"), (1, "x"), (0, "a"), (0, "y"), (2, "c")]]
    assert (released, len(order)) == ([[], [], ["a", "b"], [], ["c"]], 0)
