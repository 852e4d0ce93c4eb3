"""Times sending NumPy's views against `ascontiguousarray` and a send, and prints a table.

A case names the view, the bytes of an element and the KiB of the message, which arrives in a
contiguous array. The two ways take turns within one launch, so that the cores are as near or as far
for both timings of a pair.
"""

import argparse
import functools
import importlib
import math
import re
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

from pingpong import Rounds, bind, numpy, with_objects
from values import main

from comparison import machine

PAIRS, TIMING_SECONDS = 11, 0.005
DTYPES = {1: "u1", 2: "u2", 4: "f4", 8: "f8", 16: "c16"}
# An array is about this long at most, so the cube behind a long face is a slab.
MOST_BYTES = 64 << 20

# From the sides of a square and a depth: an array's shape, and the view of it.
VIEWS: dict[str, Callable[[int, int], tuple[tuple[int, ...], Callable[[Any], Any]]]] = {
    "face0": lambda n, depth: ((depth, n + 2, n + 2), lambda it: it[1, 1:-1, 1:-1]),
    "face1": lambda n, depth: ((n + 2, depth, n + 2), lambda it: it[1:-1, 1, 1:-1]),
    "face2": lambda n, depth: ((n + 2, n + 2, depth), lambda it: it[1:-1, 1:-1, 1]),
    "transpose": lambda n, _: ((n, n), lambda it: it.T),
    "reversed": lambda n, _: ((n, n), lambda it: it[::-1, ::-1]),
    "column": lambda n, depth: ((n * n, depth), lambda it: it[:, 1]),
}
CASES = [f"{view}-{item}B-{kib}KiB" for view in VIEWS for item in DTYPES for kib in (4, 256, 16384)]


def make(case: str, rank: int) -> Any:
    name, item, size = case.split("-")
    dtype = numpy.dtype(DTYPES[int(item.removesuffix("B"))])
    nbytes = int(size.removesuffix("KiB")) << 10
    side = math.isqrt(nbytes // dtype.itemsize)
    shape, cut = VIEWS[name](side, min(side + 2, MOST_BYTES // nbytes))
    view = cut(numpy.ones(shape, dtype))
    values = numpy.random.default_rng(rank).bytes(view.nbytes)
    view[...] = numpy.frombuffer(values, dtype).reshape(view.shape)
    return view


def measure(ep: Any, case: str) -> tuple[float, float, float]:
    """The median ratio of the pairs, and the median µs of each way."""
    peer, view = 1 - ep.rank, make(case, ep.rank)
    target, send, pack = numpy.zeros(view.shape, view.dtype), ep.send, numpy.ascontiguousarray
    puts = (lambda it: send(it, peer)), (lambda it: send(pack(it), peer))
    ways = [with_objects(ep.rank, put, functools.partial(ep.recv, target, peer)) for put in puts]

    def time_one_way(rounds: Rounds, count: int) -> float:
        # The caches still hold the other way's lines.
        rounds(count // 2, view, None)
        start = time.perf_counter()
        rounds(count, view, None)
        return (time.perf_counter() - start) / count / 2

    for rounds in ways:
        target[...] = 0
        rounds(1, view, None)
        if target.tobytes() != make(case, peer).tobytes():
            sys.exit(f"wrong data in {case}")
    count = max(2, int(TIMING_SECONDS / 2 / time_one_way(ways[0], 5)))
    if ep.rank == 0:
        ep.send_array(count, peer)
    else:
        count = ep.recv_array(peer)
    pairs = [[time_one_way(rounds, count) * 1e6 for rounds in ways] for _ in range(PAIRS)]
    ours, theirs = map(median, zip(*pairs, strict=True))
    return median(packed / direct for direct, packed in pairs), ours, theirs


def play(rank: int, _: str, link: Any, cases: list[str]) -> None:
    bind(rank, 1)
    with importlib.import_module("nearwire").join(link, rank, 2) as ep:
        rows = sorted((*measure(ep, case), case) for case in cases)
    if rank == 0:
        print("| view | nearwire, µs one way | ascontiguousarray | ratio |\n|---|--:|--:|--:|")
        for ratio, ours, theirs, case in rows:
            print(f"| {case} | {ours:.2f} | {theirs:.2f} | {ratio:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="PATTERN", help="the cases that match")
    only = parser.parse_args().only
    if not (chosen := [case for case in CASES if re.search(only, case)]):
        parser.error(f"no case matches {only}")
    print(f"{machine.describe(False)}, Python {sys.version.split()[0]}\n", flush=True)
    main(play, "nearwire", chosen)
