"""Starts Python as aclflow would find it on Windows or macOS. What those lack is read from mypy's copy of typeshed."""

import ast
import importlib.util
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

from tests.support.environment import ROOT

TYPESHED = Path(importlib.util.find_spec("mypy").origin).with_name("typeshed") / "stdlib"
MODULES = "errno", "mmap", "os", "select", "selectors", "signal", "socket", "time"
UNIX_MODULES = "fcntl", "grp", "posix", "pty", "pwd", "resource", "syslog", "termios", "tty"


def names_in(statements, platform):
    """Yields what these statements of a stub define on a platform."""
    seen = SimpleNamespace(platform=platform, version_info=sys.version_info)
    for each in statements:
        if isinstance(each, ast.If):
            holds = eval(ast.unparse(each.test), {"sys": seen})
            yield from names_in(each.body if holds else each.orelse, platform)
        elif isinstance(each, ast.FunctionDef | ast.ClassDef):
            yield each.name
        elif isinstance(each, ast.AnnAssign | ast.Assign):
            yield ast.unparse(each.targets[0] if isinstance(each, ast.Assign) else each.target)
        elif isinstance(each, ast.ImportFrom):
            yield from (name.asname for name in each.names if name.asname == name.name)


def absent_names(module, system):
    stub = next(
        path for path in (TYPESHED / f"{module}.pyi", TYPESHED / module / "__init__.pyi") if path.exists()
    )
    body = ast.parse(stub.read_text()).body
    return sorted(set(names_in(body, "linux")) - set(names_in(body, system)))


def variables_for(system, folder):
    """The environment in which a process and its children see `system`, which is "win32" or "darwin"."""
    names = {module: absent_names(module, system) for module in MODULES}
    (file := folder / f"{system}.json").write_text(
        json.dumps([system, UNIX_MODULES * (system == "win32"), names])
    )
    path = os.pathsep.join([str(Path(__file__).parent), str(ROOT / "benchmarks"), os.environ["PYTHONPATH"]])
    return {"OTHER_SYSTEM": str(file), "PYTHONPATH": path}
