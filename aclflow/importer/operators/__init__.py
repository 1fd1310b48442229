"""The translations of ONNX's operators, a file to a family. Importing one enters it in the table."""

# ruff: noqa: F401

from . import (
    constants,
    detecting,
    elementwise,
    indexing,
    microsoft,
    moving,
    normalizing,
    products,
    reducing,
    reshaping,
    resizing,
    sampling,
    selecting,
    sequences,
)
