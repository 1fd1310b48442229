"""`publish`, against Mosquitto and an HTTP server on loopback."""

import base64
import itertools
import json
import queue
import signal
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager

import pytest
import trustme
from local_rtsp import free_port

import aclflow
from aclflow import Graph, GraphError, Item, SinkError
from aclflow import nodes as n
from aclflow.io.events import http, mqtt, outbox
from tests.support import finish
from tests.support.brokers import Mosquitto, webhook
from tests.support.cameras import PATIENCE, wait_until

SECRET = "hunter2"


@pytest.fixture(autouse=True)
def retries_soon_and_waits_long(monkeypatch):
    monkeypatch.setattr(outbox, "_HEALTHY_SECONDS", PATIENCE)
    monkeypatch.setattr(outbox, "_FINAL_SECONDS", PATIENCE)
    monkeypatch.setattr(outbox, "_FIRST_BACKOFF", 0.002)
    monkeypatch.setattr(outbox, "_LONGEST_BACKOFF", 0.01)


@pytest.fixture
def gives_up_soon(monkeypatch):
    monkeypatch.setattr(outbox, "_FINAL_SECONDS", 0.3)
    monkeypatch.setattr(outbox, "_HEALTHY_SECONDS", 0.1)


def dropped_in(stats):
    [stage] = [each for name, each in stats.stages.items() if name.endswith("publish")][-1:]
    return stage.dropped


def sent(address, values, **options):
    """Publishes the values of a source that loses nothing, and returns how many were dropped."""
    return dropped_in(finish(Graph(n.publish(address, {"v": n.frames(values)}, **options)))[1])


def values_in(received):
    return [each.line["v"] for each in received]


@contextmanager
def feeding(address, *, live=True, ends=False, **options):
    """Yields a run, and a function that passes values through it one by one.

    The run is stopped afterwards, unless its source `ends`.
    """
    arrivals = queue.Queue()

    class Camera(aclflow.Source):
        def read(self, context):
            context.on_stop(lambda: arrivals.put(None))
            return iter(arrivals.get, None)

    def feed(values):
        for value in values:
            arrivals.put(Item(value))
            next(run)

    with Graph(n.publish(address, {"v": n.read(Camera, live=live)}, **options)).run("cpu") as run:
        yield run, feed
        if ends:
            arrivals.put(None)
            run.wait()


def test_a_message_is_a_line_of_results(tmp_path):
    numbers = n.merge({"door": n.frames(range(4)), "yard": n.frames(range(2))})
    values = {
        "odd": n.when(n.map(lambda v: v % 2, numbers), numbers),
        "raw": n.when(numbers, n.map(bytes, numbers)),
    }
    with Mosquitto(tmp_path) as broker, webhook() as (port, posted):
        received = broker.subscribe()
        finish(
            Graph(
                n.publish(f"mqtt://127.0.0.1:{broker.port}/site/{{source}}", values),
                n.publish(f"http://127.0.0.1:{port}/{{source}}?kind={{name}}", values),
                n.write_jsonl(tmp_path / "lines.jsonl", values),
            )
        )
        wait_until(lambda: len(received) == 4)
    lines = [json.loads(each) for each in (tmp_path / "lines.jsonl").read_text().splitlines()]
    assert [each.line for each in received] == lines
    door = [(m.line["odd"], m.line["raw"]) for m in received if m.target == "site/door"]
    assert door == [(1, "AA=="), (None, "AAA="), (3, "AAAA")]
    assert {m.headers["qos"] for m in received} == {1}
    assert [(m.target, list(m.line)[3:]) for m in posted if m.line["source"] == "yard"] == [
        ("/yard?kind=odd", ["odd"]),
        ("/yard?kind=raw", ["raw"]),
    ]
    assert posted[0].headers["Content-Type"] == "application/json"


