"""Trees, `out=` and objects on a real NVIDIA GPU."""

import types

import numpy as np
from cards import needs, run_on_card
from ranks import LONG, pattern, same

SIZES = {"short": 96, "long": 4 * LONG}


def check(ep, upload, download):
    tree = {key: upload(pattern(nbytes)) for key, nbytes in SIZES.items()}
    grid = pattern(LONG).reshape(1024, -1)
    if ep.rank == 0:
        ep.send_array({**tree, "tied": tree["long"], "id": "req-1", "step": np.int8(3)}, 1)
        ep.send_array(tree, 1)
        ep.send_array({key: pattern(nbytes) for key, nbytes in SIZES.items()}, 1)
        ep.send_object(types.SimpleNamespace(tree=tree, view=upload(grid)[:, ::2], host=grid), 1)
        return
    got = ep.recv_array(0)
    assert got["tied"] is got["long"] and (got["id"], got["step"]) == ("req-1", 3)
    outs = [{key: upload(np.zeros(n, "u1")) for key, n in SIZES.items()} for _ in range(2)]
    ep.recv_array(0, out=outs[0])
    ep.irecv_array(0, out=outs[1]).wait(60)
    thing, status = ep.recv_object(0, with_status=True)
    assert status.rung == "gpu-ipc", status
    for arrived in (got, *outs, thing.tree):
        for key, nbytes in SIZES.items():
            same(download(arrived[key]), pattern(nbytes))
    same(download(thing.view), grid[:, ::2])
    same(thing.host, grid)


def with_torch(ep):
    import torch

    def download(tensor):
        assert tensor.is_cuda
        return tensor.cpu().numpy()

    check(ep, lambda array: torch.from_numpy(array).cuda(), download)
    torch.manual_seed(0)
    model = torch.nn.Linear(300, 200).cuda()
    if ep.rank == 0:
        ep.send_object(model, 1)
    else:
        got = ep.recv_object(0)
        assert type(got.weight) is torch.nn.Parameter and got.weight.requires_grad
        assert got.weight.is_cuda and torch.equal(got.weight, model.weight)


def with_cupy(ep):
    import cupy

    check(ep, cupy.asarray, lambda array: array.get())


@needs("torch")
def test_torch():
    run_on_card(with_torch, with_torch)


@needs("cupy")
def test_cupy():
    run_on_card(with_cupy, with_cupy)
