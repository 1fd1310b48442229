"""Writes nodes.md and api.md from the code: make reference"""

import dataclasses
import inspect
import re
from pathlib import Path

import numpy as np
import typer

import aclflow
from aclflow import backend, cluster, nodes, pipelines
from aclflow.cli import app
from aclflow.graph.formats import PUBLIC_FORMATS
from aclflow.ir.borders import REFLECT
from aclflow.nodes import build

# The heading of each folder in aclflow/nodes/ that has public nodes.
FAMILIES = {
    "sources": "Sources",
    "sinks": "Sinks",
    "feeds": "Feeds",
    "control": "Flow",
    "colour": "Colour",
    "pointwise": "Pixel by pixel",
    "filters": "Filters",
    "geometry": "Geometry",
    "measures": "Measurements",
    "temporal": "Over time",
    "features": "Features",
    "detection": "Models and detection",
    "analytics": "Lines and zones",
    "drawing": "Drawing",
}
INTRODUCTION = """\
# Node reference

Generated from the code by `make reference`. Everything here is in `aclflow.nodes`. A node in a table runs on each of
its devices with `strict=True`, and takes `device=` to pin it to one. The others run on the host. Accuracy is stated
against OpenCV 5.1. The rest of the interface is in the [API reference](api.md)."""
API_INTRODUCTION = """\
# API reference

Generated from the code by `make reference`. With the [nodes](nodes.md), this is all that is public, and so
all that is [kept compatible](guarantees.md#compatibility). [Concepts](concepts.md) explains how it fits together.
`aclflow.__version__` is the installed release, as text."""
TOPICS = {
    "Building a graph": ["Graph", "Stream", "Param", "Item", "empty"],
    "Models": ["Model", "Masks"],
    "Running": ["Run", "Frame", "Preview", "available_devices"],
    "Sources and sinks": ["Source", "SourceContext", "Sink", "FrameInfo"],
    "Statistics and plans": ["Stats", "bottleneck", "Plan"],
    "Records": ["KEYPOINT", "COORDINATES", "DETECTION", "SIZE"],
    "Errors": ["Error", "GraphError", "SourceError", "SinkError", "DeviceError", "NodeError"],
    "Kernels": ["kernel", "register", "Call", "Launch"],
}
MADE_BY_USERS = {
    "Graph",
    "Model",
    "Masks",
    "Param",
    "Item",
    "Preview",
    "Launch",
    "DeviceArray",
    "BorderOptions",
    "State",
    "Counter",
}
# The compiler's own classes in aclflow.nodes.build. Only the members that are listed here are public.
PARTLY_PUBLIC = {
    "Tensor": (
        "A symbolic image, array or number, which a definition receives and returns.",
        {"spec": "Its `Spec`.", "channels": "The list of its `Channel`s, in the order of memory."},
    ),
    "Channel": (
        "One channel of a `Tensor`. Reading it gives an `Expr`.",
        {
            "here": "The value at the position being computed. The result must have this tensor's size.",
            "near": "The value at a fixed offset from that position. `border` comes from `BorderOptions`, "
            "and by default reflects.",
            "at": "The value at any position, which must be inside the tensor.",
        },
    ),
    "Expr": (
        "A symbolic number at each position. It has Python's arithmetic, bitwise and ordering operators, and `abs`. "
        "Integers of up to 32 bits are computed in 32 bits, and wrap round. Use `equal` in place of `==`, and "
        "`where` in place of `if`.",
        {},
    ),
    "Spec": (
        "The description of a tensor, without its contents.",
        {
            "shape": "Its shape, as in NumPy.",
            "dtype": "Its NumPy type.",
            "format": "Its [pixel format](nodes.md#formats), or None if it is not a picture.",
            "height": "The number of rows.",
            "width": "The number of columns.",
            "channels": "The number of channels of an image.",
            "resized": "Returns the same description at another size.",
            "typed": "Returns the same description with another type.",
        },
    ),
    "State": (
        "A tensor that each frame of a source leaves for the next one.",
        {
            "before": "The tensor that the last frame left, or `initial` on a first frame and at a discontinuity.",
            "after": "Set it to the tensor that the next frame is to find, which has the `Spec` of `initial`.",
        },
    ),
    "Counter": (
        "One int32 for each source, which starts at 0 and must never fall. Unlike a `State`, it goes on across "
        "discontinuities, on another device, and when a source is added again under the same name. A frame that "
        "takes it past `limit` fails with the message `problem`.",
        {
            "before": "The count that the last frame left, as a tensor of shape `(1,)`.",
            "after": "Set it to the new count.",
        },
    ),
}
POSITIONS = {"X": "column", "Y": "row"}