def test_a_source_name_stays_within_one_level(tmp_path):
    names = {"a/+/#": "a____", "..": "__", "../x?y&z": "_._x_y_z", "$SYS": "_SYS", "двор 1.2": "двор 1.2"}
    values = {"v": n.merge({name: n.frames([1]) for name in names})}
    with Mosquitto(tmp_path) as broker, webhook() as (port, posted):
        received = broker.subscribe()
        addresses = f"mqtt://127.0.0.1:{broker.port}/{{source}}/x", f"http://127.0.0.1:{port}/{{source}}/x"
        finish(Graph(*(n.publish(each, values) for each in addresses)))
        wait_until(lambda: len(received) == len(names))
    assert {m.line["source"]: m.target for m in received} == {k: f"{v}/x" for k, v in names.items()}
    names["двор 1.2"] = "%D0%B4%D0%B2%D0%BE%D1%80%201.2"
    assert {m.line["source"]: m.target for m in posted} == {k: f"/{v}/x" for k, v in names.items()}


@pytest.mark.parametrize("qos", [0, 1, 2])
def test_a_fast_file_loses_nothing(tmp_path, qos):
    with Mosquitto(tmp_path) as broker:
        received, address = broker.subscribe(), f"mqtt://127.0.0.1:{broker.port}/t"
        assert sent(address, range(300), qos=qos, retain=True, queue_messages=30) == 0
        wait_until(lambda: len(received) == 300)
        assert values_in(received) == list(range(300)) and received[0].headers["qos"] == qos
        late = broker.subscribe()
        wait_until(lambda: late)
        assert values_in(late) == [299] and late[0].headers["retain"]


def test_a_file_waits_for_a_slow_server(monkeypatch, caplog):
    monkeypatch.setattr("aclflow.runtime.stages.sink._WARNING_SECONDS", 0)
    with webhook(lambda _, closing: closing.wait(0.003) or 200) as (port, received):
        assert sent(f"http://127.0.0.1:{port}", range(40), queue_messages=2) == 0
    assert values_in(received) == list(range(40)) and not caplog.text


