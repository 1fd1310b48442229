"""Converts a module to ONNX, and checks the result against the module."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnxruntime
import torch

from . import Refused
from .modules import Size, Wrapper

_OPSET = 18
_TOLERANCE = 2e-3  # of an output's largest magnitude


def convert(module: Wrapper, channels: int, sizes: list[Size], target: Path) -> None:
    """Writes the module as ONNX. Its height and width are dynamic if there are several `sizes`."""
    generator = torch.Generator().manual_seed(0)
    examples = [
        torch.randn(rows, channels, *size, generator=generator)
        for rows, size in ((1, sizes[0]), (3, sizes[-1]))
    ]
    expected = [{name: value.numpy() for name, value in module(each).items()} for each in examples]
    axes = {0: "batch"} | ({2: "height", 3: "width"} if len(sizes) > 1 else {})
    torch.onnx.export(
        module,
        (examples[0].repeat(2, 1, 1, 1),),
        target,
        input_names=["pixel_values"],
        output_names=list(expected[0]),
        opset_version=_OPSET,
        dynamic_shapes=(axes,),
        external_data=False,
        dynamo=True,
    )
    session = onnxruntime.InferenceSession(target, providers=["CPUExecutionProvider"])
    for example, outputs in zip(examples, expected, strict=True):
        results = session.run(list(outputs), {"pixel_values": example.numpy()})
        for (name, want), got in zip(outputs.items(), results, strict=True):
            if got.shape != want.shape or not np.abs(got - want).max() <= _TOLERANCE * np.abs(want).max():
                raise Refused(f"the exported model's {name} differs from PyTorch's")
