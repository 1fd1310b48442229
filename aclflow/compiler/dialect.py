"""Turns kernel source in the shared dialect (see docs/kernels.md) into OpenCL C or GLSL ES."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files
from typing import NamedTuple

from ..graph.errors import GraphError
from ..graph.records import DType
from ..ir.clock import CLOCK
from ..ir.expr import Expr
from ..ir.routine import Target
from ..ir.tensor import Storage

_TYPES = {"b1": "bool", "u1": "uchar", "i1": "char", "u2": "ushort", "i2": "short", "u4": "uint", "i4": "int"}
_TYPES |= {"f4": "float"}
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_ITEM = re.compile(r"^#[^\n]*$|^(?:shared|const) [^;]*;|^\w[^{;]*\{.*?^\}", re.DOTALL | re.MULTILINE)
_DECLARED = re.compile(r"#define (\w+)|(\w+)\s*[(\[=;]")
_ACCESS = re.compile(r"\b(load|store|load_word|store_word)\((\w+),\s*")
_WATCHED = re.compile(r"\batomicLoad\((\w+)\[")
_LEAST_PACKED = 8
_SHARED = re.compile(r"shared (\w+) (\w+)(\[.*\]);")


class Buffer(NamedTuple):
    storage: Storage
    dtype: DType
    written: bool


class _Parameter(NamedTuple):
    """What the text of a program depends on, of one of its buffers or scalars."""

    dtype: DType
    written: bool = False
    packed: bool = False
    in_table: bool = False


@dataclass(frozen=True)
class Dispatch:
    """A complete program for one device, which is launched as `groups` work-groups of `group` items each.

    The program takes these arguments, in order:

    - The buffers of `storages`.
    - The 32-bit `scalars`. A scalar is a float if its `is_float` is true. Its value is `job.arguments[scalar.value]` if
      its `op` is "argument", and otherwise `scalar.value`. If the `Target` sets `packs_scalars`, the first `packed`
      scalars are passed together as one struct.
    - If `offsets` is true, the byte offset of each storage within its buffer.
    - If `frame_table` is true, which the `Target` must request, three more: a buffer of 64-bit integers (the table),
      the length of its rows, and `groups[2]`. The buffer is null for a single frame.

    If the dispatch is `mergeable`, one launch can cover several frames, stacked along the grid's third axis. Each
    offset is then an index into the table, and frame `n` finds its byte offset `n` rows further on. Each scalar of the
    frame's `CLOCK` is read from the table in the same way.
    """

    source: str
    entry: str
    storages: tuple[Storage, ...]
    scalars: tuple[Expr, ...]
    groups: tuple[int, int, int]
    group: tuple[int, int, int]
    offsets: bool
    frame_table: bool = False
    mergeable: bool = False
    packed: int = 0


@cache
def kernel_source(name: str) -> str:
    """Returns the text of `kernels/<name>.kernel`."""
    return files("aclflow.kernels").joinpath(f"{name}.kernel").read_text(encoding="utf-8")


def type_text(dtype: DType) -> str:
    return _TYPES[f"{dtype.kind}{dtype.itemsize}"]


def has_type(dtype: DType) -> bool:
    return f"{dtype.kind}{dtype.itemsize}" in _TYPES


def translate(
    target: Target,
    source: str,
    entry: str,
    group: Sequence[int],
    buffers: Mapping[str, Buffer],
    scalars: Mapping[str, Expr],
    constants: Mapping[str, str],
) -> tuple[str, list[str], list[str], int]:
    """Returns the program that runs `entry`, the names of its buffers and its scalars, and how many are packed."""
    words = _needed_items(source, entry)[1]
    arrays = {name: _Parameter(each.dtype, each.written) for name, each in buffers.items() if name in words}
    used = {name: each for name, each in scalars.items() if name in words}
    fixed = [name for name, each in used.items() if each.op != "argument"] if target.packs_scalars else []
    packed = fixed if len(fixed) >= _LEAST_PACKED else []
    numbers = {name: _Parameter(used[name].dtype, packed=True) for name in packed}
    for name, each in used.items():
        in_table = target.frame_table and each.op == "argument" and each.value in CLOCK
        numbers.setdefault(name, _Parameter(each.dtype, in_table=in_table))
    sizes = {f"GROUP_{axis}": str(size) for axis, size in zip("XYZ", group, strict=True)}
    if target.few_registers and "FEW_REGISTERS" in words:
        constants = {**constants, "FEW_REGISTERS": "1"}
    if "rolled" in words:
        hides = target.few_registers and target.language == "glsl"
        constants = {**constants, "rolled(count)": "unfolded(count)" if hides else "(count)"}
    defines = "\n".join(f"#define {name} {value}" for name, value in {**constants, **sizes}.items())
    program = _program(target, source, entry, defines, tuple(arrays.items()), tuple(numbers.items()))
    return program, list(arrays), list(numbers), len(packed)


@lru_cache(maxsize=128)  # A network has a few dozen programs, which its steps and its sizes of batch share.
def _program(
    target: Target,
    source: str,
    entry: str,
    defines: str,
    buffers: tuple[tuple[str, _Parameter], ...],
    scalars: tuple[tuple[str, _Parameter], ...],
) -> str:
    items = _needed_items(source, entry)[0]
    if target.language == "opencl":
        header, body = _opencl(items, entry, dict(buffers), dict(scalars), target.frame_table)
    else:
        header, body = _glsl(items, entry, dict(buffers), dict(scalars))
    lines = [kernel_source(f"prelude_{target.language}"), defines, *header, *body]
    return _ACCESS.sub(r"\2_\1(", "\n".join(lines)) + "\n"


@lru_cache(maxsize=256)
def _needed_items(source: str, entry: str) -> tuple[dict[str, str], set[str]]:
    """Returns the top-level items that `entry` uses, by name and in order, and every word in them."""
    items = {}
    for text in _ITEM.findall(_COMMENT.sub("", kernel_source("common") + source)):
        declared = _DECLARED.search(text)
        items[declared[1] or declared[2] if declared else text] = text
    if entry not in items:
        raise GraphError(f"the kernel source has no function `void {entry}() {{` closed by `}}` in column 1")
    words, pending = {entry}, [entry]
    while pending:
        found = set(re.findall(r"\w+", items[pending.pop()])) - words
        words |= found
        pending += found & items.keys()
    return {name: text for name, text in items.items() if name in words}, words


def _opencl(
    items: Mapping[str, str],
    entry: str,
    buffers: Mapping[str, _Parameter],
    scalars: Mapping[str, _Parameter],
    frame_table: bool,
) -> tuple[list[str], list[str]]:
    """Returns the definitions and the functions in OpenCL C. That has no global buffers, so helpers take them all."""
    header, parameters = [], {}
    for name, (dtype, written, *_) in buffers.items():
        stored = type_text(dtype)
        parameters[name] = (
            f"__global {stored}* {name}" if written else f"__global const {stored}* restrict {name}"
        )
        header += [
            f"#define {name}_load(i) (({stored if dtype.itemsize == 4 else 'int'}){name}[i])",
            f"#define {name}_store(i, v) ({name}[i] = ({stored})(v))",
            f"#define {name}_load_word(i) read_word((__global const uchar*){name}, i)",
            f"#define {name}_store_word(i, v, n) write_word((__global uchar*){name}, i, v, n)",
        ]
    parameters |= {name: f"const {type_text(scalar.dtype)} {name}" for name, scalar in scalars.items()}
    wholes = [f"{parameters[name]}_buffer" for name in buffers]
    if packed := [name for name, scalar in scalars.items() if scalar.packed]:
        fields = " ".join(f"{type_text(scalars[name].dtype)} {name};" for name in packed)
        header.append(f"typedef struct {{ {fields} }} PackedScalars;")
        wholes.append("const PackedScalars packed_scalars")
    in_table = [name for name, scalar in scalars.items() if scalar.in_table]
    wholes += [parameters[name] + "_entry" * (name in in_table) for name in scalars if name not in packed]
    offsets = [f"const int {name}_offset" for name in buffers]
    signature = ", ".join([*wholes, *offsets, *["FRAME_TABLE_ARGUMENTS"] * frame_table])
    declarations = ["FIND_FRAME" if frame_table else "ONLY_FRAME"]
    declarations += [f"{parameters[name]} = packed_scalars.{name};" for name in packed]
    declarations += [f"{parameters[name]} = (int)frame_start({name}_entry);" for name in in_table]
    for name, buffer in buffers.items():
        start = f"frame_start({name}_offset)" if frame_table else f"{name}_offset"
        pointer = f"__global {'' if buffer.written else 'const '}{type_text(buffer.dtype)}*"
        declarations.append(f"{parameters[name]} = ({pointer})((__global char*){name}_buffer + {start});")
    parameters["frame_group_z"] = "const int frame_group_z"
    shared = [match for text in items.values() if (match := _SHARED.match(text))]
    parameters |= {match[2]: f"__local {match[1]}* {match[2]}" for match in shared}
    functions = {name: text for name, text in items.items() if text.endswith("}")}

    def thread(text: str, extra: str) -> str:
        pattern = rf"\b({'|'.join(functions)})\((\)?)"
        return re.sub(pattern, lambda call: f"{call[1]}({extra}{call[2] or ', '}", text)

    body = []
    for name, text in items.items():
        if name not in functions:
            header += [] if _SHARED.match(text) else [re.sub("^const ", "__constant ", text)]
            continue
        head, statements = text.split("{", 1)
        if name == entry:
            size = "__attribute__((reqd_work_group_size(GROUP_X, GROUP_Y, GROUP_Z)))"
            declarations += [f"__local {match[1]} {match[2]}{match[3]};" for match in shared]
            head = "\n    ".join([f"__kernel {size} void {entry}({signature}) {{", *declarations])
        else:
            inline = "" if head.startswith("outlined") else "__attribute__((always_inline)) "
            head = f"{inline}{thread(head, ', '.join(parameters.values()))}{{"
        body.append(head + thread(statements, ", ".join(parameters)))
    return header, body


def _glsl(
    items: Mapping[str, str], entry: str, buffers: Mapping[str, _Parameter], scalars: Mapping[str, _Parameter]
) -> tuple[list[str], list[str]]:
    header = ["layout(local_size_x = GROUP_X, local_size_y = GROUP_Y, local_size_z = GROUP_Z) in;"]
    if scalars:
        header.append(f"layout(location = 0) uniform int scalars[{len(scalars)}];")
    for number, (name, scalar) in enumerate(scalars.items()):
        read = "intBitsToFloat" if scalar.dtype.kind == "f" else type_text(scalar.dtype)
        header.append(f"#define {name} {read}(scalars[{number}])")
    watched = _WATCHED.findall("".join(items.values()))
    for number, (name, (dtype, written, *_)) in enumerate(buffers.items()):
        stored = type_text(dtype) if dtype.itemsize == 4 else "uint"
        access = "coherent " if name in watched else "" if written else "readonly "
        header.append(
            f"layout(std430, binding = {number}) {access}buffer Block{number} {{ {stored} {name}[]; }};"
        )
        if dtype.itemsize == 4:
            header += [
                f"#define {name}_load(i) {name}[i]",
                f"#define {name}_store(i, v) {name}[i] = {stored}(v)",
            ]
            continue
        template = kernel_source("narrow_read") + (kernel_source("narrow_write") if written else "")
        fields = {"NAME": name, "BYTES": str(dtype.itemsize), "SIGN": "int" if dtype.kind == "i" else "uint"}
        header.append(re.sub("NAME|BYTES|SIGN", lambda match: fields[match[0]], _COMMENT.sub("", template)))  # noqa: B023
    return header, [*items.values(), f"void main() {{ {entry}(); }}"]
