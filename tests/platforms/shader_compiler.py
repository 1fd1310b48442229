"""Runs on the emulated machine, and compiles shaders with whichever driver the environment selects.

It first prints the device's name and limits. Then it reads one source on each line, and answers with its error, if
any. These lines are JSON, and an answer starts with `ANSWER`, since the driver prints its statistics between them.
"""

import json
import sys
from ctypes import CFUNCTYPE, c_char_p, c_uint
from importlib.util import find_spec, module_from_spec

ANSWER = "answer: "
_RENDERER = 0x1F01


def _answer(value):
    print(f"\n{ANSWER}{json.dumps(value)}", flush=True)


def main():
    # The package's own `__init__` imports NumPy and the runtime, which takes many seconds under emulation.
    sys.modules["aclflow"] = module_from_spec(find_spec("aclflow"))
    from aclflow.devices.gles.egl import Egl
    from aclflow.devices.gles.gl import Gl
    from aclflow.graph.errors import DeviceError

    egl = Egl()
    egl.make_current(egl.displays()[0])
    gl = Gl(egl, emulated=False)
    renderer = CFUNCTYPE(c_char_p, c_uint)(egl.load_opengl_function("glGetString"))(_RENDERER)
    _answer({"renderer": renderer.decode(), "limits": gl.limits()})
    for line in sys.stdin:
        try:
            gl.delete_program(gl.compile(json.loads(line)))
        except DeviceError as error:
            _answer(str(error))
        else:
            _answer(None)


if __name__ == "__main__":
    main()
