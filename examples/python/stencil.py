"""Heat on a periodic 3-D grid: nearwire run -n 8 python stencil.py [--cupy]

Each rank holds a block inside a halo of one cell. The six faces travel as plain views.
With CuPy they go through a channel, and a whole step is captured once and then replayed.
"""

import argparse
import importlib
import math
from typing import Any

import nearwire

np: Any = importlib.import_module("numpy")

BLOCK, STEPS = (24, 32, 40), 10


def arrange(ranks: int) -> list[int]:
    """How many blocks lie along each axis."""
    counts = []
    for axes_left in (3, 2, 1):
        counts.append(
            next(n for n in range(1, ranks + 1) if ranks % n == 0 and n**axes_left >= ranks)
        )
        ranks //= counts[-1]
    return counts[::-1]


def along(block: Any, axis: int, index: int | slice) -> Any:
    """A view with that index on one axis, and no halo on the others."""
    return block[tuple(index if other == axis else slice(1, -1) for other in range(3))]


def exchange(ep: nearwire.Endpoint, block: Any, neighbours: list[tuple[int, int]]) -> None:
    requests = []
    for axis, (below, above) in enumerate(neighbours):
        upward, downward = 2 * axis, 2 * axis + 1
        requests += [
            ep.irecv(along(block, axis, 0), below, upward),
            ep.irecv(along(block, axis, -1), above, downward),
            ep.isend(along(block, axis, -2), above, upward),
            ep.isend(along(block, axis, 1), below, downward),
        ]
    nearwire.wait_all(requests, timeout=30)


def relax(block: Any) -> None:
    shifts = (slice(None, -2), slice(2, None))
    block[1:-1, 1:-1, 1:-1] = sum(along(block, a, by) for a in range(3) for by in shifts) / 6


def replay_steps(
    ep: nearwire.Endpoint, cupy: Any, block: Any, neighbours: list[tuple[int, int]]
) -> None:
    # There are no tags. The receives cross the sends, since one rank may be both neighbours.
    sends, recvs = [], []
    for axis, (below, above) in enumerate(neighbours):
        sends += [(along(block, axis, -2), above), (along(block, axis, 1), below)]
        recvs += [(along(block, axis, 0), below), (along(block, axis, -1), above)]
    link = ep.group(timeout=30).channel([peer for _, peer in sends], timeout=30)
    # A blocking stream waits for the block's upload on the default one.
    with link, cupy.cuda.Stream() as stream:
        # A plain step first, in which CuPy compiles its kernels and fills the stream's pool.
        link.exchange(sends, recvs)
        relax(block)
        stream.begin_capture()
        link.exchange(sends, recvs)
        relax(block)
        step = stream.end_capture()
        for _ in range(STEPS - 1):
            step.launch(stream)
        link.synchronize(timeout=30)


def simulate(ep: nearwire.Endpoint, xp: Any) -> None:
    """Runs on NumPy or CuPy, and checks this rank's block against one process's whole grid."""
    counts = arrange(ep.size)
    ranks = np.arange(ep.size).reshape(counts)
    neighbours = [
        (int(np.roll(ranks, 1, axis).flat[ep.rank]), int(np.roll(ranks, -1, axis).flat[ep.rank]))
        for axis in range(3)
    ]
    corner = np.multiply(np.unravel_index(ep.rank, counts), BLOCK)
    mine = tuple(map(slice, corner, corner + BLOCK))
    whole = np.random.default_rng(0).random(np.multiply(counts, BLOCK))
    block = xp.asarray(np.pad(whole[mine], 1, constant_values=math.nan))

    if xp is np:
        for _ in range(STEPS):
            exchange(ep, block, neighbours)
            relax(block)
    else:
        replay_steps(ep, xp, block, neighbours)

    for _ in range(STEPS):
        whole = sum(np.roll(whole, by, axis) for axis in range(3) for by in (1, -1)) / 6
    result = block if xp is np else block.get()
    np.testing.assert_allclose(result[1:-1, 1:-1, 1:-1], whole[mine], rtol=1e-12)
    ep.barrier(timeout=30)
    if ep.rank == 0:
        print(f"{' x '.join(map(str, counts))} blocks agree with one process after {STEPS} steps")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cupy", action="store_true", help="keep the blocks on the GPU")
    library = importlib.import_module("cupy") if parser.parse_args().cupy else np
    with nearwire.join() as endpoint:
        simulate(endpoint, library)
