"""Prints docs/nodes.md from the code: make reference"""

import inspect
import re

from aclflow import nodes, pipelines
from aclflow.graph.formats import FORMATS

# A node is filed under the first heading that names the start of its module.
FAMILIES = {
    "Sources": ["media", "sources", "merging"],
    "Sinks": ["sinks"],
    "Feeds": ["feeds"],
    "Flow": ["python", "flow", "records"],
    "Pixels and colour": ["pixels", "arithmetic", "lookup", "channels"],
    "Filters": ["filters", "rank", "convolution", "gradients", "canny"],
    "Geometry": ["geometry", "resize", "warps", "pyramids"],
    "Statistics": ["statistics", "histograms", "clahe", "integral", "min_max"],
    "Over time": ["temporal", "foreground", "tracking", "stabilization"],
    "Features": ["blobs", "corners", "optical_flow", "hog"],
    "Drawing": ["draw"],
    "Networks": ["onnx", "letterbox", "detections", "crops", "labels"],
}
INTRODUCTION = """\
# Node reference

Generated from the code by `make reference`. Everything here is in `aclflow.nodes`. A node in a table runs on each of
its devices with `strict=True`, and takes `device=` to pin it to one. The others run on the host. Accuracy is stated
against OpenCV 5.1."""


def public(module):
    return {name: thing for name, thing in inspect.getmembers(module) if name[0] != "_" and callable(thing)}


def family(thing):
    module = thing.__module__.rpartition("._")[2]
    [heading] = [heading for heading, starts in FAMILIES.items() if module.startswith(tuple(starts))]
    return heading


def call(name, thing):
    signature = inspect.signature(thing)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "device"]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return name + re.sub(r"<class 'numpy\.(\w+)'>", r"'\1'", text)


def parts(thing):
    """A docstring's description, and its last paragraph on accuracy."""
    description, _, accuracy = inspect.getdoc(thing).partition("\n\nAccuracy: ")
    accuracy = " ".join(accuracy.split()).replace("|", "\\|")
    return description, accuracy[:1].upper() + accuracy[1:]


def entry(name, thing):
    return f"### {name}\n\n`{call(name, thing)}`\n\n{parts(thing)[0]}"


def layer_rows():
    """Layers that share a signature and a description share a row."""
    rows = {}
    for name, thing in sorted(public(nodes.nn).items()):
        description = " ".join(parts(thing)[0].split()).replace("|", "\\|")
        rows.setdefault((call("", thing), description), []).append(name)
    for (arguments, description), (*others, last) in rows.items():
        yield f"| {''.join(f'`{name}`, ' for name in others)}`{last}{arguments}` | {description} |"


def sections():
    yield INTRODUCTION
    for heading in FAMILIES:
        members = {name: thing for name, thing in sorted(public(nodes).items()) if family(thing) == heading}
        rows = [
            f"| [`{name}`](#{name}) | cpu, cl, gles | {parts(thing)[1]} |"
            for name, thing in members.items()
            if "device" in inspect.signature(thing).parameters
        ]
        yield f"## {heading}"
        if rows:
            yield "\n".join(["| Node | Devices | Accuracy |", "|---|---|---|", *rows])
        yield from (entry(name, thing) for name, thing in members.items())
    yield f"## Layers\n\n{inspect.getdoc(nodes.nn)}"
    yield "\n".join(["| Layer | Gives |", "|---|---|", *layer_rows()])
    yield "## Pipelines\n\nThese are in `aclflow.pipelines`, and are what `aclflow run` knows by name."
    yield from (entry(name, getattr(pipelines, name)) for name in pipelines.__all__)
    shapes = {}
    for name, format in FORMATS.items():
        shapes.setdefault(format.shape(1080, 1920), []).append(f"`{name}`")
    rows = [f"| {', '.join(names)} | `{shape}` |" for shape, names in shapes.items()]
    yield "\n".join(["## Formats\n\n| Format | Shape at 1920x1080 |\n|---|---|", *rows])


if __name__ == "__main__":
    print("\n\n".join(sections()))
