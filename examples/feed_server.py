"""Answer each client with boxes around the bright areas in its frames: python feed_server.py PORT

A frame that cannot be processed is answered with an error.
With no port, it picks a free port, runs plain_client.py against it, and exits.
"""

import socket
import subprocess
import sys
from pathlib import Path

from aclflow import Graph
from aclflow import nodes as n


def server(address, **options):
    image = n.receive(address, listen=True, **options)["image"]
    boxes = n.blobs(n.threshold(n.convert(image, "gray"), 128))
    return Graph(n.send(address, {"boxes": boxes}, listen=True))


if sys.argv[1:]:
    with server(f"tcp://127.0.0.1:{sys.argv[1]}").run() as run:
        run.wait()
else:
    with socket.create_server(("127.0.0.1", 0)) as listening:
        client = [
            sys.executable,
            Path(__file__).with_name("plain_client.py"),
            *map(str, listening.getsockname()),
        ]
        with server(listening, reconnect=False).run() as run, subprocess.Popen(client):
            run.wait()
