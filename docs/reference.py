"""Writes nodes.md and api.md from the code: make reference"""

import ast
import dataclasses
import html
import inspect
import re
import textwrap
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
# The heading of each module in aclflow/nodes/nn/ that has layers.
LAYER_FAMILIES = {
    "_weighted": "Convolutions and matrix products",
    "_activations": "Activations",
    "_elementwise": "Element-wise operations",
    "_normalization": "Normalisation and quantisation",
    "_fixed_point": "Normalisation and quantisation",
    "_pooling": "Pooling and reductions",
    "_sums": "Pooling and reductions",
    "_shapes": "Shapes and indexing",
    "_indexing": "Shapes and indexing",
    "_spatial": "Padding and resampling",
    "_sampling": "Padding and resampling",
    "_recurrent": "Recurrent layers",
    "_spectral": "Fourier transforms",
    "_regions": "Boxes and selection",
    "_selecting": "Boxes and selection",
}
INTRODUCTION = """\
# Node reference

This page lists the functions in `aclflow.nodes`, which the manual imports as `n`, followed by the neural network
[layers](#layers), the built-in [pipelines](#pipelines) and the pixel [formats](#formats). The [API reference](api.md)
covers the rest of aclflow, and [Concepts](concepts.md) defines terms such as stream, skipped and discontinuity.
`make reference` generates this page from the docstrings.

A node takes streams and returns streams. Where a description says that a node returns an image or a number, it returns
a stream with one such value for each frame. These conventions apply throughout:

- `s` is the input stream.
- A node that is marked "device" runs on `cpu`, `cl` and `gles`, even with `strict=True`. It also accepts `device=`,
  which pins it to one device and is left out of the signatures. The other nodes run on the host.
- Accuracy is stated in comparison with OpenCV 5.1, unless another library is named.
- Most numeric arguments may be a [`Param`](concepts.md#params), unless they determine a shape.
- `border` and `value` say what is read [beyond the edges of an image](concepts.md#images).
- `capacity` is the maximum number of [records](concepts.md#records), such as boxes or corners, in a frame.
- A source's `live`, `max_age` and `pace` are its [flow control](concepts.md#flow-control). `live=True` drops frames
  when the graph is too slow, `max_age` drops frames that have waited for that many seconds, and `pace=True` reads at
  playback speed."""
