"""`send` and `receive`, with plain peers and with each other, on loopback and Unix sockets."""

import itertools
import os
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import cv2
import numpy as np
import pytest
import trustme

import aclflow
from aclflow import Graph
from aclflow import nodes as n
from aclflow.io.feeds import receiving
from tests.support import device_stats, finish, noise, same
from tests.support.feeds import Client, address_of, loopback, pack, serving, until

IMAGE = noise((6, 8, 3))
LARGE = noise((512, 1024))
TOKEN = "open-sesame"


@pytest.fixture(autouse=True)
def nothing_leaks():
    def held():
        links = []
        for descriptor in Path("/dev/fd").iterdir():
            with suppress(OSError):
                links.append(str(descriptor.readlink()))
        threads = [
            each for each in threading.enumerate() if each.name.endswith(("send", "receive", "answer"))
        ]
        return {*threads, *(each for each in links if each.startswith("socket"))}

    before = held()
    yield
    until(lambda: held() <= before)


@pytest.fixture
def server():
    with loopback() as listening:
        yield listening


@pytest.fixture
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("s") / "s"  # a socket's path must be short


def inverter(address, send=(), **options):
    image = n.receive(address, listen=True, **options)["image"]
    return Graph(n.send(address, {"out": n.absdiff(n.convert(image, "gray"), 255)}, True, **dict(send)))


def answers_well(client):
    same(client.ask(image=IMAGE[..., 0])["out"], 255 - IMAGE[..., 0])


def dropped(run):
    return sum(stage.dropped for stage in run.stats().stages.values())


@pytest.mark.parametrize("listener", ["receive", "send"])
@pytest.mark.parametrize("scheme", ["tcp", "tls", "unix"])
def test_one_graph_feeds_another(scheme, listener, server, path, contexts):
    listening = {"address": server, "listen": True, "token": TOKEN}
    dialling = {"address": address_of(server, scheme), "token": TOKEN}
    if scheme == "tls":
        listening["tls"], dialling["tls"] = contexts
    elif scheme == "unix":
        listening["address"] = dialling["address"] = f"unix://{path}"
    inward, outward = (
        (listening, dialling) if listener == "receive" else (dialling, {**listening, "min_clients": 1})
    )
    source = n.frames([aclflow.Item(LARGE + i, time=i / 4) for i in range(12)])
    feed = n.receive(**inward, reconnect=False)
    with serving(Graph(n.send(streams={"image": source, "odd": n.every(source, 2)}, **outward))):
        frames, *_ = finish(Graph(image=feed["image"], odd=feed["odd"]))
    assert [(f.source, f.index, f.time, f["odd"] is None) for f in frames] == [
        ("frames", i, i / 4, i % 2 == 1) for i in range(12)
    ]
    assert all(np.array_equal(frame["image"], LARGE + frame.index) for frame in frames)
    assert not path.exists()


def test_frames_arrive_in_pooled_memory_and_compute_there(server, device):
    with (
        Graph(out=n.add(n.receive(server, listen=True)["image"], 1)).run(device) as run,
        Client(server) as client,
    ):
        counts = []
        for level in range(12):
            client.send(image=np.full((256, 512), level, np.uint8))
            assert (next(run)["out"] == level + 1).all()
            counts.append(device_stats(run.stats(), device).allocations)
    assert counts[-1] == counts[-4]


def test_each_client_gets_its_own_answers_and_has_its_own_state(server):
    image = n.receive(server, listen=True)["image"]

    def talk(number):
        with Client(server) as client:
            for step in range(5):
                client.send(image=IMAGE * 0 + 10 * number + step, meta={"source": "cam"})
            client.socket.shutdown(socket.SHUT_WR)
            answers = list(client.messages)
        assert [each["before"].max() - 10 * number for each in answers] == [0, 0, 1, 2, 3]
        assert [each["meta"]["index"] for each in answers] == [0, 1, 2, 3, 4]

    with (
        serving(Graph(n.send(server, {"before": n.previous(image)}, listen=True))),
        ThreadPoolExecutor(8) as pool,
    ):
        list(pool.map(talk, range(16)))


def test_clients_are_sources_and_one_that_returns_starts_afresh(server):
    with Graph(v=n.receive(server, listen=True)["v"]).run("cpu") as run:

        def arrives(client, **meta):
            client.send(v=1, meta=meta)
            return next(run)

        with Client(server) as plain, Client(server) as named, Client(server) as namesake:
            first = arrives(plain)
            assert (first.source, first.time > 1e9) == ("{}:{}".format(*plain.socket.getsockname()), True)
            assert [arrives(each, source="door").source for each in (named, namesake)] == ["door", "door#2"]
        until(lambda: {each.state for each in run.stats().sources.values()} == {"ended"})
        with Client(server) as again:
            frames = [arrives(again, source="door") for _ in range(2)]
        assert [(f.source, f.discontinuity) for f in frames] == [("door", True), ("door", False)]


