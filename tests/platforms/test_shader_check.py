"""The check with Mesa's compilers covers every built-in pipeline, and fails when it should."""

import pytest

from aclflow import pipelines
from aclflow.devices.gles.limits import target_of
from tests.devices.test_few_registers import LIMITS
from tests.platforms import shaders
from tests.platforms.shader_sources import PIPELINES, Shader, collect, users
from tests.platforms.tools import CheckError

V3D = "SHADER-DB: MESA_SHADER_COMPUTE shader: 35 inst, 2 threads, 66 max-temps, {} spills:fills, 0 sfu-stalls"
HEAD = "#version 310 es\nlayout(local_size_x = 64) in;\nlayout(std430) buffer B { int b[]; };\n"


@pytest.mark.parametrize(
    ("error", "printed", "built_in", "passed", "mentioned"),
    [
        (None, V3D.format("0:0"), True, True, False),
        (None, V3D.format("3:5"), True, False, True),
        (None, V3D.format("3:5"), False, True, True),
        ("syntax error", "", False, False, True),
        (None, "", False, False, True),
    ],
)
def test_what_fails_and_what_is_only_listed(capsys, error, printed, built_in, passed, mentioned):
    results = [(Shader("", "kernel.entry", "flow", built_in), shaders.outcome_of(error, printed))]
    assert shaders.judged("a GPU", results).passed == passed
    assert ("kernel.entry" in capsys.readouterr().out) == mentioned


def test_every_built_in_pipeline_is_checked_and_fits_a_mali(tmp_path):
    assert set(pipelines.__all__) <= set(PIPELINES)
    built_in = users(tmp_path)[0]
    chosen = {name: built_in[f"{name}, 426x240 i420"] for name in pipelines.__all__}
    programs = {each.program for each in collect(target_of("Mali-G57", LIMITS), chosen, {})}
    assert {"lucas_kanade.track_level", "track.assign_boxes", "draw_masks.draw_masks"} <= programs


def test_a_pipeline_that_does_not_fit_fails(tmp_path):
    target = target_of("Mali-G57", LIMITS | {"blocks": 4})
    with pytest.raises(CheckError, match=r"flow, .* does not run with 4 buffers"):
        shaders._sample(target, tmp_path, 0)


@pytest.mark.heavy
@pytest.mark.parametrize("gpu", ["V3D 4.2 (Raspberry Pi 4)", "Mali-G57"])
def test_the_real_compilers_report_errors_and_spills(gpu):
    """The last shader keeps 80 values through a loop."""
    numbers = range(80)
    loads = "".join(f"int v{k} = b[at + {k}];" for k in numbers)
    turn = "".join(f"v{k} ^= v{(k + 1) % 80} + i;" for k in numbers)
    stores = "".join(f"b[at + {k}] = v{k};" for k in numbers)
    crowded = f"int at = 99 * int(gl_GlobalInvocationID.x); {loads} for (int i = 0; i < b[0]; i++) {{{turn}}} {stores}"
    with shaders.Compiler(shaders.GPUS[gpu]) as compiler:
        good, faulty, spilling = (
            compiler.compile(f"{HEAD}void main() {{ {body} }}")
            for body in ("b[1] = b[0];", "b[1] = 0.5;", crowded)
        )
    assert (good.error, good.spills) == (None, 0)
    assert "error" in faulty.error
    assert spilling.error is None
    assert spilling.spills > 0
