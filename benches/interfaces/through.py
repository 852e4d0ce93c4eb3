"""through.py host lat|bw SIZE..., as two ranks: the work and the line of `nearwire bench`."""

import importlib
import random
import statistics
import sys
import time
from typing import Any

SAMPLES = 5
SECONDS_PER_SAMPLE = 0.02
WINDOW = 64


def rounds(ep: Any, count: int, there: list[bytearray], back: bytearray) -> float:
    """The seconds for each."""
    peer, first = 1 - ep.rank, there[0]
    start, out, home = (ep.irecv, ep.recv, ep.send) if ep.rank else (ep.isend, ep.send, ep.recv)
    began = time.perf_counter()
    if len(there) == 1:
        for _ in range(count):
            out(first, peer)
            home(back, peer)
    else:
        for _ in range(count):
            for request in [start(buffer, peer) for buffer in there]:
                request.wait()
            home(back, peer)
    return (time.perf_counter() - began) / count


def microseconds_per_message(ep: Any, is_bw: bool, size: int) -> float:
    sizes = [size] * WINDOW + [1] if is_bw else [size] * 2
    full = [random.Random(seed).randbytes(size) for seed, size in enumerate(sizes)]
    there = [bytearray(size if ep.rank else data) for data in full[:-1]]
    back = bytearray(full[-1] if ep.rank else sizes[-1])
    rounds(ep, 3, there, back)
    told = bytearray((int(SECONDS_PER_SAMPLE / rounds(ep, 5, there, back)) + 2).to_bytes(8))
    rounds(ep, 1, [told], bytearray(1))
    samples = [rounds(ep, int.from_bytes(told), there, back) for _ in range(SAMPLES)]
    if [*map(bytes, there), bytes(back)] != full:
        sys.exit(f"wrong data at {size} bytes")
    return statistics.median(samples) * 1e6 / (WINDOW if is_bw else 2)


def main(mode: str, sizes: list[int]) -> None:
    is_bw = mode == "bw"
    with importlib.import_module("nearwire").join() as ep:
        times = {size: microseconds_per_message(ep, is_bw, size) for size in sizes}
        if ep.rank == 0:
            cells = [f"{size}={size / it if is_bw else it:.3f}" for size, it in times.items()]
            print(f"host {mode} ({'MB/s' if is_bw else 'us'}):", *cells)


if __name__ == "__main__":
    main(sys.argv[2], [int(size) for size in sys.argv[3:]])
