"""Uploads the weights of networks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ...devices.backend import DeviceTensor, HostView
from ...ir.settings import Table
from ...ir.tensor import Storage
from ..memory import Device, Memory, uploaded_weights

_TRANSFER_BYTES = 16 << 20  # This bounds the pinned memory, and how long other work waits behind an upload.


async def upload_weights(
    memory: Memory, device: Device, weights: Sequence[Storage]
) -> dict[Storage, DeviceTensor]:
    """Returns the tensors of `weights`, after uploading those that the device does not have yet."""
    backend = device.backend
    copies = {each: copy for each in weights if (copy := uploaded_weights.get(each, {}).get(backend))}
    for group in _groups([each for each in weights if each not in copies]):
        uploads = await memory.run(_allocate, device, group)
        await device.transfer(uploads=uploads)
        for storage, (view, tensor) in zip(group, uploads, strict=True):
            copy = tensor, view if device.allocator.shares_memory else None
            copies[storage] = uploaded_weights.setdefault(storage, {}).setdefault(backend, copy)
    return {storage: tensor for storage, (tensor, _) in copies.items()}


def _groups(weights: Sequence[Storage]) -> Iterator[list[Storage]]:
    """Yields the weights in groups that each make one transfer."""
    group, nbytes = list[Storage](), 0
    for storage in weights:
        group.append(storage)
        if (nbytes := nbytes + storage.spec.nbytes) >= _TRANSFER_BYTES or storage is weights[-1]:
            yield group
            group, nbytes = [], 0


def _allocate(device: Device, weights: Sequence[Storage]) -> list[tuple[HostView, DeviceTensor]]:
    uploads = []
    for storage in weights:
        assert isinstance(storage.origin, Table)
        view = device.create_view(storage.spec.nbytes, np.asarray(storage.origin.derive()))
        shared = device.allocator.share(view)
        uploads.append(
            (view, device.backend.create_tensor(storage.spec.nbytes) if shared is None else shared)
        )
    return uploads
