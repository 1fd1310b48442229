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
    """Host memory that the allocator `owner` created. `handle` is the device's tensor for it, if there is one."""

    memory: Array
    owner: Allocator
    handle: DeviceTensor = None


class HostView(NamedTuple):
    """A contiguous range of bytes on the host. If it lies within a `block`, it starts at `offset` in that block."""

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
    """Allocates host memory that suits a device. If `shares_memory` is true, kernels can use that memory in place."""

    shares_memory = False

    @abstractmethod
    def allocate_host(self, nbytes: int) -> HostBlock:
        """Returns a block of pinned, mapped or shared memory. It must stay valid while its `memory` is referenced."""

    def owns(self, view: HostView) -> bool:
        """Returns whether `view` can be transferred without blocking the caller."""
        return view.block is not None and view.block.owner is self

    def share(self, view: HostView) -> DeviceTensor | None:
        """Returns a tensor that uses the memory of `view` directly, or None if the data has to be copied."""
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
    """A compiled step that is not bound to any memory. Runs and threads share it.

    - `storages` and `arguments` are the keys of the entries that it needs in a `Job`'s `tensors` and `arguments`.
    - `launches` is the number of launches that it adds to the statistics.
    - `shares_instance` declares that `submit` has finished with an instance when it returns, so all the jobs of a plan
      can use the same instance.
    """

    storages: Sequence[Storage]
    arguments: Sequence[Argument]
    launches: int
    shares_instance = False

    @property
    def takes_offsets(self) -> bool:
        """Whether its tensors may start at an offset within a buffer. If not, scratch buffers start at offset 0."""
        return True

    def instantiate(self) -> Any:
        """Returns the instance for one job. It may keep its arguments set, but must not keep any tensor alive."""
        return self


class Completion(Protocol):
    """Signals the end of a job. A `concurrent.futures.Future` satisfies this interface."""

    def done(self) -> bool:
        """Returns whether the job has ended, successfully or not. It must not block."""

    def add_done_callback(self, callback: Callable[[Any], object], /) -> None:
        """Calls `callback` with one argument, on any thread, when the job ends, or immediately if it has ended."""

    def result(self) -> Any:
        """Waits until the job has ended, and raises its exception if it failed."""


