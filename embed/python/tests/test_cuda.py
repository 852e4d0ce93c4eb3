"""PyTorch and CuPy on a real NVIDIA GPU. `scripts/gpu-bundle python` packs them for one.

Importing PyTorch is slow, so each test is one job that makes several checks.
"""

import asyncio
import multiprocessing
import os
import sys

import numpy as np
import pytest
from cards import DEADLINE, needs
from producers import DLPack
from ranks import LONG, hear, job_name, pattern, run_processes, same, tell

import nearwire

SIZES = [8, 4096, LONG + 8, 48 * LONG]
# About a quarter of a second.
CYCLES = 500_000_000


class Torch:
    def __init__(self):
        import torch

        self.lib, self.stream = torch, torch.cuda.Stream()
        self.type = torch.Tensor

    def upload(self, array):
        return self.lib.from_numpy(array).cuda()

    def download(self, array):
        assert array.is_cuda
        return array.cpu().numpy()

    def aside(self):
        self.lib.cuda.synchronize()
        return self.lib.cuda.stream(self.stream)

    def stall(self):
        self.lib.cuda._sleep(CYCLES)

    def is_busy(self):
        return not self.stream.query()


class CuPy:
    def __init__(self):
        import cupy

        self.lib, self.stream = cupy, cupy.cuda.Stream(non_blocking=True)
        self.type, self.upload, self.download = cupy.ndarray, cupy.asarray, cupy.asnumpy
        spin = f"long long t = clock64(); while (clock64() - t < {CYCLES});"
        self.kernel = cupy.RawKernel(f'extern "C" __global__ void stall() {{ {spin} }}', "stall")

    def aside(self):
        self.lib.cuda.Device().synchronize()
        return self.stream

    def stall(self):
        self.kernel((1,), (1,), ())

    def is_busy(self):
        return not self.stream.done


def check_transfers(ep, gpu, rungs):
    peer = 1 - ep.rank
    for seed, nbytes in enumerate(SIZES):
        out = gpu.upload(np.zeros(nbytes, np.uint8))
        request = ep.irecv(out, peer)
        ep.send(gpu.upload(pattern(nbytes, seed + ep.rank)), peer)
        status = request.wait()
        assert status.rung == rungs[seed], (status, status.passed_over)
        same(gpu.download(out), pattern(nbytes, seed + peer))


def check_streams(ep, gpu, wrap):
    """Each side has slow work queued on a side stream when it calls."""
    for nbytes in (8, LONG):
        array, old, new = (gpu.upload(pattern(nbytes, seed)) for seed in range(3))
        # Loading a kernel would wait for the stall.
        old[...] = old * 1
        ep.barrier()
        if ep.rank == 0:
            with gpu.aside():
                gpu.stall()
                array[...] = new
                assert gpu.is_busy()
                ep.send(wrap(array), 1)
            ep.send(new, 1)
        else:
            ep.recv(old, 0)
            same(gpu.download(old), pattern(nbytes, 2))
            ep.probe(0)
            with gpu.aside():
                gpu.stall()
                old[...] = array
                array[...] = old
                assert gpu.is_busy()
                ep.recv(wrap(array), 0)
            gpu.stream.synchronize()
            same(gpu.download(old), pattern(nbytes, 0))
            same(gpu.download(array), pattern(nbytes, 2))


def check_arrays(ep, gpu):
    value = {"long": pattern(4 * LONG).view("i4").reshape(4, -1), "short": np.arange(3.0)}
    value |= {"empty": np.zeros((0, 2), "f2"), "scalar": np.array(7, "i1")}
    if ep.rank == 0:
        for _ in range(2):
            ep.send_array({key: gpu.upload(array) for key, array in value.items()}, 1)
        ep.send_array(value, 1)
        return
    as_sent = ep.recv_array()
    on_host = ep.recv_array(device="cpu")
    from_host = asyncio.run(ep.recv_array_async(device="cuda"))
    for key, array in value.items():
        same(np.asarray(on_host[key]), array)
        for got in (as_sent[key], from_host[key]):
            assert type(got) is gpu.type
            same(gpu.download(got), array)


def check_cancel(ep, gpu):
    if ep.rank == 0:
        ep.send(gpu.upload(pattern(LONG)), 1)
        return tell(ep, 1)
    first, second = (gpu.upload(np.zeros(LONG, np.uint8)) for _ in range(2))
    request = ep.irecv(first, 0, 0)
    hear(ep, 0)
    assert request.cancel()
    ep.recv(second, 0, 0)
    same(gpu.download(second), pattern(LONG))


