"""A data loader, beside the calls of `multiprocessing.Queue` that it replaces."""

import collections
import importlib
import multiprocessing
from typing import Any

import nearwire

np: Any = importlib.import_module("numpy")

WORKERS, BATCHES, AHEAD = 2, 16, 4


def load(address: str, first: int) -> None:
    # Leaving the block waits for the last batches, as a queue's thread does at exit.
    with nearwire.open() as ep:
        trainer = ep.connect(address)
        pending: collections.deque[nearwire.Request] = collections.deque()
        for number in range(first, BATCHES, WORKERS):
            batch = {"number": number, "images": np.full((32, 3, 64, 64), number, "f4")}
            if len(pending) == AHEAD:  # Queue(maxsize=...)
                pending.popleft().wait()
            pending.append(ep.isend_array(batch, trainer))  # queue.put(batch)


def main() -> None:
    with nearwire.open() as ep:  # queue = multiprocessing.Queue(...)
        for first in range(WORKERS):
            multiprocessing.Process(target=load, args=(ep.address, first)).start()
        seen = []
        for _ in range(BATCHES):
            batch = ep.recv_array(timeout=60)  # queue.get(timeout=60)
            assert (batch["images"] == batch["number"]).all()
            seen.append(batch["number"])
        assert sorted(seen) == list(range(BATCHES))
        print(f"trained on {len(seen)} batches")


if __name__ == "__main__":
    main()
