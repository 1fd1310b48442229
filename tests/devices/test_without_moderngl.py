"""The plain install on Arm Linux, which has no moderngl."""

import pytest

from tests.cli.test_command import python
from tests.support.environment import require


def without_moderngl(script):
    return python("-c", f"import sys; sys.modules['moderngl'] = None\n{script}")


@pytest.mark.parametrize("device", ["cpu", "cl", "auto"])
def test_the_other_devices_work_and_nothing_is_printed(device):
    require("cl")
    ended = without_moderngl(
        "import numpy as np\n"
        "from aclflow import Graph, nodes as n\n"
        "graph = Graph(out=n.add(n.input('image'), 1))\n"
        f"print(graph.apply(device={device!r}, strict=True, image=np.ones((2, 2), 'uint8'))['out'].sum())"
    )
    assert (ended.stdout, ended.stderr) == ("8\n", "")


@pytest.mark.parametrize("words", ["devices", "run edges --device gles", "run edges --device gles:1"])
def test_the_command_names_the_extra_and_does_not_blame_the_driver(words):
    ended = without_moderngl(f"from aclflow.cli import main; sys.argv[1:] = {words.split()}; main()")
    [line] = [line for line in (ended.stdout + ended.stderr).splitlines() if "gles" in line]
    assert 'moderngl is not installed; add the `gles` extra, as in `pip install ".[gles]"`' in line
    assert "driver" not in line
    assert (ended.returncode == 0) == (words == "devices")
