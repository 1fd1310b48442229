"""The public interface, which later releases may add to and never change.

After adding to it, run this file to write `public_interface.txt` again. Its diff may only add lines, or
optional arguments at the end of one.
"""

import dataclasses
import inspect
import re
import runpy
import typing
from pathlib import Path

import numpy as np
import typer

import aclflow
from aclflow import Graph, cli
from aclflow import nodes as n
from aclflow.observe.page.metrics import exposition

PINNED = Path(__file__).with_name("public_interface.txt")
MADE_BY_ACLFLOW = {"Run", "Frame", "Stream", "Stats", "Plan", "Call"}
MADE_BY_ACLFLOW |= {"Completion", "Dispatch", "HostCall", "Job", "TracedJob"}
MADE_BY_ACLFLOW |= {"Tensor", "Channel", "Expr", "Spec"}
PARTLY_PUBLIC = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "reference.py"))["PARTLY_PUBLIC"]


def call(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(inspect.Signature(bare))


def records_within(annotation):
    """The classes that a field holds, which users reach without importing them."""
    if dataclasses.is_dataclass(annotation):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from records_within(argument)


def class_lines(path, kind, *, constructed):
    if issubclass(kind, Exception):
        yield f"{path}({', '.join(base.__name__ for base in kind.__bases__)})"
        return
    yield path + (call(kind) if constructed else "")
    if kind.__name__ in PARTLY_PUBLIC:
        hints, names = {}, PARTLY_PUBLIC[kind.__name__][1]
    else:
        hints = inspect.get_annotations(kind, eval_str=not constructed)
        names = [name for name in {*vars(kind), *hints} if not name.startswith("_")]
    for name in sorted(names):
        member = vars(kind).get(name)
        yield f"{path}.{name}" + (call(member) if inspect.isfunction(member) else "")
        if path.startswith(("aclflow.Stats", "aclflow.Plan")):
            for record in records_within(hints.get(name)):
                yield from class_lines(f"{path}.{name}", record, constructed=False)


def module_lines(module):
    for name in sorted(module.__all__):
        path, value = f"{module.__name__}.{name}", getattr(module, name)
        if inspect.ismodule(value):
            yield from module_lines(value)
        elif inspect.isclass(value):
            yield from class_lines(path, value, constructed=name not in MADE_BY_ACLFLOW)
        elif isinstance(value, np.dtype):
            yield f"{path} = {value.descr}"
        else:
            yield path + (call(value) if inspect.isfunction(value) else "")
            if name == "bottleneck":
                yield from class_lines(f"{path}()", typing.get_type_hints(value)["return"], constructed=False)


def command_lines():
    for name, command in sorted(typer.main.get_command(cli.app).commands.items()):
        yield f"$ aclflow {name}"
        yield from (f"$ aclflow {name} {'/'.join(each.opts)}" for each in command.params)


def metric_lines():
    with Graph(out=n.add(n.frames([np.zeros((2, 2), np.uint8)]), 1)).run("cpu") as run:
        run.wait()
        text = exposition(run.stats()).decode()
    return sorted(re.findall(r"^# TYPE (.*)$", text, re.MULTILINE))


def interface():
    return list(dict.fromkeys([*module_lines(aclflow), *command_lines(), *metric_lines()]))


def test_the_interface_is_the_pinned_one():
    assert interface() == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in interface()))