def test_messages_outlast_a_broker_that_is_absent_frozen_or_restarted(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(mqtt, "TIMEOUT_SECONDS", 0.2)

    def has_all(count):
        return list(dict.fromkeys(values_in(received))) == list(range(count))

    with Mosquitto(tmp_path) as broker:
        received = broker.subscribe()
        broker.stop()
        with feeding(f"mqtt://127.0.0.1:{broker.port}/t", ends=True) as (run, feed):
            feed(range(30))
            wait_until(lambda: "Connection refused" in caplog.text)
            broker.start()
            wait_until(lambda: has_all(30))
            broker.signal(signal.SIGSTOP)
            feed(range(30, 60))
            broker.signal(signal.SIGCONT)
            wait_until(lambda: has_all(60))
            broker.stop()
            feed(range(60, 90))
            broker.start()
            wait_until(lambda: has_all(90))
    assert dropped_in(run.stats()) == 0
    assert [each.message.split()[3] for each in caplog.records] == ["failed,", "works"]


@pytest.mark.parametrize("limit", [{"queue_messages": 5}, {"queue_bytes": 5500}])
def test_a_full_queue_drops_its_oldest_and_counts_them(limit, caplog):
    port, texts = free_port(), [f"{number:1000}" for number in range(50)]
    with feeding(f"http://127.0.0.1:{port}/", **limit) as (run, feed):
        feed(texts)
        wait_until(lambda: dropped_in(run.stats()) == 45)
        with webhook(port=port) as (_, received):
            wait_until(lambda: len(received) == 5)
    assert values_in(received)[1:] == texts[-4:]  # One may have been on its way whenever room was needed.
    assert len(caplog.records) <= 4


@pytest.mark.parametrize("live", [True, False])
def test_a_server_that_hangs_does_not_stall_the_graph(live, gives_up_soon, caplog):
    with webhook(lambda _, closing: closing.wait() and 200) as (port, received):
        with feeding(f"http://127.0.0.1:{port}/", live=live, queue_messages=3) as (run, feed):
            feed(range(100))
            wait_until(lambda: received)
        wait_until(lambda: "aclflow publish" not in [each.name for each in threading.enumerate()])
    assert dropped_in(run.stats()) == 100 and "ended with 100 messages dropped" in caplog.text
    assert "blocked" not in caplog.text


def test_a_frozen_broker_is_given_up_at_the_end(tmp_path, gives_up_soon):
    with Mosquitto(tmp_path) as broker:
        broker.signal(signal.SIGSTOP)
        assert sent(f"mqtt://127.0.0.1:{broker.port}/t", range(50), queue_messages=30) == 50


def test_a_request_that_gets_no_answer_is_sent_again(monkeypatch):
    monkeypatch.setattr(http, "TIMEOUT_SECONDS", 0.3)
    calls = itertools.count()
    with webhook(lambda _, closing: 200 if next(calls) else closing.wait() and 200) as (port, received):
        assert sent(f"http://127.0.0.1:{port}/", [1, 2]) == 0
    assert values_in(received)[:2] == [1, 1] and 2 in values_in(received)


def test_what_each_status_does(caplog):
    with webhook() as (elsewhere, redirected):
        answers = {
            "flaky": iter([500, 429, 200]),
            "down": iter([503] * 25 + [200]),
            "refused": itertools.repeat(400),
            "moved": itertools.repeat((307, {"Location": f"http://127.0.0.1:{elsewhere}/"})),
            "fatal": itertools.repeat(500),
            "closing": iter([(200, {"Connection": "close"})]),
            "fine": iter([201]),
        }
        with webhook(lambda line, _: next(answers[line["v"]])) as (port, received):
            assert sent(f"http://me:{SECRET}@127.0.0.1:{port}/", list(answers)) == 3
    counts = [(value, len(list(group))) for value, group in itertools.groupby(values_in(received))]
    assert counts == list(zip(answers, [3, 26, 1, 1, 20, 1, 1], strict=True))
    assert not redirected and "400 Bad Request" in caplog.text and "redirects are not followed" in caplog.text


def test_a_message_that_can_never_be_delivered_holds_up_no_other(tmp_path, caplog):
    (tmp_path / "acl").write_text("topic write open\n")
    with Mosquitto(
        tmp_path, "allow_anonymous true", f"acl_file {tmp_path}/acl", "max_packet_size 500"
    ) as broker:
        received, address = broker.subscribe(), f"mqtt://127.0.0.1:{broker.port}"
        assert sent(f"{address}/open", ["a", "b" * 1000, "c" * 3000, "d"], queue_bytes=2000) == 2
        assert sent(f"{address}/closed", ["e"]) == 1
        wait_until(lambda: len(received) == 2)
    assert values_in(received) == ["a", "d"] and "Not authorized" in caplog.text


def test_a_broker_without_mqtt_5_is_spoken_to_in_3_1_1():
    versions = []

    def serve():
        while 4 not in versions:
            with listener.accept()[0] as connection:
                versions.append(connection.recv(1000)[8])
                connection.sendall(bytes([0x20, 2, 0, versions[-1] != 4]))
                if versions[-1] == 4:
                    connection.sendall(b"\x40\x02" + connection.recv(1000)[5:7])
                connection.recv(1000)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=serve, daemon=True)).start()
        assert sent(f"mqtt://127.0.0.1:{listener.getsockname()[1]}/t", [1]) == 0
        thread.join()
    assert versions == [5, 4]


