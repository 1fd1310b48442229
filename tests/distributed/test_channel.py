"""Arrays in shared memory, with both ends of the channel in this process."""

import os
import resource
import socket
import threading
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

from aclflow import Error, NodeError
from aclflow.distributed.channel import Channel
from aclflow.distributed.messages import Report


def mappings():
    return Path("/proc/self/maps").read_text().count("memfd:aclflow")


@pytest.fixture
def carry():
    """Gives a function that sends a value from a worker's end, and answers so that the worker learns what is free."""
    with closing(Channel((ends := socket.socketpair())[0])) as worker, closing(Channel(ends[1])) as caller:

        def carry(value):
            sender = threading.Thread(target=worker.send, args=(Report(results=[value]),))
            sender.start()
            [received] = caller.receive().results
            sender.join()
            caller.send(None)
            worker.receive()
            return received

        yield carry


def picture(value, side=300):
    return np.full((side, side), value, np.uint16)


def test_a_steady_stream_uses_the_same_few_segments(carry):
    before = mappings()
    for value in range(50):
        assert (carry(picture(value)) == value).all()
    assert 0 < mappings() - before <= 2 * 3


def test_kept_arrays_never_change_and_hold_no_descriptor_and_few_mappings(carry):
    before, descriptors = mappings(), len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    kept = [carry(picture(value))[5:] for value in range(400)]
    for each in kept:
        each += 1
    assert [(each.min(), each.max()) for each in kept] == [(value + 1, value + 1) for value in range(400)]
    assert mappings() - before <= 2 * 135 and len(os.listdir("/proc/self/fd")) == descriptors  # noqa: PTH208


def test_sizes_that_keep_changing_do_not_pile_up(carry, monkeypatch):
    monkeypatch.setattr("aclflow.distributed.shared_memory._IDLE_BYTES", 2 << 20)
    before = mappings()
    for side in range(300, 600, 5):
        assert carry(picture(side, side)).min() == side
    assert mappings() - before <= 2 * 6


def test_more_arrays_than_one_message_has_descriptors_for(carry):
    assert [each.max() for each in carry([picture(value) for value in range(300)])] == list(range(300))


@contextmanager
def free_descriptors(count):
    """Leaves this process room for only that many more descriptors."""
    limits, taken = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(256, limits[0]), limits[1]))
    try:
        with suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(count):
            os.close(taken.pop())
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for descriptor in taken:
            os.close(descriptor)


def test_the_receiver_needs_one_free_descriptor_and_says_so_if_it_has_none():
    with closing(Channel((ends := socket.socketpair())[0])) as worker, closing(Channel(ends[1])) as caller:
        for _ in range(2):
            worker.send(Report(results=[picture(value) for value in range(10)]))
        with free_descriptors(1):
            assert [each.max() for each in caller.receive().results] == list(range(10))
        with pytest.raises(Error, match="too many files are open"), free_descriptors(0):
            caller.receive()


def test_a_result_that_cannot_be_rebuilt_is_the_functions_error(carry):
    class Unreadable:
        def __reduce__(self):
            return int, ("no number",)

    with pytest.raises(NodeError, match=r"a result cannot be unpickled in the caller.*no number"):
        carry(Unreadable())


def test_an_array_that_a_forked_child_has_is_not_written_over(carry):
    kept, (reading, writing) = [carry(picture(7))], os.pipe()
    if not (child := os.fork()):
        os.read(reading, 1)
        os._exit(int(kept[0].max()))
    kept.clear()
    for _ in range(5):
        carry(picture(9))
    os.write(writing, b"!")
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    os.close(reading), os.close(writing)


def test_a_system_without_anonymous_files_uses_the_socket(carry, monkeypatch):
    monkeypatch.delattr(os, "memfd_create")
    assert (received := carry(picture(3, 1000))).flags.writeable and (received == 3).all()
