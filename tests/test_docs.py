"""The docs' snippets run, the reference is current, and every node has its benchmark."""

import inspect
import re

import pytest
from conftest import ROOT
from test_command import python

from aclflow import nodes

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES}
PUBLIC = {name: thing for name, thing in inspect.getmembers(nodes) if name[0] != "_" and callable(thing)}
ON_DEVICES = [name for name, thing in PUBLIC.items() if "device" in inspect.signature(thing).parameters]


@pytest.mark.parametrize("page", [name for name, snippets in SNIPPETS.items() if snippets])
def test_snippets_run(page, tmp_path):
    python(ROOT / "examples" / "make_scene.py", "street.mp4", "5", cwd=tmp_path)
    ended = python("-c", "\n".join(SNIPPETS[page]), cwd=tmp_path)
    assert (ended.returncode, ended.stderr) == (0, "")


def test_the_reference_is_current():
    assert python(ROOT / "docs" / "reference.py").stdout == (ROOT / "docs" / "nodes.md").read_text(), (
        "make reference"
    )


def test_every_device_node_states_its_accuracy_and_has_a_benchmark():
    cases = "".join(path.read_text() for path in (ROOT / "benchmarks" / "cases").glob("*.py"))
    assert [name for name in ON_DEVICES if "Accuracy: " not in PUBLIC[name].__doc__] == []
    operators = set(ON_DEVICES) - {"onnx"}  # whole networks have a benchmark of their own
    assert [name for name in operators if not re.search(rf"\bn\.{name}\b", cases)] == []