API_INTRODUCTION = """\
# API reference

This page describes aclflow's classes, functions and commands. Together with the [node reference](nodes.md), it covers
the whole public interface, which is the part that [stays compatible](guarantees.md#compatibility) between releases.
[Concepts](concepts.md) explains how the pieces fit together. `make reference` generates this page from the docstrings.

Names are in the `aclflow` package unless a section says otherwise. `aclflow.__version__` is the installed version, as a
string."""
RECORDS = {
    "KEYPOINT": "a point that was detected or tracked in an image. `x` and `y` are in pixels. The corner detectors set "
    "`strength`, and `optical_flow` sets `tracking_status` and `error`",
    "COORDINATES": "the position of a pixel",
    "DETECTION": "a box around an object. `x` and `y` are its top-left corner, `idx_class` is its class number, and "
    "`track_id` is -1 if it does not belong to a track",
    "SIZE": "a width and a height",
}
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
        "A symbolic image, array or number. An operator's `define` function receives and returns tensors.",
        {"spec": "The tensor's `Spec`.", "channels": "The list of its `Channel`s, in memory order."},
    ),
    "Channel": (
        "One channel of a `Tensor`. Reading a value from it returns an `Expr`.",
        {
            "here": "The value at the position being computed. The result must be the same size as this tensor.",
            "near": "Returns the value at a fixed offset from the position being computed. Get `border` from "
            "`BorderOptions`. The default border is reflected.",
            "at": "Returns the value at any position, which must be inside the tensor.",
        },
    ),
    "Expr": (
        "A symbolic number that is computed at each position. It supports Python's arithmetic, bitwise and ordering "
        "operators, and `abs`. Integers of up to 32 bits are computed in 32 bits, and wrap around. Use `equal` instead "
        "of `==`, and `where` instead of `if`.",
        {},
    ),
    "Spec": (
        "The description of a tensor, without its contents.",
        {
            "shape": "The shape, as in NumPy.",
            "dtype": "The NumPy element type.",
            "format": "The [pixel format](nodes.md#formats), or None if the tensor is not an image.",
            "height": "The number of rows.",
            "width": "The number of columns.",
            "channels": "The number of channels in an image.",
            "resized": "Returns the same description with another size.",
            "typed": "Returns the same description with another element type.",
        },
    ),
    "State": (
        "A tensor that each frame of a source passes on to the next frame.",
        {
            "before": "The tensor from the previous frame. It is `initial` on the first frame and at a discontinuity.",
            "after": "Set this to the tensor for the next frame, which must have the same `Spec` as `initial`.",
        },
    ),
    "Counter": (
        "An int32 count for each source, which starts at 0 and must never decrease. Unlike a `State`, it survives a "
        "discontinuity, a move to another device, and the source being added again under the same name. A frame that "
        "takes the count above `limit` fails with the error message `problem`.",
        {
            "before": "The count from the previous frame, as a tensor of shape `(1,)`.",
            "after": "Set this to the new count.",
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


def code(text):
    """A signature as a block, wrapped between arguments. It is HTML, because the tests run every fenced block."""
    unbroken = re.sub(r"(?<=.)\([^()]*\)(?=.)", lambda default: default[0].replace(" ", "\0"), text)
    lines = textwrap.fill(unbroken, 90, subsequent_indent="    ", break_on_hyphens=False).replace("\0", " ")
    return f"<pre><code>{html.escape(lines, quote=False)}</code></pre>"


def summary(thing):
    """The first sentence of a docstring."""
    return re.match(r".*?\.(?=\s|$)", description(thing), re.DOTALL)[0]


def prose(text):
    """A docstring with its paragraph on accuracy marked, for readers who skim."""
    return text.replace("\n\nAccuracy: ", "\n\n**Accuracy:** ")


def entry(name, thing):
    # A pipeline that has the name of a node needs an anchor of its own.
    heading = name if getattr(nodes, name, thing) is thing else f"{name} pipeline"
    return f"### {heading}\n\n{code(call(name, thing))}\n\n{prose(description(thing))}"


def layer_sections():
    """Layers that share a signature and a description share an entry."""
    families = {heading: {} for heading in LAYER_FAMILIES.values()}
    # Some layers are made by a function in another module, so their `__module__` is not where they are listed.
    stub = Path(nodes.nn.__file__).with_suffix(".pyi").read_text(encoding="utf-8")
    for statement in ast.parse(stub).body:
        for alias in statement.names if isinstance(statement, ast.ImportFrom) else ():
            thing = getattr(nodes.nn, alias.name)
            entries = families[LAYER_FAMILIES[statement.module]]
            entries.setdefault((call("", thing), description(thing)), []).append(f"nn.{alias.name}")
    yield f"## Layers\n\n{prose(inspect.getdoc(nodes.nn))}"
    for heading, entries in families.items():
        yield f"### {heading}"
        for (arguments, text), names in sorted(entries.items(), key=lambda each: each[1]):
            yield from (f"#### {', '.join(names)}", code(names[0] + arguments), prose(text))


def runs_on(thing):
    if inspect.isclass(thing):
        return ""
    if thing is nodes.count:
        return "same as its input"
    return "device" if "device" in inspect.signature(thing).parameters else "host"


def node_sections():
    yield INTRODUCTION
    for heading in FAMILIES.values():
        members = {name: thing for name, thing in sorted(public(nodes).items()) if family(thing) == heading}
        rows = [
            (f"[`{name}`](#{name.lower()})", runs_on(thing), summary(thing))
            for name, thing in members.items()
        ]
        yield f"## {heading}"
        yield table(["Node", "Runs on", "Summary"], rows)
        yield from (entry(name, thing) for name, thing in members.items())
    yield from layer_sections()
    yield (
        "## Pipelines\n\nA pipeline is a function that takes a stream of frames and returns a dict of named streams. "
        "Its `video` stream is the image to display or save. These pipelines are in `aclflow.pipelines`, and you can "
        "also run them by name with [`aclflow run`](command.md)."
    )
    yield from (entry(name, getattr(pipelines, name)) for name in pipelines.__all__)
    shapes = {}
    for name, format in PUBLIC_FORMATS.items():
        shapes.setdefault(format.shape(1080, 1920), []).append(f"`{name}`")
    yield "## Formats\n\nThese are the pixel formats that `format=` accepts. [`convert`](#convert) describes them."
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


def members(owner, kind):
    for name, member in vars(kind).items():
        if name[0] != "_" and (isinstance(member, property) or inspect.isfunction(member)):
            is_abstract = name in getattr(kind, "__abstractmethods__", ())
            yield f"#### {owner}.{name}"
            yield "" if isinstance(member, property) else code(call(name, member, "self"))
            yield "*Abstract.* " * is_abstract + description(member)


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
        yield f"The NumPy record type of {RECORDS[name]}."
        yield listing({field: thing[field] for field in thing.names})
    elif thing is backend.Step:
        yield "A unit of work for a device, made by fusing nodes. Pass it to `render` or `render_numpy`."
    else:
        if inspect.isfunction(thing) or name in MADE_BY_USERS:
            yield code(call(name, thing, None).replace("<factory>", "{}"))
        yield description(thing)
        if inspect.isclass(thing):
            yield "" if name in MADE_BY_USERS else listing(fields(thing))
            yield from members(name, thing)


def member_head(kind, name):
    member = getattr(kind, name, None)
    return call(name, member, "self") if inspect.isfunction(member) else name


def build_entry(name):
    """Describes one name in `aclflow.nodes.build`."""
    thing = getattr(build, name)
    if name in PARTLY_PUBLIC:
        text, known = PARTLY_PUBLIC[name]
        yield from (f"### {name}", code(call(name, thing)) if name in MADE_BY_USERS else "", text)
        yield "\n".join(f"- `{member_head(thing, member)}`: {meaning}" for member, meaning in known.items())
    elif inspect.ismodule(thing):
        yield from (f"### {name}", description(thing))
        for each in thing.__all__:
            path, function = f"{name}.{each}", getattr(thing, each)
            yield from (f"#### {path}", code(call(path, function)), description(function))
    else:
        yield from api_entry(name, thing)


def build_sections():
    yield (
        "## Writing operators\n\nThese names are in `aclflow.nodes.build`, and are for writing your own device nodes. "
        "[Extend aclflow](extending.md#write-an-operator) shows how to use them."
    )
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
    yield "## Clusters\n\nSee [Share cameras among several machines](cluster.md)."
    yield from api_entry("cluster.run", cluster.run)
    yield from build_sections()
    yield "## Backends\n\nThese names are in `aclflow.backend`. See [Write a backend](backends.md)."
    for name in backend.__all__:
        yield from api_entry(name, getattr(backend, name))
    yield "## Commands\n\nSee [Run pipelines from the command line](command.md)."
    for name, command in typer.main.get_command(app).commands.items():
        yield from command_entry(name, command)


def pages():
    sections = {"nodes.md": node_sections(), "api.md": api_sections()}
    return {name: "\n\n".join(filter(None, parts)) + "\n" for name, parts in sections.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
