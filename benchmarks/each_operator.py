"""Every operator, with its data on the device, beside OpenCV: python benchmarks/each_operator.py --help"""

import argparse
import dataclasses
import importlib
import pkgutil
import statistics
import time
from contextlib import contextmanager
from unittest import mock

import cases
import cv2
import numpy as np

from aclflow import Graph
from aclflow import nodes as n
from aclflow.backend import Job
from aclflow.devices import catalog

BATCH_SECONDS = 0.02


def all_cases():
    modules = (importlib.import_module(f"cases.{each.name}") for each in pkgutil.iter_modules(cases.__path__))
    return [case for module in modules for case in module.CASES]


def best_time(run_batch, rounds):
    """Seconds for one call, from the fastest of some batches: other load can only add to it."""

    def timed(count):
        began = time.perf_counter()
        run_batch(count)
        return (time.perf_counter() - began) / count

    timed(1)
    count = max(1, min(200, round(BATCH_SECONDS / timed(2))))
    return min(timed(count) for _ in range(rounds))


@contextmanager
def replayable(case, inputs, device):
    """The case's results, and a function that launches its kernels again without any transfer."""
    built = case.graph(*(n.input(f"in{i}", case.format if i == 0 else None) for i in range(len(inputs))))
    streams = built if isinstance(built, tuple | list) else [built]
    named = {f"in{i}": array for i, array in enumerate(inputs)}
    with Graph(**{f"out{i}": s for i, s in enumerate(streams)}).run(device, depth=1, strict=True) as run:
        results = list(run.submit(**named).values())
        context, jobs = run._executor._memory.devices[catalog.resolve(device)].context, []
        submit_batch = context.submit_batch

        def recorded(queue, batch):
            # The runtime changes its jobs in place, so these are copies.
            jobs.extend(Job((), job.functions, dict(job.tensors), job.arguments, ()) for job in batch)
            return submit_batch(queue, batch)

        with mock.patch.object(context, "submit_batch", recorded):
            kept = run.submit(**named)

        def replay(count):
            ends = [
                context.submit(0, dataclasses.replace(job, functions=job.functions * count)) for job in jobs
            ]
            for end in ends:
                end.result()

        yield (results if streams is built else results[0]), replay
        del kept  # the replay writes into its memory


def check(case, ours, theirs):
    if case.agree is not None:
        return case.agree(ours, theirs)
    for mine, other in zip(ours, theirs, strict=True) if isinstance(ours, list) else [(ours, theirs)]:
        np.testing.assert_allclose(
            np.asarray(mine, float), np.asarray(other, float), rtol=0, atol=case.tolerance
        )
    return None


def time_opencv(case, inputs, rounds):
    out = case.opencv(*inputs, out=None)

    def batch(count):
        for _ in range(count):
            case.opencv(*inputs, out=out)
        cv2.ocl.finish()

    return best_time(batch, rounds)


def measure(case, options):
    """Seconds for aclflow, for OpenCV on the CPU with its better number of threads, and for `UMat`."""
    inputs = case.inputs(options.width, options.height)
    with replayable(case, inputs, options.device) as (results, replay):
        ours = best_time(replay, options.rounds)
    if case.opencv is None:
        return ours, None, None
    check(case, results, case.opencv(*inputs, out=None))
    on_cpu = []
    for threads in sorted({1, cv2.getNumberOfCPUs()}):
        cv2.setNumThreads(threads)
        on_cpu.append(time_opencv(case, inputs, options.rounds))
    if not (options.umat and case.umat):
        return ours, min(on_cpu), None
    return ours, min(on_cpu), time_opencv(case, [cv2.UMat(array) for array in inputs], options.rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the cases whose names contain one of these")
    parser.add_argument("--device", default="cl")
    parser.add_argument("--width", type=int, default=1920)
    parser.add_argument("--height", type=int, default=1080)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--umat", action="store_true", help="also time OpenCV's OpenCL path")
    options = parser.parse_args()
    backend = catalog.resolve(options.device)  # first, as OpenCV's loader can hide drivers from later ones
    print(f"{backend.description}, OpenCV {cv2.__version__} on {cv2.getNumberOfCPUs()} cores\n")
    if options.umat and not cv2.ocl.useOpenCL():
        parser.error("OpenCV found no OpenCL GPU")
    print("| Operator | aclflow, ms | OpenCV, ms | Ratio | `UMat`, ms | Ratio |\n|---|--:|--:|--:|--:|--:|")
    ratios, failed = [], []
    for case in all_cases():
        if options.names and not any(name in case.name for name in options.names):
            continue
        try:
            ours, *peers = measure(case, options)
        except Exception as error:
            failed.append(f"{case.name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
            continue
        cells = [f"{peer * 1e3:.3f} | {peer / ours:.2f}" if peer else " | " for peer in peers]
        print(f"| {case.name} | {ours * 1e3:.3f} | {' | '.join(cells)} |", flush=True)
        ratios += [peers[0] / ours] if peers[0] else []
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"\nAgainst OpenCV on the CPU: geometric mean {mean:.2f}, least {min(ratios):.2f}")
    if failed:
        raise SystemExit("\n".join(["Failed:", *failed]))


if __name__ == "__main__":
    main()
