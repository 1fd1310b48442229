"""Send frames to a graph and read its results, using only socket, msgpack and msgpack-numpy.

    python plain_client.py HOST PORT

With no address, it starts feed_server.py, which runs this client again with the server's address.
"""

import socket
import subprocess
import sys
from pathlib import Path

import msgpack
import msgpack_numpy
import numpy as np


def talk(host, port):
    with socket.create_connection((host, port)) as connection:
        answers = msgpack.Unpacker(connection.makefile("rb", buffering=0), object_hook=msgpack_numpy.decode)
        for left in (20, 60, 100):
            image = np.zeros((240, 320, 3), np.uint8)
            image[50:90, left : left + 30] = 255
            message = {"image": image, "meta": {"formats": {"image": "bgr"}}}
            connection.sendall(msgpack.packb(message, default=msgpack_numpy.encode))
            answer = next(answers)
            meta = answer["meta"]
            if "error" in meta:  # This frame failed, but the connection stays open.
                print(f"frame {meta['index']} failed: {meta['error']}")
            else:
                print(f"frame {meta['index']}: bright from x = {answer['boxes']['x']}")


if len(sys.argv) > 1:
    talk(sys.argv[1], int(sys.argv[2]))
else:
    subprocess.run([sys.executable, Path(__file__).with_name("feed_server.py")], check=True)
