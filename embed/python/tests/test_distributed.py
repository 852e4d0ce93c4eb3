"""The back end for torch.distributed, on the CPU."""

import time
from datetime import timedelta

import distributing
import pytest
import torch

# Each rank would otherwise take seconds to import these.
import torch._dynamo
import torch.distributed as dist
import torch.distributed.fsdp
import torch.distributed.tensor
from distributing import equal, run_job
from ranks import die, interrupted, run_processes

from nearwire.torch import _meeting


@pytest.mark.parametrize("size", [1, 3])
def test_collectives(size):
    run_job(size, lambda _: distributing.check_collectives("cpu"))


def test_subgroups_involve_only_their_members():
    def work(rank):
        if rank != 1:
            group = dist.new_group([0, 2], use_local_synchronization=True)
            distributing.check_collectives("cpu", group)
            dist.destroy_process_group(group)
        dist.barrier()

    run_job(3, work)


@pytest.mark.parametrize(
    ("check", "size"), [("messages", 3), ("ddp", 2), ("fsdp", 2), ("dtensor", 4), ("timeout", 2)]
)
def test_a_job(check, size):
    run_job(size, lambda _: getattr(distributing, f"check_{check}")("cpu"))


def test_calls_keep_their_order_and_a_callback_may_make_one():
    def work(rank):
        time.sleep(0.1 * rank)
        first, second, third = (torch.ones(count) for count in (1, 2, 3))
        future = dist.all_reduce(first, async_op=True).get_future()
        future = future.then(lambda _: dist.all_reduce(second, async_op=True).wait())
        dist.all_reduce(third)
        assert future.wait()
        equal(torch.cat([first, second, third]), torch.full((6,), 2.0))

    run_job(2, work)


def test_disagreement_is_an_error_on_both_and_spares_the_group():
    def work(rank):
        with pytest.raises(dist.DistBackendError, match="(16 bytes.*20 bytes|20 bytes.*16 bytes)"):
            dist.all_reduce(torch.ones(4 + rank))
        with pytest.raises(RuntimeError, match="and is not defined for f32"):
            op = [dist.ReduceOp.BAND, dist.ReduceOp.SUM][rank]
            dist.all_reduce(torch.ones(4), op, async_op=True).get_future().wait()
        dist.barrier()

    run_job(2, work)


def test_a_death_fails_the_backward_pass():
    def work(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 3))
        loss = model(torch.ones(3)).sum()
        dist.barrier()
        if rank == 1:
            die()
        with pytest.raises(RuntimeError, match="rank 1"):
            loss.backward()

    run_job(2, work, killed=[1])


def test_a_message_whose_wait_times_out_is_cancelled():
    def work(rank):
        first, second = torch.zeros(1), torch.zeros(1)
        if rank == 1:
            words = r"receive from rank 0 of the group \(tag 3\) was cancelled"
            with pytest.raises(dist.DistBackendError, match=words):
                dist.irecv(first, 0, tag=3).wait(timedelta(seconds=0.05))
        dist.barrier()
        dist.send(torch.ones(1), 1, tag=3) if rank == 0 else dist.recv(second, 0, tag=3)
        assert (first.item(), second.item()) == (0, rank)

    run_job(2, work)


@pytest.mark.parametrize("keeps", [False, True], ids=["dropped", "kept"])
def test_a_send_that_is_left_over_names_its_rank(keeps):
    def work(rank):
        group = dist.new_group()
        _kept = rank == 1 and dist.isend(torch.ones(2**20), 0, group)
        _kept = _kept if keeps else None
        dist.barrier()
        if rank == 1:
            with pytest.raises(dist.DistBackendError, match="rank 0 of the group was not .*exited"):
                dist.destroy_process_group(group)
        else:
            dist.destroy_process_group(group)
        dist.barrier()

    run_job(2, work)


@pytest.mark.parametrize("keeps", [False, True], ids=["dropped", "kept"])
@pytest.mark.parametrize("peer", [0, 1], ids=["to another", "to itself"])
def test_a_send_that_nobody_takes_names_its_rank(peer, keeps, monkeypatch):
    monkeypatch.setenv("NEARWIRE_LINGER", "50ms")

    def work(rank):
        group = dist.new_group()
        if rank == 1:
            _kept = group.send([torch.ones(2**20)], peer, 0)
            _kept = _kept if keeps else None
            with pytest.raises(dist.DistBackendError, match=f"rank {peer} of the group was not"):
                dist.destroy_process_group(group)
        dist.barrier()

    run_job(2, work)


def test_ctrl_c_breaks_the_group():
    def work(rank):
        if rank == 0:
            with interrupted():
                dist.barrier()
            dist.send(torch.ones(1), 1)
        else:
            dist.recv(torch.ones(1), 0)
        with pytest.raises(dist.DistBackendError, match="interrupted"):
            dist.barrier()

    run_job(2, work)


def test_a_store_serves_one_job_after_another(tmp_path):
    def work(rank):
        store = dist.FileStore(str(tmp_path / "store"), 2)
        for _ in range(3):
            time.sleep(0.05 * rank)
            limit = timedelta(seconds=20)
            dist.init_process_group("nearwire", None, limit, 2, rank, store)
            dist.barrier()
            dist.destroy_process_group()

    run_processes([(work, 0), (work, 1)])


def test_a_job_that_spans_machines_is_refused(tmp_path):
    def work(rank):
        _meeting._machine = lambda: f"machine {rank}"
        with pytest.raises(dist.DistBackendError, match="the processes of one machine"):
            distributing.start(tmp_path / "store", rank, 2)

    run_processes([(work, 0), (work, 1)])
