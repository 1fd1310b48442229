"""Converts a module to ONNX, with as many dynamic axes as it allows."""

from __future__ import annotations

import itertools
import traceback
from pathlib import Path

import onnxruntime
import torch
from onnxscript import ir

from . import Refused, reason
from .comparing import difference
from .modules import Size, Wrapper
from .patches import keep_sizes_symbolic

_OPSET = 18
_Shape = tuple[int, int, int, int]


def convert(module: Wrapper, channels: int, sizes: list[Size], target: Path) -> str:
    """Writes the module as ONNX, and returns a phrase that says which axes had to be fixed, if any.

    The batch is dynamic, and so are the height and width if there are several `sizes`. If that export fails, or
    differs from the module, it is tried again with those axes fixed.
    """
    keep_sizes_symbolic()
    failures = []
    for has_any_size, has_any_batch in itertools.product((True, False)[len(sizes) == 1 :], (True, False)):
        shapes = [(1, channels, *sizes[0]), (1 + has_any_batch, channels, *sizes[-1 if has_any_size else 0])]
        try:
            _write(module, shapes, target)
            _verify(module, shapes, target)
        except Exception as error:
            traceback.print_exc()
            failures.append(reason(error))
            continue
        fixed = ["a batch of one"] * (not has_any_batch)
        fixed += [f"the size {sizes[0].width}x{sizes[0].height}"] * (len(sizes) > 1 and not has_any_size)
        return f"only for {' and '.join(fixed)} ({failures[0]})" if fixed else ""
    raise Refused(failures[-1])


def _write(module: Wrapper, shapes: list[_Shape], target: Path) -> None:
    """Exports the module, with the axes in which the two `shapes` differ as the dynamic ones."""
    first, second = shapes
    axes = {0: "batch"} if first[0] != second[0] else {}
    axes |= {2: "height", 3: "width"} if first[2:] != second[2:] else {}
    program = torch.onnx.export(
        module,
        (torch.zeros(second[0], *first[1:]),),  # an axis whose example is 1 cannot be dynamic
        input_names=["pixel_values"],
        output_names=list(module(torch.zeros(first))),
        opset_version=_OPSET,
        dynamic_shapes=(axes,) if axes else None,
        dynamo=True,
    )
    ir.passes.common.ClearMetadataAndDocStringPass()(program.model)  # stack traces, with the user's paths
    ir.save(program.model, target)


def _verify(module: Wrapper, shapes: list[_Shape], target: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry(
        "session.intra_op.allow_spinning", "0"
    )  # PyTorch needs the cores in turn
    session = onnxruntime.InferenceSession(target, options, providers=["CPUExecutionProvider"])
    generator = torch.Generator().manual_seed(0)
    for shape in shapes:
        # Patches of colour, since in plain noise all of a detector's candidates score alike.
        patches = torch.randn(*shape[:2], 7, 9, generator=generator)
        pixels = (
            torch.nn.functional.interpolate(patches, shape[2:]) + torch.randn(shape, generator=generator) / 4
        )
        expected = {name: value.numpy() for name, value in module(pixels).items()}
        results = session.run(list(expected), {"pixel_values": pixels.numpy()})
        if found := difference(dict(zip(expected, results, strict=True)), expected):
            raise Refused(f"for an input of shape {shape}, the exported model's {found}")