def public(module):
    return {name: thing for name, thing in inspect.getmembers(module) if name[0] != "_" and callable(thing)}


def family(thing):
    return FAMILIES[thing.__module__.removeprefix("aclflow.nodes.").partition(".")[0]]


def call(name, thing, hidden="device"):
    signature = inspect.signature(thing)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != hidden]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    for constant in ("PIXELS", "NUMBERS"):
        text = text.replace(repr(getattr(build, constant)), constant)
    text = re.sub(r"dtype\(('\w+')\)", r"\1", text).replace(repr(REFLECT), "...")
    return name + re.sub(r"<class 'numpy\.(\w+)'>", r"'\1'", text)


def parts(thing):
    """A docstring's description, and its last paragraph on accuracy."""
    text, _, accuracy = description(thing).partition("\n\nAccuracy: ")
    return text, accuracy[:1].upper() + accuracy[1:]


def entry(name, thing):
    return f"### {name}\n\n`{call(name, thing)}`\n\n{parts(thing)[0]}"


def layer_rows():
    """Layers that share a signature and a description share a row."""
    rows = {}
    for name, thing in sorted(public(nodes.nn).items()):
        rows.setdefault((call("", thing), parts(thing)[0]), []).append(name)
    for (arguments, text), (*others, last) in rows.items():
        yield f"{''.join(f'`{name}`, ' for name in others)}`{last}{arguments}`", text


def node_sections():
    yield INTRODUCTION
    for heading in FAMILIES.values():
        members = {name: thing for name, thing in sorted(public(nodes).items()) if family(thing) == heading}
        rows = [
            (f"[`{name}`](#{name})", "cpu, cl, gles", parts(thing)[1])
            for name, thing in members.items()
            if "device" in inspect.signature(thing).parameters
        ]
        yield f"## {heading}"
        yield table(["Node", "Devices", "Accuracy"], rows)
        yield from (entry(name, thing) for name, thing in members.items())
    yield f"## Layers\n\n{inspect.getdoc(nodes.nn)}"
    yield table(["Layer", "Gives"], layer_rows())
    yield "## Pipelines\n\nThese are in `aclflow.pipelines`, and are what `aclflow run` knows by name."
    yield from (entry(name, getattr(pipelines, name)) for name in pipelines.__all__)
    shapes = {}
    for name, format in PUBLIC_FORMATS.items():
        shapes.setdefault(format.shape(1080, 1920), []).append(f"`{name}`")
    yield "## Formats"
    yield table(
        ["Format", "Shape at 1920x1080"],
        [(", ".join(names), f"`{shape}`") for shape, names in shapes.items()],
    )


def description(thing):
    """Its own docstring: not one that it inherits, or that `dataclass` makes up."""
    text = inspect.cleandoc(thing.__doc__ or "")
    assert text and not re.match(r"\w+\(.*\)$", text), f"{getattr(thing, 'fget', thing)} needs a docstring"
    return text


def line(text):
    return " ".join(text.split()).replace("|", "\\|")


def table(header, rows):
    rows = [f"| {' | '.join(map(line, row))} |" for row in rows]
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *rows]) if rows else ""


def fields(kind):
    """Its own attributes, and the type of each."""
    plain = {
        name: type(value).__name__
        for name, value in vars(kind).items()
        if isinstance(value, str | float | int)
    }
    hints = {
        name: getattr(hint, "__forward_arg__", hint) for name, hint in inspect.get_annotations(kind).items()
    }
    return {name: hint for name, hint in (hints | plain | hints).items() if name[0] != "_"}


def listing(types):
    return f"Fields: {', '.join(f'`{name}: {kind}`' for name, kind in types.items())}." if types else ""


def members(kind):
    for name, member in vars(kind).items():
        if name[0] != "_" and (isinstance(member, property) or inspect.isfunction(member)):
            head = f"`{name}`" if isinstance(member, property) else f"`{call(name, member, 'self')}`"
            head += " (abstract)" * (name in getattr(kind, "__abstractmethods__", ()))
            yield f"- {head}: {' '.join(description(member).split())}"


