"""Stand-ins for hardware that is not here: a driver's device, made to behave as another kind does."""

from dataclasses import replace
from functools import cache

from aclflow.backend import Target, add_backend
from aclflow.devices import catalog
from aclflow.devices.opencl.backend import OpenCLBackend
from aclflow.devices.opencl.mapping import MappedAllocator
from tests.support.map_checker import CheckedBackend


class _MappingBackend(OpenCLBackend):
    def _make_allocator(self):
        return MappedAllocator(self._context, self.target.max_buffer_bytes)


def twin(
    kind,
    *,
    copying=False,
    gpu=False,
    least=False,
    matrix_units=False,
    mapping=False,
    checked=False,
    neon=False,
    few_registers=False,
):
    """The name of a twin of the device `kind`.

    It is `copying` as a discrete GPU is, takes a `gpu`'s schedules, or has the `least` limits that ES 3.1 allows.
    With `matrix_units` it is a GPU that has them, and runs the portable form of their tiles if it really has none.
    With `mapping` it maps OpenCL's memory as an integrated GPU does, and if `checked`, under `map_checker.py`.
    With `neon` it is given the strips that are tuned for Arm, and with `few_registers` the kernels of a Mali.
    """
    return _twin(kind, copying, gpu, least, matrix_units, mapping, checked, neon, few_registers)


@cache
def _twin(kind, copying, gpu, least, matrix_units, mapping, checked, neon, few_registers):
    real = catalog.resolve(kind)
    make = CheckedBackend if checked else _MappingBackend if mapping else type(real)
    backend = make(int(real.name.partition(":")[2]), real.description, 100, False if copying else None)
    backend.name = "copying_" * copying + "gpu_" * gpu + "least_" * least + "matrix_" * matrix_units + kind
    backend.name = "mapping_" * mapping + "checked_" * checked + "neon_" * neon + backend.name
    backend.name = "small_" * few_registers + backend.name
    backend.needs_tiles = getattr(real, "needs_tiles", False)
    add_backend(backend)
    catalog.resolve(backend.name)
    if (gpu or matrix_units) and not real.is_gpu:
        backend.target = replace(
            backend.target, schedule="tiles", packs_scalars=True, item_operations=Target.item_operations
        )
    if matrix_units:
        backend.target = replace(backend.target, matrix_units=real.target.matrix_units or "portable")
    if neon:
        backend.target = replace(backend.target, neon=True)
    if few_registers:
        backend.target = replace(backend.target, few_registers=True, max_group=256, max_buffers=8)
    if least:
        backend.target = Target(backend.target.language, cores=backend.target.cores)
    return backend.name
