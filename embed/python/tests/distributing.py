"""What a job does through torch.distributed, on the CPU or on a GPU."""

import copy
import functools
import tempfile
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import run_processes
from torch import nn

import nearwire.torch  # noqa: F401

Op = dist.ReduceOp


def start(store, rank, size, seconds=60):
    torch.set_num_threads(1)
    timeout = timedelta(seconds=seconds)
    dist.init_process_group("nearwire", f"file://{store}", timeout, size, rank)


def _rank(work, store, rank, size):
    start(store, rank, size)
    work(rank)
    dist.destroy_process_group()


def run_job(size, work, **options):
    with tempfile.TemporaryDirectory() as folder:
        run_processes([(_rank, work, f"{folder}/store", at, size) for at in range(size)], **options)


def equal(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def check_collectives(device, group=None):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    ranks, root = range(size), dist.get_process_group_ranks(group or dist.group.WORLD)[-1]

    def of(rank, count=6):
        return torch.arange(count, dtype=torch.float32, device=device) + 10 * rank

    def blanks(counts):
        return [torch.full((count,), -1.0, device=device) for count in counts]

    def call(is_async, function, *arguments, **named):
        work = function(*arguments, **named, group=group, async_op=is_async)
        assert work.wait() if is_async else work is None

    for is_async in (False, True):
        run, total = functools.partial(call, is_async), sum(of(it) for it in ranks)
        for op, wanted in ((Op.SUM, total), (Op.AVG, of((size - 1) / 2)), (Op.MAX, of(size - 1))):
            run(dist.all_reduce, own := of(rank).requires_grad_(), op)
            equal(own.detach(), wanted)
            assert own._version == 0
        run(dist.all_reduce, (own := of(rank, 4).bfloat16())[::2], Op.MIN)
        equal(own[::2], of(0, 4).bfloat16()[::2])
        run(dist.broadcast, own := of(rank), root)
        equal(own, of(size - 1))
        run(dist.reduce, own := of(rank), root)
        equal(own, total if rank == size - 1 else of(rank))
        uneven = [of(it, it + 1) for it in ranks]
        run(dist.all_gather, outs := blanks(it + 1 for it in ranks), uneven[rank])
        equal(outs, uneven)
        run(dist.all_gather_into_tensor, out := blanks([6 * size])[0], of(rank))
        equal(out, torch.cat([of(it) for it in ranks]))
        outs = blanks([6] * size) if rank == size - 1 else None
        run(dist.gather, of(rank), outs, root)
        equal(outs or [], [of(it) for it in ranks] if outs else [])
        run(dist.scatter, out := blanks([6])[0], outs, root)
        equal(out, of(rank))
        run(dist.reduce_scatter, out := blanks([rank + 1])[0], uneven)
        equal(out, size * uneven[rank])
        run(dist.reduce_scatter_tensor, out := blanks([2])[0], of(1, 2 * size))
        equal(out, size * of(1, 2 * size)[2 * rank : 2 * rank + 2])
        given, taken = [of(rank, it + 1) for it in ranks], [of(it, rank + 1) for it in ranks]
        run(dist.all_to_all, outs := blanks([rank + 1] * size), given)
        equal(outs, taken)
        splits = [rank + 1] * size, [it + 1 for it in ranks]
        run(dist.all_to_all_single, out := torch.cat(outs).zero_(), torch.cat(given), *splits)
        equal(out, torch.cat(taken))
        run(dist.barrier)
    work = dist.all_reduce(of(rank), group=group, async_op=True)
    equal(work.get_future().then(lambda it: it.value()[0] * 2).wait(), total * 2)
    dist.all_gather_object(objects := [None] * size, {"rank": rank}, group)
    assert objects == [{"rank": it} for it in ranks]


def check_messages(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    up, down = (rank + 1) % size, (rank - 1) % size
    own, got = (torch.full((1 << 20,), float(it), device=device) for it in (rank, -1))
    batch = [dist.P2POp(dist.isend, own, up), dist.P2POp(dist.irecv, got, down)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    equal(got, torch.full_like(got, down))
    sending = dist.isend(own[:5] + 1, up, tag=3)
    assert dist.recv(got[:5], tag=3) == down
    sending.wait()
    equal(got[:5], torch.full_like(got[:5], down + 1))


def _train(model, batches):
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for batch in batches:
        optimiser.zero_grad()
        model(batch).square().mean().backward()
        optimiser.step()


def _check_training(device, group, spread, whole=lambda it: it):
    """Trains on a share of each batch, to the weights of one process that has all of it."""
    torch.manual_seed(0)
    layers = nn.Linear(33, 200), nn.Tanh(), nn.Linear(200, 200), nn.Tanh(), nn.Linear(200, 9)
    alone = nn.Sequential(*layers).double().to(device)
    batches = torch.randn(4, dist.get_world_size(group), 5, 33).double().to(device)
    model = spread(copy.deepcopy(alone))
    _train(alone, batches)
    _train(model, batches[:, dist.get_rank(group)])
    for got, wanted in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(whole(got).detach(), wanted.detach(), rtol=0, atol=1e-12)


def check_ddp(device, group=None):
    ddp = nn.parallel.DistributedDataParallel
    _check_training(device, group, lambda it: ddp(it, process_group=group, bucket_cap_mb=0.05))


def check_fsdp(device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device, (dist.get_world_size(),))

    def shard(model):
        for part in (*model[::2], model):
            fully_shard(part, mesh=mesh)
        return model

    _check_training(device, None, shard, lambda it: it.full_tensor())


def check_dtensor(device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh = init_device_mesh(device, (2, dist.get_world_size() // 2))
    whole = torch.arange(64.0, dtype=torch.float64, device=device).reshape(8, 8)
    left = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
    right = distribute_tensor(whole, mesh, [Replicate(), Shard(0)])
    equal((left @ right).full_tensor(), whole @ whole)
    equal(left.redistribute(mesh, [Shard(1), Replicate()]).full_tensor(), whole)
    # On a GPU, DTensor changes the axis of its shards with this.
    rows = distribute_tensor(whole, mesh, [Shard(0), Replicate()]).to_local()
    columns = torch.ops._dtensor.shard_dim_alltoall(rows, 0, 1, mesh.get_group(0).group_name)
    equal(columns, whole.chunk(2, 1)[mesh.get_local_rank(0)])


def check_timeout(device):
    """Rank 1 never makes the second call."""
    pair = dist.new_group([0, 1])
    if dist.get_rank() < 2:
        ones = torch.ones(4, device=device)
        dist.barrier(pair)
        pair.set_timeout(timedelta(seconds=2))
        dist.all_reduce(ones, group=pair)
        assert ones[0].item() == 2
        dist.barrier(pair)
    if dist.get_rank() == 0:
        with pytest.raises(dist.DistBackendError, match="timeout ran out|has not ended in"):
            dist.all_reduce(ones, group=pair)
            ones.cpu()
            dist.all_reduce(ones, group=pair)
    dist.barrier()
