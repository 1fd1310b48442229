"""The reader of pipes on macOS and Windows, whose reads cannot be cancelled."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from aclflow.io.video import pipes

STREAM = bytes(range(256)) * 8


@pytest.fixture
def fifo(tmp_path, monkeypatch):
    monkeypatch.setattr(pipes, "_reader_of", pipes._ThreadedReader.open)
    os.mkfifo(path := tmp_path / "fifo")
    return path


def give_up_on(fifo):
    pipe = pipes.Pipe(str(fifo), 0.001, lambda: False)
    assert pipe.read(1 << 15) == b"" and pipe.timed_out
    pipe.release()
    return pipe._reader


def read_all(fifo):
    pipe = pipes.Pipe(str(fifo), 60, lambda: False)
    try:
        return b"".join(iter(lambda: pipe.read(100), b""))
    finally:
        pipe.release()


@pytest.mark.parametrize("writer_is_first", [False, True])
def test_readers_that_gave_up_take_nothing_from_the_next(fifo, writer_is_first):
    [reader] = {give_up_on(fifo) for _ in range(3)}
    with ThreadPoolExecutor() as pool:
        written = pool.submit(fifo.write_bytes, STREAM)
        if writer_is_first:
            written.result()
        assert read_all(fifo) == STREAM
    reader._thread.close()
    assert not reader._waiting


def test_a_reader_that_gave_up_in_mid_stream_leaves_the_next_a_new_stream(fifo):
    with fifo.open("r+b", buffering=0) as writer:
        writer.write(b"old")
        pipe = pipes.Pipe(str(fifo), 60, lambda: False)
        assert pipe.read(3) == b"old"
        assert pipe._reader.read(3) is None
        pipe.release()
        writer.write(b"old")
    for thread in pipe._reader._thread._threads:
        thread.join()
    with ThreadPoolExecutor() as pool:
        pool.submit(fifo.write_bytes, STREAM)
        assert read_all(fifo) == STREAM
