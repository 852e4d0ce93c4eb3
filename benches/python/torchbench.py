"""Times torch.distributed over nearwire and over gloo, and prints the ratios against the targets.

The ranks have a process group of each, whose samples alternate. Every call is given fresh input,
and on a GPU the stream is synchronised once a sample.
"""

import argparse
import functools
import importlib
import math
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from comparison import machine

KIB, MIB = 1 << 10, 1 << 20
SAMPLE_SECONDS = 0.05
BACKENDS = ("nearwire", "gloo")
# By operation and bytes, the ratio to reach, or zero.
TARGETS: dict[str, dict[tuple[str, int], float]] = {
    "cpu": {
        **{("allreduce", size): 20 for size in (8, 4 * KIB, 64 * KIB)},
        ("allreduce", MIB): 10,
        ("allreduce", 16 * MIB): 4,
        ("ddp", MIB): 1.5,
    },
    "cuda": {("allreduce", 64 * KIB): 4, ("allreduce", MIB): 4, ("ddp", 16 * MIB): 3},
    "mps": {("allreduce", 64 * KIB): 20, ("allreduce", MIB): 20, ("ddp", 16 * MIB): 4},
}
UNTARGETED = {(op, size): 0.0 for op in ("bcast", "allgather") for size in (8, MIB)}
Step = Callable[[], None]


def collective(op: str, nbytes: int, device: str, group: Any) -> Step:
    rank, size = group.rank(), group.size()
    own = torch.empty(nbytes // 4, device=device)
    gathered = own.new_empty(size * len(own))
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    call, arguments, wanted = {
        "allreduce": (dist.all_reduce, (own,), [size * (size + 1) / 2]),
        "bcast": (dist.broadcast, (own, 0), [1.0]),
        "allgather": (gather, (gathered, own), [it + 1.0 for it in range(size)]),
    }[op]

    def step() -> None:
        own.fill_(rank + 1)
        call(*arguments, group=group)

    step()
    if not torch.equal(arguments[0].cpu(), torch.tensor(wanted).repeat_interleave(len(own))):
        raise SystemExit(f"{op} of {nbytes} bytes gave a wrong result")
    return step


def training(nbytes: int, device: str, group: Any) -> Step:
    width = math.isqrt(nbytes // 16)
    layers = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(4))).to(device)
    model = torch.nn.parallel.DistributedDataParallel(layers, process_group=group)
    optimiser = torch.optim.SGD(model.parameters(), 1e-3)
    batch = torch.randn(8, width, device=device) + group.rank()

    def step() -> None:
        optimiser.zero_grad()
        model(batch).square().mean().backward()
        optimiser.step()

    step()
    dist.broadcast(first := layers[0].weight.detach().clone(), 0, group)
    if not torch.equal(first, layers[0].weight):
        raise SystemExit("the ranks have trained to different weights")
    return step


def sample(step: Step, rounds: int, device: str) -> float:
    """The slowest rank's seconds for one step."""
    dist.barrier()
    began = time.perf_counter()
    for _ in range(rounds):
        step()
    if device == "cuda":
        torch.cuda.synchronize()
    seconds = torch.tensor((time.perf_counter() - began) / rounds, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def measure(steps: list[Step], options: argparse.Namespace) -> list[float]:
    """The median of each, in microseconds."""
    estimates = [min(sample(step, 3, options.device) for _ in range(2)) for step in steps]
    plans = [
        (step, int(SAMPLE_SECONDS / it) + 2) for step, it in zip(steps, estimates, strict=True)
    ]
    samples = [[sample(*plan, options.device) for plan in plans] for _ in range(options.samples)]
    return [statistics.median(column) * 1e6 for column in zip(*samples, strict=True)]


def rank_main(rank: int, store: str, options: argparse.Namespace) -> None:
    importlib.import_module("nearwire.torch")
    torch.set_num_threads(1)
    dist.init_process_group(
        "nearwire", f"file://{store}", timedelta(seconds=60), options.ranks, rank
    )
    groups = [dist.new_group(backend=it, timeout=timedelta(seconds=60)) for it in BACKENDS]
    uses_mps = options.device == "cuda" and "CUDA_MPS_PIPE_DIRECTORY" in os.environ
    say: Callable[..., None] = print if rank == 0 else lambda *_: None
    say(f"{machine.describe(options.device == 'cuda')}{', MPS' * uses_mps}")
    say(f"PyTorch {torch.__version__}, {options.ranks} ranks\n")
    say("| call | bytes | nearwire, µs | gloo, µs | ratio | target |\n|---|--:|--:|--:|--:|---|")
    for (op, nbytes), target in (
        TARGETS["mps" if uses_mps else options.device] | UNTARGETED
    ).items():
        if not re.search(options.only, f"{op} {nbytes}"):
            continue
        make = training if op == "ddp" else functools.partial(collective, op)
        ours, theirs = measure([make(nbytes, options.device, it) for it in groups], options)
        verdict = f"{target}: {'reached' if theirs > target * ours else 'missed'}" if target else ""
        say(f"| {op} | {nbytes} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f} | {verdict} |")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--ranks", type=int, default=2, choices=range(1, 65), metavar="N")
    parser.add_argument("--samples", type=int, default=5, choices=range(1, 100), metavar="N")
    parser.add_argument("--only", default="", metavar="PATTERN", help='as in "allreduce 8$"')
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(rank_main, (f"{folder}/store", options), options.ranks)


if __name__ == "__main__":
    main()
