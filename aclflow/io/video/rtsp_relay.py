"""The child process that sends one stream to an RTSP server. It is run as a script, and imports only PyAV.

PyAV holds the GIL while it greets a server, so one that does not answer would stop every thread of the caller.

Standard input has the address on a line, which keeps its password out of the list of processes, and then the
stream as NUT. Standard output gets `ACCEPTED` once the server has accepted the stream, and the reason for a failure.
"""

from __future__ import annotations

import io
import ssl
import sys

import av

ACCEPTED = "accepted\n"
TIMEOUT = 5  # seconds for which a server may take nothing or answer nothing
_QUICK_START = {"probesize": "32", "analyzeduration": "1", "fpsprobesize": "0"}


def relay(pipe: io.FileIO) -> None:
    address = pipe.readline().decode().strip()
    options = {"rtsp_transport": "tcp", "timeout": f"{TIMEOUT}000000", "max_interleave_delta": "1"}
    if address.startswith("rtsps:"):
        options["tls_verify"] = "1"
        if signers := ssl.get_default_verify_paths().cafile:
            options["ca_file"] = signers
    with (
        av.open(pipe, "r", "nut", container_options=_QUICK_START) as source,
        av.open(address, "w", "rtsp", container_options=options) as server,
    ):
        copies = [server.add_stream_from_template(each, opaque=True) for each in source.streams]
        server.start_encoding()
        sys.stdout.buffer.write(ACCEPTED.encode())  # As text, Windows would change its line ending.
        sys.stdout.flush()
        for packet in source.demux():
            if packet.size:
                packet.stream = copies[packet.stream_index]
                server.mux(packet)


if __name__ == "__main__":
    try:
        relay(io.FileIO(0))
    except av.FFmpegError as error:
        sys.stdout.write(error.strerror or "")  # The whole message would quote the address.
        sys.exit(1)
