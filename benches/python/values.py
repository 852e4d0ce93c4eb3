"""One launch of one contestant on Python's values: values.py values nearwire|pipe CASE...

For each case it checks what arrives, and prints the median of five timings.
"""

import importlib
import multiprocessing
import os
import statistics
import sys
import time
import types
from collections.abc import Callable
from typing import Any

from pingpong import TIMING_SECONDS, TIMINGS, Rounds, bind, numpy, with_objects

CASES: dict[str, Callable[[], object]] = {
    "array-dict-of-2": lambda: {"x": numpy.arange(4, dtype="f4"), "y": numpy.arange(2)},
    "array-list-of-2000": lambda: [numpy.full(4, at, "f4") for at in range(2000)],
    "object-small-dict": lambda: {"id": "req-1", "top": 3, "scale": 0.5, "tags": ["a", "b"]},
    "object-16MiB": lambda: types.SimpleNamespace(id=7, data=numpy.arange(2 << 20)),
}


def report(rank: int, case: str, rounds: Callable[[int], object], swap: Rounds) -> None:
    """Times rounds. Both ranks take rank 0's count of them, which `swap` carries."""

    def time_one_way(count: int) -> float:
        start = time.perf_counter()
        rounds(count)
        return (time.perf_counter() - start) / count / 2

    time_one_way(5)
    count = max(5, int(TIMING_SECONDS / 2 / time_one_way(5)))
    heard = swap(1, count, None)
    times = [time_one_way(heard if rank else count) for _ in range(TIMINGS)]
    if rank == 0:
        print(f"time {case} {statistics.median(times) * 1e6}", flush=True)


def measure(rank: int, case: str, put: Any, get: Any) -> None:
    value, rounds = CASES[case](), with_objects(rank, put, get)
    got = rounds(1, value, None)
    if repr(got) != repr(value) or not numpy.array_equal(
        *(getattr(it, "data", 0) for it in (got, value))
    ):
        sys.exit(f"wrong data in {case}")
    report(rank, case, lambda count: rounds(count, value, None), rounds)


def play(rank: int, name: str, link: Any, cases: list[str]) -> None:
    bind(rank, 1)
    if name == "pipe":
        for case in cases:
            measure(rank, case, link[rank].send, link[rank].recv)
        return
    with importlib.import_module("nearwire").join(link, rank, 2) as ep:
        for case in cases:
            send, receive = (getattr(ep, f"{it}_{case.split('-')[0]}") for it in ("send", "recv"))
            measure(rank, case, lambda value, send=send: send(value, 1 - rank), receive)


def main(play: Callable[[int, str, Any, list[str]], None], name: str, cases: list[str]) -> None:
    context = multiprocessing.get_context("fork")
    link = context.Pipe() if name == "pipe" else f"values-{os.getpid()}"
    other = context.Process(target=play, args=(1, name, link, cases), daemon=True)
    other.start()
    play(0, name, link, cases)
    other.join()
    sys.exit(other.exitcode)


if __name__ == "__main__":
    main(play, sys.argv[2], sys.argv[3:])