@dataclass(slots=True)
class Job:
    """The work of one stage for one frame.

    - `functions` are the instances to run. They must not start before `after` has ended.
    - `uploads` and `downloads` are also listed for shared memory, where they only need to make the memory coherent.
    - `arguments` is replaced by a new object whenever its values may have changed.
    - `varying`, if it is set, lists the only storages whose tensors are ever replaced. No other job then uses the same
      `functions`.

    The runtime reuses a job and modifies it in place, but never while the job is running.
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
    """A `Job` in a traced run. `names` has one name for each launch of its functions.

    Call `record(name, lane, began, ended)` from any thread to record a command. The times must be on the clock of
    `time.perf_counter`.
    """

    names: Sequence[str]
    record: Callable[[str, str, float, float], None]


class Context(ABC):
    """The resources that one run holds on a device.

    `clock` describes where the times in the run's trace come from. `saved_launches` is the number of launches that
    `submit_batch` has saved so far by merging them.
    """

    clock = "the host's clock"
    saved_launches = 0  # how many launches `submit_batch` has saved so far by merging them

    @abstractmethod
    def submit(self, slot: int, job: Job) -> Completion:
        """Starts `job` without waiting for it. The job sees the uploads of earlier jobs in the same slot."""

    def submit_batch(self, slot: int, jobs: Sequence[Job]) -> Sequence[Completion]:
        """Starts independent jobs that all replay one plan, and returns a completion for each.

        Override it to flush, fence or launch only once for the whole batch. Jobs may share a completion.
        """
        return [self.submit(slot, job) for job in jobs]

    @abstractmethod
    def close(self) -> None:
        """Waits until the device has stopped using this run's memory, and ends this run's threads."""


@dataclass(frozen=True)
class DeviceArray:
    """A dense array that is already in a backend's memory. A source may yield one instead of a NumPy array.

    `tensor` must come from that backend's `create_tensor`. Its contents must be complete, and must not change while the
    frame is being processed. The array is downloaded only if something on the host or on another device reads it.
    """

    backend: Backend
    tensor: DeviceTensor
    shape: tuple[int, ...]
    dtype: npt.DTypeLike = np.uint8


class Backend(ABC):
    """One device, which all the runs in a process share. Its methods may be called from any thread, and may block.

    - `name` is the value for `device=`, and `description` is shown to users.
    - `rank` orders the devices. `auto` prefers the lowest rank.
    - `problem` says why the device is not supported, and what to install.
    - `affinity` is the affinity of its `MemoryManager`.
    - `driver` identifies the driver's version. Tuning results from another version are ignored.
    - `poll_seconds` is how long a run polls for a job to finish, on devices where that is faster than waking a thread.
    - `merges_launches` declares that one launch can process several frames. The tensors of a batch are then allocated
      from shared buffers with `create_subtensor`.
    - `uuid` identifies the GPU to other drivers, so that video is decoded on the same GPU.

    `uuid`, `target` and `allocator` are read only after `initialize` has been called.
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
        """The part of `name` before any colon, such as "cl" for "cl:1"."""
        return self.name.partition(":")[0]

    @property
    def is_gpu(self) -> bool:
        """Whether the device ranks ahead of OpenCL on the CPU. A run processes more frames at once on a GPU."""
        return self.rank < RANK_OPENCL_CPU

    def is_supported(self) -> bool:
        """Returns whether the device can be used on this machine. If not, `problem` says why."""
        return self.problem is None

    @abstractmethod
    def initialize(self) -> None:
        """Opens the driver. It is called once, before any other use."""

    @abstractmethod
    def setup_context(self, slots: int) -> Context:
        """Returns a `Context` with the queues and threads for one run, which submits to slots 0 to `slots - 1`."""

    def setup_tracing(self, slots: int) -> Context | None:
        """Returns a `Context` that records the commands of its `TracedJob`s, or None to have whole jobs timed."""
        return None

    @abstractmethod
    def allocator(self) -> Allocator:
        """Returns the device's `Allocator`, which must be the same object on every call."""

    @abstractmethod
    def create_tensor(self, nbytes: int) -> DeviceTensor:
        """Allocates device memory, and returns it as any object.

        The memory may be uninitialised. It is freed when the object is no longer referenced.
        """

    @abstractmethod
    def create_subtensor(self, parent: DeviceTensor, offset: int, nbytes: int) -> DeviceTensor:
        """Returns part of a tensor, which shares its memory. `offset` respects the memory manager's alignment."""

    def precompile(self, steps: Iterable[Step]) -> None:  # noqa: B027
        """Announces that these steps will probably be validated and configured soon. By default it does nothing.

        Override it to start compiling the steps in parallel. It must not wait for the compiler, and must not raise an
        error because of a faulty step.
        """

    def import_memory(self, memory: ForeignMemory) -> DeviceTensor | None:
        """Returns a tensor that uses another driver's memory directly, or None if this device cannot share that memory.

        The runtime submits a job that reads part of the memory only after the other driver has finished writing that
        part. It lets the other driver write there again only after the job has ended.
        """
        return None

    def validate(self, step: Step) -> str | None:
        """Returns the reason why this device cannot run `step`, or None if it can."""
        return obstacle(step, self.target)

    @abstractmethod
    def configure(self, step: Step) -> Function:
        """Renders and compiles a step that `validate` accepted."""

    def create_memory_manager(self, affinity: Affinity) -> MemoryManager:
        """Returns the `MemoryManager` that plans a stage's scratch memory. Override it to change the alignment."""
        return MemoryManager(affinity, max_block=self.target.max_buffer_bytes)
