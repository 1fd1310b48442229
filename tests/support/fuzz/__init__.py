"""Damaged input for the readers of bytes. Run one under Atheris, which is the extra `fuzz`:

    python -m tests.support.fuzz wire -runs=1000000
    python -m tests.support.fuzz onnx -max_total_time=1200

A target has `seeds()`, `mutated(data, random)`, which changes structure, and `takes(data)`, which says
whether the input was accepted. Any exception out of `takes` is a fault.
"""

import importlib
from contextlib import contextmanager

import aclflow

TARGETS = ("wire", "recording", "onnx")


def target(name):
    return importlib.import_module(f"{__name__}.{name}")


@contextmanager
def refusals():
    """Lets aclflow's errors pass, unless they only report that memory or the stack ran out."""
    try:
        yield
    except aclflow.Error as error:
        cause = error
        while cause := cause.__cause__ or cause.__context__:
            if isinstance(cause, MemoryError | RecursionError | SystemError):
                raise
