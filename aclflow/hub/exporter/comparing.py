"""Compares the outputs of an exported model with those of its PyTorch module."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ...graph.records import Array

_TOLERANCE = 2e-3  # of an output's largest magnitude
# Detectors that rank their queries may choose other ones where scores tie, and that moves the rest a little.
_QUERY_TOLERANCE, _QUERIES_THAT_MUST_MATCH = 1e-2, 0.9


def difference(results: Mapping[str, Array], expected: Mapping[str, Array]) -> str | None:
    """Returns a phrase that says which output differs, or None if they all agree."""
    for name, values in expected.items():
        if results[name].shape != values.shape:
            return f"{name} has the shape {results[name].shape}, where PyTorch's has {values.shape}"
    scales = {name: max(float(np.abs(values).max()), 1e-30) for name, values in expected.items()}
    for name, values in expected.items():
        error = float(np.abs(results[name] - values).max()) / scales[name]
        if not error <= _TOLERANCE and not (
            "pred_boxes" in expected and _queries_match(results, expected, scales)
        ):
            return f"{name} differs from PyTorch's by {error:.1%} of its largest value"
    return None


def _queries_match(
    results: Mapping[str, Array], expected: Mapping[str, Array], scales: Mapping[str, float]
) -> bool:
    """Returns whether, in each image, nearly all of a detector's queries are found again, in any order."""
    ours, theirs = (
        np.concatenate([outputs[name] / scale for name, scale in scales.items()], axis=-1)
        for outputs in (results, expected)
    )
    return all(
        np.mean([np.abs(found - query).max(axis=1).min() <= _QUERY_TOLERANCE for query in wanted])
        >= _QUERIES_THAT_MUST_MATCH
        for found, wanted in zip(ours, theirs, strict=True)
    )
