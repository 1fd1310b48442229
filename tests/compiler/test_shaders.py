"""Every shader is valid GLSL ES 3.1 to Khronos's reference compiler. No driver is needed.

`pytest tests/compiler/test_shaders.py -m ""` adds the shaders that tuning could choose, and the benchmarks' at 1080p.
"""

import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from aclflow import backend as api
from aclflow import nodes as n
from tests.support import apply, rotation
from tests.support.environment import missing
from tests.support.kernel_cases import (
    CASES,
    ONLY_ON_CPUS,
    ONLY_WITH_MATRIX_UNITS,
    Case,
    as_if_large,
    batched_steps,
    naming_programs,
    other_ways,
    outcome,
    programs_that_exist,
    within_least_shared_memory,
)
from tests.support.paper import paper

LEAST = api.Target("glsl", max_buffers=8)
ROOMY = replace(LEAST, max_group=1024, shared_bytes=32768, max_buffers=16, item_operations=6000)


@pytest.fixture
def complaints(tmp_path):
    if not shutil.which("glslangValidator"):
        missing("there is no glslangValidator (Debian and Ubuntu: apt install glslang-tools)")

    def validate(sources):
        """The errors, of shaders with no extension at all."""
        paths = [tmp_path / f"{number}.comp" for number in range(len(sources))]
        for path, source in zip(paths, sources, strict=True):
            assert source.startswith("#version 310 es\n")
            path.write_text(source.replace("#ifdef GL_EXT_gpu_shader5", "#if 0"))
        ended = subprocess.run(["glslangValidator", *paths], capture_output=True, text=True)
        assert bool(ended.returncode) == ("ERROR" in ended.stdout)
        return ended.stdout if ended.returncode else ""

    return validate


def test_every_shader_is_valid_and_fits_the_least_shared_memory(complaints):
    backend = paper(LEAST)
    backend.sources.clear()
    with as_if_large(), naming_programs() as programs:
        for case in CASES.values():
            outcome(case, backend.name, strict=True)
        for step in batched_steps(LEAST):
            backend.configure(step)
    assert {
        programs[source] for source in backend.sources
    } == programs_that_exist() - ONLY_ON_CPUS - ONLY_WITH_MATRIX_UNITS
    assert complaints([within_least_shared_memory(source) for source in backend.sources]) == ""


@pytest.mark.parametrize(("node", "size"), [(n.median, 11), (n.box, 255), (n.erode, 255)])
def test_a_large_window_makes_no_long_shader(node, size):
    """Written out, these take a GPU's driver half a minute or more to compile."""
    backend = paper(ROOMY)
    backend.sources.clear()
    apply(lambda s: node(s, size), np.zeros((301, 333), "uint8"), device=backend.name)
    assert max(map(len, backend.sources)) < 40_000


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("void main() { float x = 1; }", "cannot convert"),
        ("void main() { float x = fma(1.0, 2.0, 3.0); }", "extension"),
        ("shared int a[4000];\nshared int b[97];\nvoid main() {}", "array size"),
    ],
)
def test_a_faulty_shader_is_caught(complaints, text, complaint):
    source = f"#version 310 es\nlayout(local_size_x = 1) in;\n{text}\n"
    assert re.search(complaint, complaints([within_least_shared_memory(source)]))


def test_so_is_a_share_of_the_tuned_shaders(complaints):
    backend = paper(LEAST)
    backend.sources.clear()
    with as_if_large():
        for case in rotation.share(CASES.values(), 16):
            for step in other_ways(case, backend.name):
                backend.configure(step)
    assert backend.sources
    assert complaints([within_least_shared_memory(source) for source in backend.sources]) == ""


@pytest.mark.heavy
@pytest.mark.parametrize("target", [LEAST, ROOMY], ids=["least", "roomy"])
def test_so_is_every_tuned_shader_and_every_benchmarks(complaints, target):
    from each_operator import all_cases

    backend = paper(target)
    backend.sources.clear()
    with as_if_large():
        for case in CASES.values():
            for step in other_ways(case, backend.name):
                backend.configure(step)
    for each in all_cases():
        outcome(Case(each.graph, each.inputs(1920, 1080), each.format), backend.name, strict=target is ROOMY)
    sources = map(within_least_shared_memory, backend.sources) if target is LEAST else backend.sources
    assert complaints(list(sources)) == ""