def test_a_client_of_a_merge_is_answered_even_when_its_results_are_skipped(path):
    merged = n.merge({"net": n.receive(f"unix://{path}", listen=True)["v"], "own": n.frames([1, 2])})
    sink = n.send(f"unix://{path}", {"v": n.when(merged, merged)}, listen=True, arrays="lists")
    with serving(Graph(sink)), Client(path) as client:
        assert [client.ask(v=v)["v"] for v in (7, 0, 8)] == [7, None, 8]


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (b"\x81\xa5image\xc6\xff\xff\xff\xff", "too large"),
        (b"\xc1", "malformed"),
        (pack({"image": IMAGE})[:-1], "cut short"),
        (pack({"image": np.array([1], object)}), "object dtype"),
        (pack({"image": {b"nd": True, b"type": "|u1", b"shape": [9, 9], b"data": b"1"}}), "disagree"),
        (pack({"image": IMAGE, "meta": {"version": 2}}), "version 2"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_message_closes_that_connection_alone(message, reason, server, caplog):
    with serving(inverter(server)), Client(server) as good, Client(server) as bad:
        answers_well(good)
        bad.socket.sendall(pack({"image": IMAGE[..., 0]}) + message)
        if reason == "cut short":
            bad.socket.shutdown(socket.SHUT_WR)
        same(next(bad.messages)["out"], 255 - IMAGE[..., 0])  # the frame before it is still answered
        assert bad.is_closed()
        until(lambda: reason in caplog.text)
        answers_well(good)


def test_a_client_can_send_pictures_as_bytes(server):
    sink = n.send(server, {"out": n.decode(n.receive(server, listen=True)["png"])}, listen=True)
    with serving(Graph(sink)), Client(server) as client:
        same(client.ask(png=cv2.imencode(".png", LARGE)[1].tobytes())["out"], LARGE)


def test_a_4k_float_frame_is_within_the_limit(server):
    header = pack({"v": {b"nd": True, b"type": "<f4", b"shape": [2160, 3840, 4], b"data": b""}})[:-2]
    with Graph(v=n.receive(server, listen=True)["v"]).run("cpu") as run, Client(server) as client:
        client.socket.sendall(header + b"\xc6" + (2160 * 3840 * 16).to_bytes(4))
        row = np.arange(3840 * 4, dtype="<f4")
        for _ in range(2160):
            client.socket.sendall(row)
        same(next(run)["v"][-1], row.reshape(-1, 4))


def test_declared_lengths_take_no_memory_and_hold_nobody_up(server):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    with serving(inverter(server)), ExitStack() as stack:
        before = resident()
        for _ in range(12):
            answers_well(client := stack.enter_context(Client(server)))
            client.socket.sendall(b"\x81\xa5image\xc6" + (200 << 20).to_bytes(4))
        answers_well(stack.enter_context(Client(server)))
        assert resident() - before < 100 << 20


def test_large_messages_take_turns(server, monkeypatch):
    monkeypatch.setattr(receiving, "_LARGE_BYTES", 1000)
    monkeypatch.setattr(receiving, "_LARGE_SLOTS", 1)
    message = pack({"image": LARGE[:8]})
    with (
        serving(inverter(server)),
        Client(server) as first,
        Client(server) as second,
        Client(server) as small,
    ):
        for _ in range(2):
            for client in (first, second):
                client.socket.sendall(message[:-1])
            answers_well(small)
            for client in (first, second):
                client.socket.sendall(message[-1:])
            for client in (first, second):
                same(next(client.messages)["out"], 255 - LARGE[:8])


def test_clients_past_the_limit_are_closed(server, caplog):
    with serving(inverter(server, max_clients=1)):
        with Client(server) as first, Client(server) as second:
            assert second.is_closed()
            answers_well(first)
            first.socket.shutdown(socket.SHUT_WR)
            assert first.is_closed()
        with Client(server) as third:
            answers_well(third)
    assert "max_clients=1" in caplog.text


def test_an_idle_client_is_closed(server, caplog):
    with serving(inverter(server, timeout=0.05)), Client(server) as client:
        assert client.is_closed()
    assert "idle for 0.05 s" in caplog.text


def test_a_client_that_reads_no_answers_is_slowed_alone(path):
    with serving(inverter(path, {"backlog": 1})), Client(path) as greedy, Client(path) as good:
        greedy.socket.settimeout(0.3)
        with pytest.raises(TimeoutError):
            for _ in range(100):
                greedy.send(image=LARGE)
        answers_well(good)


def numbered(count=None):
    source = n.frames(itertools.islice(itertools.count(), count))
    return {"number": source, "ballast": n.map(lambda _: LARGE, source)}


def test_a_slow_subscriber_loses_its_oldest_frames(path):
    gate = threading.Event()
    source = n.frames(number for number in range(61) if number < 60 or gate.wait())
    streams = {"number": source, "ballast": n.map(lambda _: LARGE, source)}
    sink = n.send(f"unix://{path}", streams, listen=True, on_full="drop", backlog=1 << 20, min_clients=1)
    with serving(Graph(sink)) as run, Client(path) as slow:
        until(lambda: run.stats().frames == 60)
        numbers = [next(slow.messages)["number"] for _ in range(60 - dropped(run))]
        gate.set()
    assert len(numbers) <= 10
    assert numbers[-2:] == [58, 59]


def test_a_slow_subscriber_slows_the_graph_and_loses_nothing(path):
    sink = n.send(f"unix://{path}", numbered(30), listen=True, backlog=1 << 20, min_clients=2)
    with serving(Graph(sink)) as run, Client(path) as one, Client(path) as other:
        for number in range(30):
            assert [next(client.messages)["number"] for client in (one, other)] == [number] * 2
            assert run.stats().frames <= number + 10
        assert one.is_closed()


def test_a_subscriber_that_stops_reading_is_closed(path, caplog):
    streams = numbered()
    with serving(Graph(n.send(f"unix://{path}", streams, listen=True, timeout=0.05))), Client(path):
        until(lambda: "read nothing for 0.05 s" in caplog.text)


def test_a_send_listens_from_the_start_and_needs_no_subscriber(path):
    gate = threading.Event()
    source = n.frames(number for number in range(3) if gate.wait())
    with serving(Graph(n.send(f"unix://{path}", {"v": source}, listen=True))), Client(path) as early:
        gate.set()
        assert [each["v"] for each in early.messages] == [0, 1, 2]
    assert len(finish(Graph(n.send("tcp://127.0.0.1:0", numbered(3), listen=True)))[0]) == 3


@pytest.mark.parametrize("peer", ["absent", "stalled"])
def test_a_blocked_send_or_read_does_not_hold_up_the_end(peer, server, path):
    address = address_of(server) if peer == "stalled" else f"unix://{path}"
    with serving(Graph(n.send(address, numbered(), backlog=1))) as run:
        until(lambda: run.stats().frames)
        with serving(Graph(v=n.receive(address)["v"])):
            pass
    with serving(Graph(n.send(f"unix://{path}", numbered(), listen=True, min_clients=1))):
        pass


def test_a_sender_waits_for_its_listener_and_outlives_it(path):
    turns = threading.Semaphore(1)
    source = n.frames(number for number in range(3) if turns.acquire())
    receiver = Graph(v=n.receive(f"unix://{path}", listen=True)["v"])
    with serving(Graph(n.send(f"unix://{path}", {"v": source}))) as sender:
        for number in range(3):
            until(lambda: sender.stats().frames > number)  # noqa: B023
            with receiver.run("cpu") as run:
                assert next(run)["v"] == number
            turns.release()


def test_a_subscriber_outlives_its_publisher(server, caplog):
    with Graph(before=n.previous(n.receive(address_of(server))["v"])).run("cpu") as run:
        frames = []
        for ending in (b"", b"\xc1", b"\x81"):
            with Client(connection=server.accept()[0]) as publisher:
                publisher.socket.sendall(pack({"v": IMAGE + len(frames)}) + ending)
                frames.append(next(run))
        assert [((f["before"] - IMAGE).max(), f.discontinuity) for f in frames] == [
            (0, False),
            (1, True),
            (2, True),
        ]
        until(lambda: "cut short" in caplog.text and "malformed" in caplog.text)
        with Client(connection=server.accept()[0]) as publisher:
            publisher.send(v=IMAGE, meta={"version": 2})
            with pytest.raises(aclflow.SourceError, match="version 2"):
                next(run)


def test_with_no_reconnecting_an_absent_peer_is_an_error(path):
    with pytest.raises(aclflow.SinkError, match=r"send .*no connection to unix://"):
        finish(Graph(n.send(f"unix://{path}", numbered(1), reconnect=False)))
    with pytest.raises(aclflow.SourceError, match=r"receive .*no connection to unix://"):
        finish(Graph(v=n.receive(f"unix://{path}", reconnect=False)["v"]))


def test_only_a_stale_socket_file_is_replaced(path):
    graph, publisher = inverter(f"unix://{path}"), Graph(n.send(f"unix://{path}", numbered(1), listen=True))
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    with serving(graph):
        with pytest.raises(aclflow.SinkError, match="in use"):
            finish(publisher)
        with Client(path) as client:
            answers_well(client)
    path.write_text("precious")
    with pytest.raises(aclflow.SourceError, match="no socket"):
        finish(graph)
    assert path.read_text() == "precious"


def test_a_token_is_required_and_never_shown(server, caplog):
    with serving(inverter(server, token=TOKEN)) as run:
        for opening in (pack({"image": IMAGE}), b"\x81\xa4meta\xc5\xff\xff"):
            with Client(server) as stranger:
                stranger.socket.sendall(opening)
                assert stranger.is_closed()
        with pytest.raises(aclflow.SinkError, match="token is wrong") as refusal:
            finish(Graph(n.send(address_of(server), numbered(1), token=TOKEN + "!")))
        with Client(server) as friend:
            assert friend.ask(meta={"token": TOKEN}) == {"meta": {"version": 1}}
            answers_well(friend)
        assert run.stats().frames <= 1
        assert TOKEN not in f"{caplog.text}{refusal.value}{run.explain()}{run.stats()}"
    assert "did not begin with a token" in caplog.text


def test_a_subscriber_gets_nothing_before_its_token(server):
    sink = n.send(server, {"v": n.frames(range(9))}, listen=True, token=TOKEN, min_clients=1)
    with serving(Graph(sink)), Client(server) as silent, Client(server) as friend:
        friend.send(meta={"token": TOKEN})
        assert [each.get("v") for each in friend.messages] == [None, *range(9)]
        assert silent.is_closed()


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture
def contexts(authority):
    """A server's, which asks for a certificate, and a client's, which has one."""
    pair = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for context in pair:
        authority.issue_cert("127.0.0.1").configure_cert(context)
        authority.configure_trust(context)
        context.verify_mode = ssl.CERT_REQUIRED
    return pair


def test_tls_checks_both_ends(server, authority, contexts):
    trusting, doubting = (ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) for _ in range(2))
    authority.configure_trust(trusting)
    with serving(inverter(server, tls=contexts[0])):
        with pytest.raises(aclflow.SinkError, match="certificate verify failed"):
            finish(Graph(n.send(address_of(server, "tls"), numbered(1), tls=doubting)))
        with pytest.raises(aclflow.SourceError, match="certificate required"):
            finish(Graph(v=n.receive(address_of(server, "tls"), tls=trusting)["v"]))
        secured = contexts[1].wrap_socket(Client(server).socket, server_hostname="127.0.0.1")
        with Client(connection=secured) as client:
            same(client.ask(image=LARGE)["out"], 255 - LARGE)


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "192.0.2.1", "camera.example"])
def test_a_listener_beyond_loopback_needs_a_guard(host, contexts):
    """These graphs are only built, which opens no socket."""
    for build in (n.receive, lambda address, **options: n.send(address, numbered(), **options)):
        with pytest.raises(aclflow.GraphError, match=r"token=.*insecure=True"):
            build(f"tcp://{host}:9000", listen=True)
        with pytest.raises(aclflow.GraphError, match="client certificates"):
            build(f"tls://{host}:9000", listen=True, tls=ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
        build(f"tcp://{host}:9000", listen=True, token=TOKEN)
        build(f"tcp://{host}:9000", listen=True, insecure=True)
        build(f"tls://{host}:9000", listen=True, tls=contexts[0])


HERE = "tcp://127.0.0.1:9000"


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: n.receive("localhost:9000"), "tcp://host:port"),
        (lambda: n.receive("tcp://localhost"), "no address"),
        (lambda: n.receive(f"tcp://{TOKEN}@localhost:1?token={TOKEN}"), "no address"),
        (lambda: n.receive("tcp://localhost:0"), "add listen=True"),
        (lambda: n.receive("tls://localhost:1", listen=True), "needs tls="),
        (lambda: n.receive(HERE, tls=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)), "not be encrypted"),
        (lambda: n.receive(HERE, token=TOKEN.encode()), "printable text"),
        (lambda: n.receive(HERE)["meta"], "cannot name a value"),
        (lambda: Graph(v=n.receive(HERE)), r"feed\['image'\]"),
        (lambda: n.send(HERE, n.pattern()), "dict from names to streams"),
        (lambda: n.send(HERE, numbered(), on_full="spill"), "'block' or 'drop'"),
        (lambda: n.send(HERE, {"v": n.receive(HERE, listen=True)["v"]}), "feed itself"),
        (
            lambda: n.send(HERE, {"v": n.receive(HERE, listen=True)["v"]}, True, token=TOKEN),
            "to that receive",
        ),
    ],
)
def test_wrong_arguments(build, message):
    with pytest.raises(aclflow.GraphError, match=message) as raised:
        build()
    assert TOKEN not in str(raised.value)
