"""Data-parallel least squares: each rank has some rows, and one allreduce joins their gradients."""

import importlib
import multiprocessing
import uuid
from typing import Any

import nearwire

np: Any = importlib.import_module("numpy")

RANKS, ROWS, STEPS = 3, 200, 300
TRUTH = [2.0, -1.0, 0.5]


def train(job: str, rank: int) -> None:
    with nearwire.join(job, rank, RANKS) as ep:
        group = ep.group(timeout=30)
        rows = np.random.default_rng(rank).normal(size=(ROWS, len(TRUTH)))
        labels, weights = rows @ TRUTH, np.random.default_rng().normal(size=len(TRUTH))
        group.broadcast(weights, 0, timeout=30)
        for _ in range(STEPS):
            gradient = rows.T @ (rows @ weights - labels) / ROWS
            group.allreduce(gradient, "average", timeout=30)
            weights -= 0.1 * gradient
        assert np.allclose(weights, TRUTH)
        if rank == 0:
            print("weights:", weights.round(3))


if __name__ == "__main__":
    job = str(uuid.uuid4())
    others = [multiprocessing.Process(target=train, args=(job, rank)) for rank in range(1, RANKS)]
    for process in others:
        process.start()
    train(job, 0)
    for process in others:
        process.join()
