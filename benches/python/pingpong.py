"""One launch of one contestant: pingpong.py host|cuda NAME SIZE...

For each size it checks every byte both ways, and prints the median of five timings.
"""

import importlib
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from comparison import machine

numpy: Any = importlib.import_module("numpy")

TIMINGS = 5
TIMING_SECONDS = 0.05

# Plays that many rounds with an outgoing and an incoming array, and gives what came last.
Rounds = Callable[[int, Any, Any], Any]


def with_calls(rank: int, send: Any, receive: Any) -> Rounds:
    """nearwire and mpi4py, whose calls both take a buffer and a peer."""
    peer = 1 - rank

    def rounds(count: int, mine: Any, theirs: Any) -> Any:
        if rank == 0:
            for _ in range(count):
                send(mine, peer)
                receive(theirs, peer)
        else:
            for _ in range(count):
                receive(theirs, peer)
                send(mine, peer)
        return theirs

    return rounds


def with_mpi(mpi: Any) -> Rounds:
    """Naming the type spares mpi4py the buffer's format."""
    calls = with_calls(mpi.COMM_WORLD.rank, mpi.COMM_WORLD.Send, mpi.COMM_WORLD.Recv)
    return lambda count, mine, theirs: calls(count, [mine, mpi.BYTE], [theirs, mpi.BYTE])[0]


def with_pipe_bytes(rank: int, pipe: Any) -> Rounds:
    """A pipe at its best: its calls for bytes pickle nothing."""
    send, receive = pipe.send_bytes, pipe.recv_bytes_into

    def rounds(count: int, mine: Any, theirs: Any) -> Any:
        for _ in range(count):
            if rank == 0:
                send(mine)
            receive(theirs)
            if rank == 1:
                send(mine)
        return theirs

    return rounds


def with_objects(rank: int, put: Any, get: Any) -> Rounds:
    """A pipe as it is mostly used, or a queue.

    A queue hands over a view of the sender's tensor, and is spared the copy out of that.
    """

    def rounds(count: int, mine: Any, theirs: Any) -> Any:
        for _ in range(count):
            if rank == 0:
                put(mine)
            theirs = get()
            if rank == 1:
                put(mine)
        return theirs

    return rounds


def values(size: int, rank: int) -> Any:
    return numpy.random.default_rng([size, rank]).integers(0, 256, size, dtype=numpy.uint8)


def measure(rank: int, rounds: Rounds, make: Callable[[Any], Any], sizes: list[int]) -> None:
    def check(got: Any) -> None:
        if not numpy.array_equal(got.cpu() if hasattr(got, "cpu") else got, values(size, 1 - rank)):
            sys.exit(f"wrong data at {size} bytes")

    def time_one_way(count: int) -> float:
        start = time.perf_counter()
        rounds(count, mine, theirs)
        return (time.perf_counter() - start) / count / 2

    for size in sizes:
        mine, theirs = make(values(size, rank)), make(numpy.zeros(size, numpy.uint8))
        check(rounds(1, mine, theirs))
        time_one_way(100)
        # Both take rank 0's count.
        count = numpy.array([max(10, int(TIMING_SECONDS / 2 / time_one_way(50)))])
        offered = make(count.view(numpy.uint8))
        heard = rounds(1, offered, make(numpy.zeros(8, numpy.uint8)))
        count = count if rank == 0 else numpy.array(heard.tolist(), numpy.uint8).view(count.dtype)
        times = [time_one_way(int(count[0])) for _ in range(TIMINGS)]
        check(rounds(1, mine, theirs))
        # A queue's tensor must outlive the other side's look at it.
        rounds(1, offered, make(numpy.zeros(8, numpy.uint8)))
        if rank == 0:
            print(f"time {size} {statistics.median(times) * 1e6}", flush=True)


def bind(rank: int, width: int) -> None:
    """Gives a rank `width` cores of its own, as far as there are any."""
    cores = machine.cores()
    os.sched_setaffinity(0, cores[rank % len(cores) :: 2][:width])


def play(rank: int, suite: str, name: str, link: Any, sizes: list[int]) -> None:
    make: Callable[[Any], Any] = numpy.array
    if suite == "cuda":
        torch = importlib.import_module("torch")

        def upload(array: Any) -> Any:
            tensor = torch.from_numpy(array).cuda()
            torch.cuda.synchronize()
            return tensor

        make = upload
    # A queue has a thread that feeds it, and CUDA has threads too.
    bind(rank, 4 if suite == "cuda" else 1)
    if name == "pipe-bytes":
        return measure(rank, with_pipe_bytes(rank, link[rank]), make, sizes)
    if name == "pipe":
        return measure(rank, with_objects(rank, link[rank].send, link[rank].recv), make, sizes)
    if name == "queue":
        measure(rank, with_objects(rank, link[1 - rank].put, link[rank].get), make, sizes)
        link[2].wait()
        return None
    with importlib.import_module("nearwire").join(link, rank, 2) as ep:

        def in_heap(array: Any) -> Any:
            shared = ep.alloc(array.size)
            shared[:] = array
            return shared

        rounds = with_calls(rank, ep.send, ep.recv)
        return measure(rank, rounds, make if name == "nearwire" else in_heap, sizes)


def main(suite: str, name: str, sizes: list[int]) -> None:
    if name == "mpi4py":
        bind(rank := int(os.environ["OMPI_COMM_WORLD_RANK"]), 1)
        # It asks for MPI_THREAD_MULTIPLE otherwise, which takes locks.
        importlib.import_module("mpi4py").rc.threads = False
        return measure(rank, with_mpi(importlib.import_module("mpi4py.MPI")), numpy.array, sizes)
    if suite == "cuda":
        importlib.import_module("torch.multiprocessing")
    context = multiprocessing.get_context("fork")
    link: Any = f"pingpong-{os.getpid()}"
    if name.startswith("pipe"):
        link = context.Pipe()
    elif name == "queue":
        link = context.Queue(), context.Queue(), context.Barrier(2)
    other = context.Process(target=play, args=(1, suite, name, link, sizes), daemon=True)
    other.start()
    play(0, suite, name, link, sizes)
    other.join()
    sys.exit(other.exitcode)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], [int(size) for size in sys.argv[3:]])
