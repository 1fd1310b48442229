"""The command sends its picture to an RTSP server."""

import subprocess
import sys
from contextlib import suppress

import av

from tests.support.cameras import RtspCamera, wait_until


def test_output_takes_an_address_and_hides_its_password(tmp_path):
    camera, shapes = RtspCamera(tmp_path), []
    output = camera.server.address("edges")
    words = ["-m", "aclflow", "run", "edges", camera.address, "--device", "cpu", "--output", output]

    def is_playing():
        with (
            suppress(av.FFmpegError),
            av.open(output, options={"rtsp_transport": "tcp"}, timeout=10) as stream,
        ):
            shapes.append(next(stream.decode(video=0)).to_ndarray(format="gray").shape)
        return bool(shapes)

    camera.start()
    with subprocess.Popen(
        [sys.executable, *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as child:
        try:
            wait_until(is_playing)
        finally:
            child.terminate()
            said = child.communicate()[0].decode()
            camera.kill()
    assert (shapes, child.returncode) == ([(48, 64)], 0)
    assert "frames in" in said and "hunter2" not in said