def rank_with(library, allocator, early, rungs, job, rank):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = allocator
    gpu = library() if early else None
    with nearwire.join(job, rank, 2, join_timeout=DEADLINE) as ep:
        assert early or not {"torch", "cupy"} & {*sys.modules}
        gpu = gpu or library()
        if "Async" in allocator:
            assert gpu.lib.cuda.get_allocator_backend() == "cudaMallocAsync"
        check_transfers(ep, gpu, rungs)
        if "expandable" in allocator:
            assert all(segment["is_expandable"] for segment in gpu.lib.cuda.memory_snapshot())
        check_streams(ep, gpu, lambda array: array)
        check_streams(ep, gpu, DLPack)
        check_arrays(ep, gpu)
        check_cancel(ep, gpu)
        if "Async" in allocator:
            ep.make_pool_exportable(0)
            check_transfers(ep, gpu, IPC)
        ep.barrier()


def run_pair(work, *arguments):
    job = job_name()
    calls = [(work, *arguments, job, rank) for rank in (0, 1)]
    run_processes(calls, start="spawn", deadline=DEADLINE)


IPC = ["gpu-ipc"] * len(SIZES)
ALLOCATORS = {
    "backend:native": IPC,
    "backend:cudaMallocAsync": ["staged", "staged", "staged", "gpu-bounce"],
    "expandable_segments:True": IPC,
}
EARLY = pytest.mark.parametrize("early", [True, False], ids=["imported first", "joined first"])


@needs("torch")
@EARLY
@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_torch(allocator, early):
    run_pair(rank_with, Torch, allocator, early, ALLOCATORS[allocator])


@needs("cupy")
@EARLY
def test_cupy(early):
    run_pair(rank_with, CuPy, "", early, IPC)


def mixed_rank(job, rank):
    import cupy
    import torch

    with nearwire.join(job, rank, 2, join_timeout=DEADLINE) as ep:
        values = pattern(LONG)
        managed = cupy.ndarray(LONG, "u1", cupy.cuda.malloc_managed(LONG))
        pinned = torch.zeros(LONG, dtype=torch.uint8).pin_memory()
        halves = torch.arange(100_000, device="cuda").bfloat16()
        if rank == 0:
            managed.set(values)
            ep.send(managed, 1)
            ep.send(pinned.copy_(torch.from_numpy(values)), 1)
            ep.send_array({"x": halves, "y": halves[7]}, 1)
            ep.send_array(managed, 1)
            ep.send_array(halves[:9].float(), 1)
            ep.send(managed[::2], 1)
        else:
            ep.recv(pinned)
            same(pinned.numpy(), values)
            ep.recv(managed)
            same(managed.get(), values)
            got, status = ep.recv_array(with_status=True)
            assert status.rung == "gpu-ipc" and got["x"].dtype == torch.bfloat16
            assert torch.equal(got["x"], halves) and torch.equal(got["y"], halves[7])
            same(ep.recv_array(device=torch.device("cuda", 0)).cpu().numpy(), values)
            same(ep.recv_array(device=cupy.cuda.Device(0)).get(), np.arange(9, dtype="f4"))
            assert ep.recv_bytes() == values[::2].tobytes()
        ep.barrier()


@needs("torch", "cupy")
def test_pinned_and_managed_memory_bfloat16_and_both_libraries():
    run_pair(mixed_rank)


def make_batch(torch, seed):
    rows = 1 + seed * 7919 % 3000
    features = np.random.default_rng(seed).random((rows, 64), np.float32)
    return {"x": torch.from_numpy(features), "y": torch.from_numpy(np.arange(rows) + seed)}


def loader(address, seeds):
    import torch

    with nearwire.open() as ep:
        trainer = ep.connect(address)
        for seed in seeds:
            ep.send_array(make_batch(torch, seed), trainer, tag=seed)


def trainer():
    import torch

    fork = multiprocessing.get_context("fork")
    with nearwire.open() as ep:
        # Two are forked before CUDA starts, and two after.
        loaders = [
            fork.Process(target=loader, args=(ep.address, range(at, 100, 4))) for at in range(4)
        ]
        for process in loaders[:2]:
            process.start()
        model = torch.nn.Linear(64, 8).cuda()
        for process in loaders[2:]:
            process.start()
        seen = []
        for _ in range(100):
            batch, status = ep.recv_array(device="cuda", timeout=60, with_status=True)
            assert status.rung in ("inline", "staged", "gpu-ipc"), status
            wanted = {key: value.cuda() for key, value in make_batch(torch, status.tag).items()}
            assert all(torch.equal(batch[key], wanted[key]) for key in wanted)
            assert torch.equal(model(batch["x"]), model(wanted["x"]))
            seen.append(status.tag)
        assert sorted(seen) == [*range(100)]
        for process in loaders:
            process.join()
            assert process.exitcode == 0


@needs("torch")
def test_forked_loaders_feed_a_model_with_batches_of_changing_shape():
    run_processes([(trainer,)], start="spawn", deadline=DEADLINE)
