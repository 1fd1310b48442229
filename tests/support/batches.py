"""Binds a plan to the tensors of several sources, as the runtime does, so that a test can submit batches."""

from contextlib import closing

import numpy as np

from aclflow import Graph, Param
from aclflow import nodes as n
from aclflow.backend import HostView, Job
from aclflow.compiler.hoisting import HostExpression
from aclflow.compiler.program import lower
from aclflow.graph.records import pack_records, unpack_records
from aclflow.graph.spec import describe
from aclflow.ir.settings import current
from aclflow.ir.state import Counter


def on_host(backend, array):
    block = backend.allocator().allocate_host(array.nbytes)
    block.memory[: array.nbytes] = array.reshape(-1).view(np.uint8)
    return HostView(block.memory[: array.nbytes], block)


class Plan:
    """The compiled steps of `build`, for inputs like `examples`."""

    def __init__(self, backend, build, *examples, format=None):
        sources = [n.input(f"in{number}") for number in range(len(examples))]
        built = build(*sources)
        results = built if isinstance(built, tuple | list) else [built]
        self.ports = [source._port for source in sources]
        nodes = Graph(**{f"out{k}": each for k, each in enumerate(results)})._checked.nodes
        nodes = [node for node in nodes if all(node is not port.node for port in self.ports)]
        specs = {
            port: describe(x.shape, x.dtype, format) for port, x in zip(self.ports, examples, strict=True)
        }
        self.backend = backend
        self.program = lower(nodes, specs, [each._port for each in results], backend.kind, backend.target)
        self.functions = [backend.configure(step) for step in self.program.steps]
        self.launches = sum(function.launches for function in self.functions)

    def arguments(self, fresh=False, params=()):
        """The scalars of a source's first frame if `fresh`, and else of a later one."""

        def value_of(source):
            if isinstance(source, HostExpression):
                return {param: value_of(param) for param in source.params}
            return dict(params).get(source, source.value) if isinstance(source, Param) else fresh

        return {each: each.derive(value_of(each.source)) for f in self.functions for each in f.arguments}

    def bind(self, count):
        """`count` sources, whose tensors are cut from one buffer for each storage."""
        backend, tensors = self.backend, [{} for _ in range(count)]
        alignment = backend.create_memory_manager("offset").alignment
        for storage in {*self.program.ports, *(each for f in self.functions for each in f.storages)}:
            stride = -(-storage.spec.nbytes // alignment) * alignment
            common = backend.create_tensor(stride * count)
            for number, own in enumerate(tensors):
                own[storage] = backend.create_subtensor(common, number * stride, storage.spec.nbytes)
        return [Source(self, own) for own in tensors]


class Source:
    """One long-lived `job`, with the host memory of its inputs and outputs."""

    def __init__(self, plan, tensors):
        self._plan, self._tensors, program = plan, tensors, plan.program
        self._inputs = {port: self._transfer(storage) for port, storage in program.inputs.items()}
        self._outputs = [(view.spec, self._transfer(view.storage)) for view in program.outputs.values()]
        uploads = list(self._inputs.values())
        for storage, table in program.tables.items():
            uploads.append(self._transfer(storage))
            values = np.ascontiguousarray(table.derive(*map(current, table.params)))
            uploads[-1][0].memory[: values.nbytes] = values.reshape(-1).view(np.uint8)
        for carried in program.states:
            if isinstance(carried.state, Counter):  # The runtime starts these, and no kernel does.
                zero = on_host(plan.backend, np.zeros(1, np.int32))
                with closing(plan.backend.setup_context(1)) as context:
                    run_batch(context, [Job([(zero, tensors[carried.state.storage])], (), {}, {}, ())])
        instances = [function.instantiate() for function in plan.functions]
        downloads = [transfer for _, transfer in self._outputs]
        self.job = Job(uploads, instances, tensors, plan.arguments(fresh=True), downloads)

    def _transfer(self, storage):
        backend = self._plan.backend
        view = on_host(backend, np.zeros(storage.spec.nbytes, np.uint8))
        if backend.allocator().shares_memory:
            self._tensors[storage] = backend.allocator().share(view)
        return view, self._tensors[storage]

    def load(self, *arrays):
        """Writes the next frame's inputs, and returns the job."""
        for port, array in zip(self._plan.ports, arrays, strict=True):
            memory = self._inputs[port][0].memory
            if array.dtype.names:
                pack_records(array, len(array), memory)
            else:
                memory[:] = array.reshape(-1).view(np.uint8)
        return self.job

    def take(self):
        """Returns the outputs of the frame that has ended, and carries its states over to the next."""
        tensors = self._tensors
        for _, state, after, in_place in self._plan.program.states:
            if not in_place:
                tensors[state.storage], tensors[after] = tensors[after], tensors[state.storage]
        self.job.arguments = self._plan.arguments()
        return [
            unpack_records(view.memory, spec.dtype)[0]
            if spec.records
            else view.memory[: spec.nbytes].copy().view(spec.dtype).reshape(spec.shape)
            for spec, (view, _) in self._outputs
        ]


def run_batch(context, jobs, slot=0):
    for completion in context.submit_batch(slot, jobs):
        completion.result()


def check_batches(backend, case, count=3, frames=2):
    """Fails unless batches give what separate jobs do. It returns the plan and the number of launches saved."""
    plan, context = Plan(backend, case.build, *case.inputs, format=case.format), backend.setup_context(2)
    together, apart = plan.bind(count), plan.bind(count)
    try:
        for frame in range(frames):
            inputs = [[np.roll(x, k + 2 * frame, k % x.ndim) for x in case.inputs] for k in range(count)]
            jobs = [source.load(*each) for source, each in zip(together, inputs, strict=True)]
            run_batch(context, jobs[:: -1 if frame else 1], frame % 2)
            for merged, alone, each in zip(together, apart, inputs, strict=True):
                context.submit(0, alone.load(*each)).result()
                for ours, theirs in zip(merged.take(), alone.take(), strict=True):
                    np.testing.assert_equal(ours.tolist(), theirs.tolist())
    finally:
        context.close()
    return plan, context.saved_launches
