"""What a device must provide. docs/backends.md walks through it."""

from __future__ import annotations

import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt

from ..compiler.kernel import Step
from ..compiler.memory import Affinity, MemoryManager
from ..compiler.render.step import obstacle
from ..graph.foreign import ForeignMemory
from ..graph.records import Array
from ..ir.routine import Target
from ..ir.settings import Argument
from ..ir.tensor import Storage
from ..system.heap import mapped

DeviceTensor: TypeAlias = Any  # whatever a backend calls a range of its memory; freed when dropped

# `auto` takes the lowest rank that works.
RANK_OPENCL_GPU, RANK_GLES_GPU, RANK_OPENCL_CPU, RANK_NUMPY, RANK_EMULATED = 10, 20, 30, 40, 50
DISCRETE_OPERATIONS = 6000  # a graphics card has several times the registers of an integrated GPU
PAGE = mmap.PAGESIZE  # 16 KiB on the Raspberry Pi 5 and on Apple's processors
_MAPPED_BYTES = 1 << 17  # Smaller blocks are too many to have a mapping each.


@dataclass(eq=False)
class HostBlock:
    """Host memory that the allocator `owner` has made. `handle` is the device's tensor for it, if it has one."""

    memory: Array
    owner: Allocator
    handle: DeviceTensor = None


class HostView(NamedTuple):
    """Contiguous bytes on the host, `offset` into `block` if they lie in one."""

    memory: Array
    block: HostBlock | None = None
    offset: int = 0