def test_tls_is_verified_and_credentials_are_sent(tmp_path, request, caplog):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate, ca_file, pem = (
        authority.issue_cert("127.0.0.1"),
        tmp_path / "ca.pem",
        tmp_path / "server.pem",
    )
    certificate.configure_cert(context)
    certificate.private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(ca_file)
    broker = Mosquitto(tmp_path, f"certfile {pem}", f"keyfile {pem}", f"password_file {tmp_path}/users")
    subprocess.run(["mosquitto_passwd", "-b", "-c", tmp_path / "users", "me", f"{SECRET}/é"], check=True)

    def is_refused(address, **options):
        failures = caplog.text.count("tried again")
        with feeding(address, **options) as (run, feed):
            feed([3])
            wait_until(lambda: caplog.text.count("tried again") > failures)
        return dropped_in(run.stats()) == 1

    with broker, webhook(tls=context) as (port, posted):
        received = broker.subscribe()
        addresses = (
            f"mqtts://me:{SECRET}%2Fé@127.0.0.1:{broker.port}/t",
            f"https://me:{SECRET}%2Fé@127.0.0.1:{port}",
        )
        for address in addresses:
            assert sent(address, [1, "2" * 200_000], ca_file=ca_file) == 0
        request.getfixturevalue("gives_up_soon")
        for address in addresses:
            assert is_refused(address)
            assert is_refused(address.replace("127.0.0.1", "localhost"), ca_file=ca_file)
        assert is_refused(addresses[0], ca_file=ca_file, password=f"not {SECRET}")
        wait_until(lambda: len(received) == 2)
    assert values_in(received) == values_in(posted) == [1, "2" * 200_000]
    assert (
        posted[0].headers["Authorization"] == "Basic " + base64.b64encode(f"me:{SECRET}/é".encode()).decode()
    )
    assert caplog.text.count("tried again: its certificate is not trusted") == 4
    assert "refused the connection (Not authorized)" in caplog.text and SECRET not in caplog.text
    with pytest.raises(SinkError, match="cannot use ca_file"):
        sent(addresses[0], [1], ca_file=tmp_path / "users")


def test_no_secret_is_shown(caplog):
    caplog.set_level("DEBUG")
    with webhook(lambda *_: 403) as (port, received):
        address = f"http://127.0.0.1:{port}/hooks/{SECRET}?key={SECRET}"
        sink = n.publish(
            address, {"v": n.frames([1])}, username="me", password=SECRET, headers={"X-Key": SECRET}
        )
        with Graph(sink).run("cpu") as run:
            run.wait()
            shown = [run.stats(), run.plan(), run.explain(), sink, sink.options, sink.operation]
    assert received[0].headers["X-Key"] == SECRET and received[0].target.count(SECRET) == 2
    assert "403 Forbidden" in caplog.text and SECRET not in caplog.text + repr(shown)


@pytest.mark.parametrize(
    ("address", "options", "problem"),
    [
        (f"ftp://127.0.0.1/{SECRET}", {}, "mqtt, mqtts, http or https"),
        ("mqtt://127.0.0.1", {}, "end in a topic"),
        ("mqtt://127.0.0.1/a/#", {}, r"no \+ or #"),
        ("mqtt://127.0.0.1/%2B", {}, r"no \+ or #"),
        ("mqtt://127.0.0.1/a?qos=2", {}, "no query"),
        (f"mqtt://me:{SECRET}/1@127.0.0.1/a", {}, "%2F"),
        (f"http://127.0.0.1:{SECRET}/", {}, "port from 1"),
        ("http://{source}/", {}, "no field"),
        ("http://127.0.0.1/{camera}", {}, "only fields"),
        ("http://127.0.0.1/\r\n", {}, "printable"),
        ("http://127.0.0.1/", {"headers": {"X": f"{SECRET}\n"}}, "one line"),
        ("http://127.0.0.1/", {"headers": {f"X: {SECRET}": ""}}, "no colon"),
        ("http://127.0.0.1/", {"password": SECRET}, "username="),
        ("http://127.0.0.1/", {"retain": True}, "for MQTT"),
        ("http://127.0.0.1/", {"ca_file": "ca.pem"}, "use https"),
        ("mqtt://127.0.0.1/a", {"qos": 3}, "from 0 to 2"),
    ],
)
def test_bad_arguments_are_refused_without_quoting_secrets(address, options, problem):
    with pytest.raises(GraphError, match=problem) as raised:
        n.publish(address, {"v": n.frames([1])}, **options)
    assert SECRET not in str(raised.value)