def records_within(thing):
    """The records that users get from `thing`, and that have no public name of their own."""
    hints = fields(thing).values() if inspect.isclass(thing) else [thing.__annotations__["return"]]
    for name in re.findall(r"\w+", " ".join(map(str, hints))):
        found = getattr(inspect.getmodule(thing), name, None)
        if dataclasses.is_dataclass(found) and found.__module__ == thing.__module__:
            yield name, found
            yield from records_within(found)


def api_entry(name, thing):
    yield f"### {name}"
    if isinstance(thing, np.dtype):
        yield f"A NumPy type. {listing({field: thing[field] for field in thing.names})}"
    elif thing is backend.Step:
        yield "What is left of one or more nodes after fusion. Pass it to `render` or `render_numpy`."
    else:
        if inspect.isfunction(thing) or name in MADE_BY_USERS:
            yield f"`{call(name, thing, None).replace('<factory>', '{}')}`"
        yield description(thing)
        if inspect.isclass(thing):
            yield "" if name in MADE_BY_USERS else listing(fields(thing))
            yield "\n".join(members(thing))


def member_head(kind, name):
    member = getattr(kind, name, None)
    return call(name, member, "self") if inspect.isfunction(member) else name


def build_entry(name):
    """Describes one name in `aclflow.nodes.build`."""
    thing = getattr(build, name)
    if name in PARTLY_PUBLIC:
        text, known = PARTLY_PUBLIC[name]
        yield from (f"### {name}", f"`{call(name, thing)}`" * (name in MADE_BY_USERS), text)
        yield "\n".join(f"- `{member_head(thing, member)}`: {meaning}" for member, meaning in known.items())
    elif inspect.ismodule(thing):
        yield from (f"### {name}", description(thing))
        functions = {f"{name}.{each}": getattr(thing, each) for each in thing.__all__}
        yield "\n".join(
            f"- `{call(path, each)}`: {line(description(each))}" for path, each in functions.items()
        )
    else:
        yield from api_entry(name, thing)


def build_sections():
    yield "## Writing operators\n\nThese are in `aclflow.nodes.build`. See [Extending aclflow](extending.md)."
    sets = [name for name in build.__all__ if isinstance(getattr(build, name), tuple)]
    rows = [(f"`{name}`", f"NumPy types: {', '.join(map(str, getattr(build, name)))}") for name in sets]
    rows += [(f"`{name}`", f"The {axis} being computed, as an `Expr`") for name, axis in POSITIONS.items()]
    yield table(["Constant", "Value"], rows)
    for name in build.__all__:
        if name not in sets and name not in POSITIONS:
            yield from build_entry(name)


def command_entry(name, command):
    def spelling(each):
        if each.param_type_name == "argument":
            return each.metavar if each.required else f"[{each.metavar}]" + "..." * (each.nargs == -1)
        return each.opts[0] if each.is_flag else f"{each.opts[0]} {each.metavar or each.name.upper()}"

    assert command.help and all(each.help for each in command.params), f"aclflow {name} lacks some help"
    rows = [
        (f"`{spelling(each)}`", each.help, f"`{each.default}`" if each.default else "")
        for each in command.params
    ]
    yield from (f"### aclflow {name}", command.help, table(["Argument", "Meaning", "Default"], rows))


def api_sections():
    yield API_INTRODUCTION
    filed = {name for names in TOPICS.values() for name in names}
    assert filed == {name for name in aclflow.__all__ if not inspect.ismodule(getattr(aclflow, name))} - {
        "__version__"
    }
    for heading, names in TOPICS.items():
        yield f"## {heading}"
        for name in names:
            yield from api_entry(name, thing := getattr(aclflow, name))
            for inner in records_within(thing) if heading == "Statistics and plans" else ():
                yield from api_entry(*inner)
    yield "## Clusters\n\nThese are in `aclflow.cluster`. See [Many machines](cluster.md)."
    yield from api_entry("cluster.run", cluster.run)
    yield from build_sections()
    yield "## Backends\n\nThese are in `aclflow.backend`. See [Writing a backend](backends.md)."
    for name in backend.__all__:
        yield from api_entry(name, getattr(backend, name))
    yield "## Commands\n\nSee [The command line](command.md)."
    for name, command in typer.main.get_command(app).commands.items():
        yield from command_entry(name, command)


def pages():
    sections = {"nodes.md": node_sections(), "api.md": api_sections()}
    return {name: "\n\n".join(filter(None, parts)) + "\n" for name, parts in sections.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
