"""Collectives on a real NVIDIA GPU, with or without MPS. One job of eight does it all, since
importing PyTorch takes longer than the rest."""

import functools
import importlib
import os
import time
from datetime import timedelta

import collecting
import numpy as np
import pytest
from cards import needs, run_on_card
from collecting import PATIENCE, blocking, check_ops, check_patterns, enqueued, expect, started
from test_cuda_channels import CuPy, Torch, noted

DTYPES = {CuPy: "?bHiLefdFD", Torch: "?BlefD"}


def check_current_stream(member, call, library):
    """The call comes after slow work on a stream that the default stream does not wait for."""
    buffer = library.upload(np.zeros(100_000, "f4"))
    # A kernel's first launch waits for those that run.
    buffer += 0
    library.download(buffer)
    with library.using(library.new_stream()):
        if member.rank == 0:
            library.delay()
        buffer += 1
        call("allreduce", buffer)
        expect(library, buffer, np.full(100_000, member.size, "f4"), "the sum")


def check_replays(link, library):
    own, total, gathered = (library.upload(np.zeros(it, "i8")) for it in (9, 9, 9 * link.size))

    def step(own=own):
        own += link.rank + 1
        link.allreduce(own, out=total)
        link.barrier()
        link.allgather(own, out=gathered)

    step()
    link.synchronize(timeout=PATIENCE)
    replay = library.capture(step)
    for _ in range(19):
        replay()
    link.synchronize(timeout=PATIENCE)
    wanted = 20 * np.arange(1, link.size + 1)
    expect(library, total, np.full(9, wanted.sum()), "the sum")
    expect(library, gathered, wanted.repeat(9), "the parts")


def check_member(member, call, library):
    check_patterns(member, call, library, 3, uneven=False)
    check_patterns(member, call, library, 70_001, uneven=True)
    collecting.check_views(member, call, library)
    check_current_stream(member, call, library)
    if member.size < 8:
        check_ops(member, call, library, DTYPES[type(library)])


def check_group(group, library):
    with noted(f"blocking calls of {group}"):
        check_member(group, blocking(group), library)
    with noted(f"requests of {group}"):
        check_current_stream(group, started(group), library)
    with group.channel(call_timeout=PATIENCE, timeout=PATIENCE) as link, noted(link):
        assert link.rung == "device-slots", link.passed_over
        check_member(link, enqueued(link), library)
        check_replays(link, library)
        # Longer than a ring.
        terms = np.arange((6 << 20) + 1, dtype="i4")
        enqueued(link)("allreduce", buffer := library.upload(terms + link.rank))
        expect(library, buffer, terms * link.size + sum(range(link.size)), "a long sum")


def check_no_host_wait(torch, dist):
    """Rank 0 enqueues its calls while the others wait to hear that it has."""
    ones, word = torch.ones(1000, device="cuda"), torch.zeros(1)
    if dist.get_rank() > 0:
        dist.broadcast(word, 0)
    dist.all_reduce(ones)
    work = dist.all_reduce(ones, async_op=True)
    future = work.get_future()
    if "CUDA_MPS_PIPE_DIRECTORY" in os.environ:
        work.wait()
    if dist.get_rank() == 0:
        assert not work.is_completed()
        dist.broadcast(word, 0)
    future.wait()
    assert ones.tolist() == [dist.get_world_size() ** 2] * 1000


def check_timed_wait(torch, dist):
    """A wait with a timeout holds the host. Rank 1 never makes the pair's last call."""
    pair, ones = dist.new_group([0, 1]), torch.ones(1000, device="cuda")
    if dist.get_rank() < 2:
        dist.all_reduce(ones, group=pair)
        time.sleep(0.3 * dist.get_rank())
        work = dist.all_reduce(ones, group=pair, async_op=True)
        assert work.wait(timedelta(seconds=PATIENCE)) and work.is_completed()
        assert ones.tolist() == [4] * 1000
        dist.barrier(pair)
    if dist.get_rank() == 0:
        work = dist.all_reduce(ones, group=pair, async_op=True)
        with pytest.raises(dist.DistBackendError, match="rank 0 gave up waiting"):
            work.wait(timedelta(seconds=0.2))
        torch.cuda.synchronize()
    dist.barrier()


def check_capture(torch, dist):
    ones, graph = torch.ones(1000, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(ones)
        dist.all_reduce(ones, async_op=True).wait()
    graph.replay()
    graph.replay()
    dist.barrier()
    assert ones.tolist() == [dist.get_world_size() ** 4] * 1000


def rank(store, ep):
    began = time.monotonic()

    def passed(what):
        ep.barrier(timeout=120)
        if ep.rank == 0:
            print(f"{time.monotonic() - began:5.1f} s: {what}", flush=True)

    # A device mesh would otherwise choose a GPU by the rank.
    os.environ["LOCAL_RANK"] = "0"
    jobs = importlib.import_module("distributing")
    torch, dist = jobs.torch, jobs.dist
    torch.cuda.set_device(0)
    jobs.start(store, ep.rank, ep.size)
    libraries = [CuPy(), Torch()]
    for library in libraries:
        library.delay()
    torch.cuda.synchronize()
    passed("started")
    # The two small groups run side by side.
    for groups in ([[1, 0], [2, 4, 3]], [range(8)]):
        for library in libraries:
            for members in groups:
                if ep.rank in members:
                    with noted(type(library).__name__):
                        check_group(ep.group(members, timeout=PATIENCE), library)
            passed(f"{type(library).__name__} in {groups}")
    jobs.check_collectives("cuda")
    small = [dist.new_group(members) for members in ([0, 1], [2, 3, 4], [5, 6, 7])]
    jobs.check_collectives("cuda", own := small[(ep.rank + 1) // 3])
    check_no_host_wait(torch, dist)
    check_timed_wait(torch, dist)
    check_capture(torch, dist)
    passed("torch.distributed's collectives")
    jobs.check_ddp("cuda", own)
    for check in (
        jobs.check_ddp,
        jobs.check_fsdp,
        jobs.check_dtensor,
        jobs.check_messages,
        jobs.check_timeout,
    ):
        check("cuda")
        passed(check.__name__)
    dist.destroy_process_group()


@needs("cupy", "torch")
def test_collectives_of_two_three_and_eight(tmp_path):
    run_on_card(*[functools.partial(rank, tmp_path / "store")] * 8)
