"""Frames between two processes over loopback, beside imagezmq in the same run: python benchmarks/feeds.py --help"""

import argparse
import itertools
import multiprocessing
import socket
import statistics
import time

import imagezmq
import numpy as np
import zmq

import aclflow
from aclflow import Graph
from aclflow import nodes as n

WARM_UP = 16


def pictures(options):
    return np.random.default_rng(0).integers(0, 256, (4, options.height, options.width, 3), np.uint8)


def in_turn(images, options):
    return itertools.islice(itertools.cycle(images), options.frames + 2 * WARM_UP)


def rate(received, options):
    """Frames a second. Those before and after the timing are checked."""
    expected = in_turn(pictures(options), options)

    def check():
        for wanted in itertools.islice(expected, WARM_UP):
            assert np.array_equal(next(received), wanted)

    check()
    began = time.perf_counter()
    for wanted in itertools.islice(expected, options.frames):
        assert next(received)[-1, -1, -1] == wanted[-1, -1, -1]
    elapsed = time.perf_counter() - began
    check()
    return options.frames / elapsed


def send_with_aclflow(address, options):
    images = [aclflow.empty(each.shape, device=options.device) for each in pictures(options)]
    for pinned, picture in zip(images, pictures(options), strict=True):
        pinned[:] = picture
    sink = n.send(address, {"image": n.frames(in_turn(images, options), copy=False)})
    with Graph(sink).run(options.device) as run:
        run.wait()


def receive_with_aclflow(start, options):
    with socket.create_server(("127.0.0.1", 0)) as server:
        with Graph(image=n.receive(server, listen=True)["image"]).run(options.device) as run:
            sender = start(send_with_aclflow, f"tcp://127.0.0.1:{server.getsockname()[1]}")
            speed = rate((frame["image"] for frame in run), options)
        sender.join()
    return speed


def send_with_imagezmq(address, options):
    """Request and reply is imagezmq's mode that loses no frame."""
    with imagezmq.ImageSender(address) as sender:
        for picture in in_turn(pictures(options), options):
            sender.send_image("camera", picture)


def receive_with_imagezmq(start, options):
    def received():
        while True:
            _, image = hub.recv_image(copy=False)
            hub.send_reply()
            yield image

    with imagezmq.ImageHub("tcp://127.0.0.1:*") as hub:
        sender = start(send_with_imagezmq, hub.zmq_socket.getsockopt_string(zmq.LAST_ENDPOINT))
        speed = rate(received(), options)
        sender.join()
    return speed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="whose pooled memory the frames arrive in")
    for name, default in {"width": 1920, "height": 1080, "frames": 600, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    def start(send, address):
        process = multiprocessing.get_context("spawn").Process(
            target=send, args=(address, options), daemon=True
        )
        process.start()
        return process

    peers = {"aclflow": receive_with_aclflow, "imagezmq": receive_with_imagezmq}
    rounds = [
        {name: receive(start, options) for name, receive in peers.items()} for _ in range(options.rounds)
    ]
    for name in peers:
        rates = [each[name] for each in rounds]
        print(f"{name:9} {statistics.median(rates):7.0f} frames/s ({min(rates):.0f} to {max(rates):.0f})")
    print(f"ratio     {statistics.median(each['aclflow'] / each['imagezmq'] for each in rounds):7.2f}")


if __name__ == "__main__":
    main()
