"""Replaces the calls with which some models turn a dynamic size into the example's number while they are traced."""

from __future__ import annotations

import os
import sys
from typing import Any

import torch

_TORCH_LINSPACE, _TORCH_AS_TENSOR = torch.linspace, torch.as_tensor


def _linspace(start: Any, end: Any, steps: Any, **options: Any) -> torch.Tensor:
    """Does what `torch.linspace` does, for a dynamic number of steps too."""
    if not isinstance(steps, torch.SymInt):
        return _TORCH_LINSPACE(start, end, steps, **options)
    places = torch.arange(steps, device=options.get("device")).to(options.get("dtype") or torch.float32)
    return start + places * (end - start) / places[-1].clamp(min=1)


def _as_tensor(data: Any, *arguments: Any, **options: Any) -> torch.Tensor:
    """Does what `torch.as_tensor` does, for lists of dynamic sizes too."""
    if isinstance(data, torch.SymInt):
        return _TORCH_AS_TENSOR(torch.full((), data, dtype=torch.int64), *arguments, **options)
    if _has_dynamic_size(data):
        return torch.stack([_as_tensor(each, *arguments, **options) for each in data])
    return _TORCH_AS_TENSOR(data, *arguments, **options)


def _has_dynamic_size(data: Any) -> bool:
    return (
        any(map(_has_dynamic_size, data))
        if isinstance(data, list | tuple)
        else isinstance(data, torch.SymInt)
    )


def _length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) else len(value)


# For each of transformers' families, the built-in functions to shadow in its module.
_BUILT_INS = {
    "depth_anything": {"int": torch.sym_int},
    "d_fine": {"len": _length},
    "rt_detr": {"len": _length},
    "rt_detr_v2": {"len": _length},
}


def keep_sizes_symbolic() -> None:
    """Applies the replacements, for the rest of this process. The model's module must have been imported."""
    torch.linspace, torch.as_tensor = _linspace, _as_tensor  # for deformable DETR
    os.environ["TRANSFORMERS_DISABLE_TORCH_CHECK"] = "1"  # ONNX has no operator for assertions
    for family, functions in _BUILT_INS.items():
        if module := sys.modules.get(f"transformers.models.{family}.modeling_{family}"):
            vars(module).update(functions)