def page_aligned(nbytes: int) -> Array:
    """Returns at least `nbytes` in whole pages, since drivers adopt only such memory without copying it."""
    size = -(-nbytes // PAGE) * PAGE
    if size >= _MAPPED_BYTES:
        return np.frombuffer(mapped(size), np.uint8)
    memory = np.empty(size + PAGE, np.uint8)
    start = -memory.ctypes.data % PAGE
    return memory[start : start + size]


class Allocator(ABC):
    """The source of host memory that suits a device. With `shares_memory`, kernels can use that in place."""

    shares_memory = False

    @abstractmethod
    def allocate_host(self, nbytes: int) -> HostBlock:
        """Returns memory that is pinned, mapped or shared. It must stay valid while `memory` is referenced."""

    def owns(self, view: HostView) -> bool:
        """Returns whether `view` can be transferred without the caller waiting."""
        return view.block is not None and view.block.owner is self

    def share(self, view: HostView) -> DeviceTensor | None:
        """Returns a tensor that is the very memory of `view`, or None if it has to be copied."""
        if self.shares_memory and view.block is not None and view.block.owner is self and view.offset == 0:
            return view.block.handle
        return None


class MappingAllocator(Allocator):
    """An allocator whose blocks kernels use in place, but only in turns with the host, as on an integrated GPU.

    A new block is mapped for writing, and the device can then only copy to and from it. Kernels may read the `handle`
    of a block that is mapped read-only, and so may the host. A job whose download pairs a block with its own `handle`
    has it unmapped while the kernels write it, and mapped for writing again by the time that it ends. Each change
    replaces the block's `memory`, which may move, so earlier views of it must not be used.
    """

    @abstractmethod
    def remap(self, block: HostBlock, *, writable: bool) -> None:
        """Maps a block read-only, keeping its contents, or for writing, losing them. No job may be using it."""

    def share(self, view: HostView) -> DeviceTensor | None:
        block = view.block
        if block is None or block.owner is not self or view.offset or block.memory.flags.writeable:
            return None
        return block.handle


class Function(ABC):
    """A configured step: compiled, and bound to no memory. Runs and threads share it.

    `storages` and `arguments` are the keys of what it needs from a `Job`'s `tensors` and `arguments`. `launches`
    is how many it adds to the statistics. `shares_instance` says that `submit` is done with an instance when it
    returns, so that all the jobs of a plan can use the same one.
    """

    storages: Sequence[Storage]
    arguments: Sequence[Argument]
    launches: int
    shares_instance = False

    @property
    def takes_offsets(self) -> bool:
        """Whether its tensors may start part of the way into a buffer. If not, scratch is planned as blobs."""
        return True

    def instantiate(self) -> Any:
        """Returns the copy that one job uses. Arguments may stay set in it, but it must keep no tensor alive."""
        return self


class Completion(Protocol):
    """The end of a job. A `concurrent.futures.Future` is one."""

    def done(self) -> bool:
        """Returns whether the job has ended, well or not. It must not wait."""

    def add_done_callback(self, callback: Callable[[Any], object], /) -> None:
        """Calls `callback` with one argument when the job ends, on any thread; at once if it has."""

    def result(self) -> Any:
        """Waits until the job has ended, and raises its failure if it had one."""


@dataclass(slots=True)
class Job:
    """One frame's work for one stage. `functions` are instances, and must not start before `after` ends.

    Transfers are listed for shared memory too, where they only have to make it coherent. The runtime reuses a job
    and changes it in place, but never while it runs. If values may differ, `arguments` is another object. If
    `varying` is given, no other job has these `functions`, and only the tensors of those storages are ever replaced.
    """

    uploads: Sequence[tuple[HostView, DeviceTensor]]
    functions: Sequence[Any]
    tensors: Mapping[Storage, DeviceTensor]
    arguments: Mapping[Argument, float]
    downloads: Sequence[tuple[HostView, DeviceTensor]]
    after: Completion | None = None
    varying: frozenset[Storage] | None = None


@dataclass(slots=True, kw_only=True)
class TracedJob(Job):
    """A job of a traced run. `names` has one for each launch of its functions.

    Any thread may call `record(name, lane, began, ended)`, with times on `time.perf_counter`'s clock.
    """

    names: Sequence[str]
    record: Callable[[str, str, float, float], None]


class Context(ABC):
    """What one run holds of a device. `clock` says where the times of its trace come from."""

    clock = "the host's clock"
    saved_launches = 0  # how many launches `submit_batch` has saved so far by merging them

    @abstractmethod
    def submit(self, slot: int, job: Job) -> Completion:
        """Starts `job` without waiting. It sees the uploads of the earlier jobs of its slot."""

    def submit_batch(self, slot: int, jobs: Sequence[Job]) -> Sequence[Completion]:
        """Starts jobs that replay one plan and do not depend on each other, and returns a completion for each.

        Override it to pay for a flush, a fence or a launch once for the batch. Jobs may share a completion.
        """
        return [self.submit(slot, job) for job in jobs]

    @abstractmethod
    def close(self) -> None:
        """Waits until the device has let go of this run's memory, and ends this run's threads."""


@dataclass(frozen=True)
class DeviceArray:
    """A dense array that is already in a backend's memory, which a source may give in place of a NumPy array.

    `tensor` comes from that backend's `create_tensor`. It must be complete, and must not change while the frame is
    in flight. The array is downloaded only if something on the host, or on another device, reads it.
    """

    backend: Backend
    tensor: DeviceTensor
    shape: tuple[int, ...]
    dtype: npt.DTypeLike = np.uint8


class Backend(ABC):
    """One device, shared by all the runs of a process. Any thread may call it, and wait for it.

    `name` is what `device=` takes, and `description` is for people. `auto` prefers the lowest `rank`. `problem`
    says why it is not supported, and what to install. `affinity` is that of its memory manager. What was tuned
    with another version of `driver` is not used. For `poll_seconds`, a run keeps asking whether a job is done,
    where that beats waking a thread. `uuid` identifies the GPU to other drivers, so that video is decoded on the
    same one. It, `target` and `allocator` are read only after `initialize`.
    """

    name: str
    description: str
    rank: int
    target: Target
    driver = ""
    affinity: Affinity = "offset"
    poll_seconds = 0.0
    merges_launches = False  # if set, a batch's tensors are cut from shared buffers with `create_subtensor`
    problem: str | None = None
    uuid: bytes | None = None

    @property
    def kind(self) -> str:
        """The part of `name` before any colon: "cl" for "cl:1"."""
        return self.name.partition(":")[0]

    @property
    def is_gpu(self) -> bool:
        """Whether its `rank` is ahead of OpenCL on the CPU. A GPU gets more frames in flight."""
        return self.rank < RANK_OPENCL_CPU

    def is_supported(self) -> bool:
        """Returns whether it can be used here. If not, `problem` says why."""
        return self.problem is None

    @abstractmethod
    def initialize(self) -> None:
        """Opens the driver. It is called once, before any other use."""

    @abstractmethod
    def setup_context(self, slots: int) -> Context:
        """Returns the queues and threads of a run that submits to the slots from 0 to `slots - 1`."""

    def setup_tracing(self, slots: int) -> Context | None:
        """Returns a context that records the commands of its `TracedJob`s. With None, whole jobs are timed."""
        return None

    @abstractmethod
    def allocator(self) -> Allocator:
        """Returns the source of its host memory, which is the same object on every call."""

    @abstractmethod
    def create_tensor(self, nbytes: int) -> DeviceTensor:
        """Returns device memory, as any object. It may hold rubbish, and is freed when it is dropped."""

    @abstractmethod
    def create_subtensor(self, parent: DeviceTensor, offset: int, nbytes: int) -> DeviceTensor:
        """Returns part of a tensor, sharing its memory. `offset` keeps the memory manager's alignment."""

    def precompile(self, steps: Iterable[Step]) -> None:  # noqa: B027
        """Says that these steps will probably be validated and configured soon. By default it does nothing.

        Override it to start compiling them in parallel. It must not wait for that, nor raise for a step's faults.
        """

    def import_memory(self, memory: ForeignMemory) -> DeviceTensor | None:
        """Returns a tensor that is the very memory of another driver, or None if this device cannot share it.

        The runtime submits a job that reads part of it only after the other driver's writes to that part have
        ended, and lets that driver write there again only after the job has ended.
        """
        return None

    def validate(self, step: Step) -> str | None:
        """Returns why this device cannot run `step`, or None if it can."""
        return obstacle(step, self.target)

    @abstractmethod
    def configure(self, step: Step) -> Function:
        """Renders and compiles a step that `validate` accepted."""

    def create_memory_manager(self, affinity: Affinity) -> MemoryManager:
        """Returns the planner of a stage's scratch memory. Override it to give another alignment."""
        return MemoryManager(affinity, max_block=self.target.max_buffer_bytes)
