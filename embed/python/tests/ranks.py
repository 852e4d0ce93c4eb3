"""Runs the ranks of a test as real processes."""

import asyncio
import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
import time
import traceback
import uuid

import numpy as np
import pytest

import nearwire

DEADLINE = 60
LONG = 1 << 20
# These make the rung of a long message depend on no timing.
STAGED = {"rungs": "-kernel-copy"}
KERNEL_COPY = {"kernel_copy_min": 0}


def pattern(nbytes, seed=0):
    return np.random.default_rng(seed).integers(0, 256, nbytes, dtype=np.uint8)


def same(got, wanted):
    """Asserts that two NumPy arrays agree in type, dtype, shape and every byte."""
    assert (type(got), got.dtype, got.shape) == (np.ndarray, wanted.dtype, wanted.shape)
    assert got.tobytes() == wanted.tobytes()


def job_name():
    return f"test-{uuid.uuid4()}"


def _report(pipe, work, arguments):
    try:
        work(*arguments)
    except BaseException:
        pipe.send(traceback.format_exc())
    else:
        pipe.send(None)


def run_processes(calls, *, start="fork", killed=(), deadline=DEADLINE):
    """Runs each `(work, *arguments)` in a process. Those at `killed` must die without returning."""
    context = multiprocessing.get_context(start)
    pipes, processes, failures = {}, [], []
    try:
        for at, (work, *arguments) in enumerate(calls):
            reader, writer = context.Pipe(duplex=False)
            processes.append(context.Process(target=_report, args=(writer, work, arguments)))
            processes[-1].start()
            writer.close()
            pipes[reader] = at
        end = time.monotonic() + deadline
        while pipes:
            ready = multiprocessing.connection.wait(list(pipes), max(end - time.monotonic(), 0))
            if not ready:
                failures.append(f"processes {[*pipes.values()]} passed the deadline")
                break
            for reader in ready:
                at = pipes.pop(reader)
                try:
                    failure = reader.recv() or ("it returned" if at in killed else None)
                except EOFError:
                    processes[at].join(5)
                    failure = None if at in killed else f"exit code {processes[at].exitcode}"
                if failure:
                    failures.append(f"process {at}: {failure}")
                    end = min(end, time.monotonic() + 5)
    finally:
        for process in processes:
            process.kill()
            process.join()
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


def _rank(work, job, rank, size, settings):
    with nearwire.join(job=job, rank=rank, size=size, **settings) as ep:
        work(ep)


def run(*works, start="fork", killed=(), deadline=DEADLINE, **settings):
    """Runs one rank for each function, which is given its endpoint."""
    job = job_name()
    calls = [(_rank, work, job, rank, len(works), settings) for rank, work in enumerate(works)]
    run_processes(calls, start=start, killed=killed, deadline=deadline)


def in_loop(work):
    return lambda ep: asyncio.run(work(ep))


def tell(ep, peer, tag=999):
    ep.send(b"", peer, tag)


def hear(ep, peer, tag=999):
    ep.recv(bytearray(), peer, tag)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@contextlib.contextmanager
def interrupted():
    """Expects Ctrl-C, which it sends itself, to end the block."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        yield
    timer.join()
