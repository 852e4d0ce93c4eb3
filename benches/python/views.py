"""One launch of one contestant on NumPy's views: views.py views nearwire|ascontiguousarray CASE...

A case names the view, the bytes of an element and the KiB of the message, which arrives in a
contiguous array. For each it checks every byte, and prints the median of five timings.
"""

import functools
import importlib
import math
import sys
from collections.abc import Callable
from typing import Any

from pingpong import bind, numpy, with_objects
from values import main, report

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


def measure(ep: Any, name: str, case: str) -> None:
    peer, view = 1 - ep.rank, make(case, ep.rank)
    target, send, pack = numpy.zeros(view.shape, view.dtype), ep.send, numpy.ascontiguousarray
    put = (lambda it: send(it, peer)) if name == "nearwire" else (lambda it: send(pack(it), peer))
    rounds = with_objects(ep.rank, put, functools.partial(ep.recv, target, peer))
    swap = with_objects(ep.rank, lambda count: ep.send_array(count, peer), ep.recv_array)
    report(ep.rank, case, lambda count: rounds(count, view, None), swap)
    if target.tobytes() != make(case, peer).tobytes():
        sys.exit(f"wrong data in {case}")


def play(rank: int, name: str, link: Any, cases: list[str]) -> None:
    bind(rank, 1)
    with importlib.import_module("nearwire").join(link, rank, 2) as ep:
        for case in cases:
            measure(ep, name, case)


if __name__ == "__main__":
    main(play, sys.argv[2], sys.argv[3:])
