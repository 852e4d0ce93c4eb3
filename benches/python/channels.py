"""A halo step on a channel: channels.py [--ranks N] [--library cupy,torch] [SIZE...]

A step is the library's smallest kernel, and then a swap of SIZE bytes with both neighbours in a
ring. A sample is 30 steps and one wait, as plain calls or as three replays of a graph of ten. It
prints the median of five samples, per step. It starts its own ranks.
"""

import argparse
import importlib
import multiprocessing
import statistics
import sys
import time
import uuid
from collections.abc import Callable
from typing import Any

import nearwire

STEPS, REPLAYS, SAMPLES, PATIENCE = 10, 3, 5, 30
Work = Callable[[], object]


class CuPy:
    def __init__(self) -> None:
        self.cupy: Any = importlib.import_module("cupy")
        self.stream = self.cupy.cuda.Stream(non_blocking=True)
        self.stream.use()
        source = 'extern "C" __global__ void stamp(double *out) { *out += 1; }'
        self.kernel = self.cupy.RawKernel(source, "stamp")

    def full(self, count: int, value: float) -> Any:
        return self.cupy.full(count, value, "float64")

    def stamper(self, array: Any) -> Work:
        return lambda: self.kernel((1,), (1,), (array,))

    def capture(self, work: Work) -> Work:
        self.stream.begin_capture()
        work()
        graph = self.stream.end_capture()
        return lambda: graph.launch(self.stream)


class Torch:
    def __init__(self) -> None:
        self.torch: Any = importlib.import_module("torch")
        self.torch.cuda.set_stream(self.torch.cuda.Stream())

    def full(self, count: int, value: float) -> Any:
        return self.torch.full((count,), value, dtype=self.torch.float64, device="cuda")

    def stamper(self, array: Any) -> Work:
        first, one = array[:1], self.full(1, 1)
        return lambda: first.add_(one)

    def capture(self, work: Work) -> Work:
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            work()
        return lambda: graph.replay()


LIBRARIES: dict[str, Callable[[], CuPy | Torch]] = {"cupy": CuPy, "torch": Torch}


def measure(
    ep: nearwire.Endpoint, link: nearwire.Channel, library: CuPy | Torch, mode: str, size: int
) -> tuple[float, float]:
    """The seconds of a step, and those of them that the host took to enqueue it."""
    count, up, down = max(size // 8, 1), (ep.rank + 1) % ep.size, (ep.rank - 1) % ep.size
    upward, downward = library.full(count, ep.rank + 1), library.full(count, -ep.rank - 1)
    below, above = library.full(count, 0), library.full(count, 0)
    sends, recvs = [(upward, up), (downward, down)], [(below, down), (above, up)]
    stamp = library.stamper(upward)

    def steps() -> None:
        for _ in range(STEPS):
            stamp()
            link.exchange(sends, recvs)

    steps()
    link.synchronize(PATIENCE)
    work = library.capture(steps) if mode == "graph-halo" else steps
    times, host_times = [], []
    for _ in range(SAMPLES):
        ep.barrier(timeout=PATIENCE)
        started = time.perf_counter()
        for _ in range(REPLAYS):
            work()
        host_times.append(time.perf_counter() - started)
        link.synchronize(PATIENCE)
        times.append(time.perf_counter() - started)
    below[:1] -= STEPS * (1 + SAMPLES * REPLAYS)
    if not ((below == down + 1).all() and (above == -up - 1).all()):
        raise SystemExit(f"rank {ep.rank} has wrong data after {mode} of {size} bytes")
    step, host = (statistics.median(it) / (REPLAYS * STEPS) for it in (times, host_times))
    return step, host


def run_rank(name: str, job: str, rank: int, ranks: int, sizes: list[int]) -> None:
    library = LIBRARIES[name]()
    with nearwire.join(job, rank, ranks) as ep:
        ring = [(rank + 1) % ranks, (rank - 1) % ranks]
        with ep.group(timeout=PATIENCE).channel(ring, timeout=PATIENCE) as link:
            lines = [f"{name}, {ranks} ranks, {link.rung}, taking turns: {link.takes_turns}"]
            for mode in ("stream-halo", "graph-halo"):
                times = {size: measure(ep, link, library, mode, size) for size in sizes}
                for at, where in enumerate(("device", "  enqueueing")):
                    cells = (f"{size}={it[at] * 1e6:.1f}" for size, it in times.items())
                    lines.append(f"{where} {mode} (us): {' '.join(cells)}")
    if rank == 0:
        print(*lines, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--library", default=",".join(LIBRARIES))
    parser.add_argument("sizes", type=int, nargs="*", default=[8, 4096, 65536, 1 << 20, 16 << 20])
    options, spawn = parser.parse_args(), multiprocessing.get_context("spawn")
    for name in options.library.split(","):
        job = f"channels-{uuid.uuid4()}"
        ranks = [
            spawn.Process(target=run_rank, args=(name, job, rank, options.ranks, options.sizes))
            for rank in range(options.ranks)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        if any(process.exitcode for process in ranks):
            sys.exit(1)


if __name__ == "__main__":
    main()
