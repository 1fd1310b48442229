"""Stand-ins for hardware that is not here: a driver's device, made to behave as another kind does."""

from dataclasses import replace
from functools import cache

from aclflow.backend import Target, add_backend
from aclflow.devices import catalog


def twin(kind, *, copying=False, gpu=False, least=False, matrix_units=False):
    """The name of a twin of the device `kind`.

    It is `copying` as a discrete GPU is, takes a `gpu`'s schedules, or has the `least` limits that ES 3.1 allows.
    With `matrix_units` it is a GPU that has them, and runs the portable form of their tiles if it really has none.
    """
    return _twin(kind, copying, gpu, least, matrix_units)


@cache
def _twin(kind, copying, gpu, least, matrix_units):
    real = catalog.resolve(kind)
    backend = type(real)(int(real.name.partition(":")[2]), real.description, 100, False if copying else None)
    backend.name = "copying_" * copying + "gpu_" * gpu + "least_" * least + "matrix_" * matrix_units + kind
    add_backend(backend)
    catalog.resolve(backend.name)
    if (gpu or matrix_units) and not real.is_gpu:
        backend.target = replace(
            backend.target, schedule="tiles", packs_scalars=True, item_operations=Target.item_operations
        )
    if matrix_units:
        backend.target = replace(backend.target, matrix_units=real.target.matrix_units or "portable")
    if least:
        backend.target = Target(backend.target.language, cores=backend.target.cores)
    return backend.name
