"""The dtypes of ml_dtypes and PyTorch, on a real NVIDIA GPU."""

import numpy as np
from cards import needs, run_on_card
from ranks import pattern, same
from test_dtypes import NAMES, check, jax_names, sample


def jax_and_cupy_rank(ep):
    import cupy
    import jax

    assert jax.default_backend() == "gpu"
    for name in NAMES:
        values = sample(name, (300, 301))
        arrays = [jax.device_put(values)] if name in jax_names(jax) else []
        for array in arrays:
            check(ep, array, values)
        for array in [*arrays, values]:
            sending = ep.isend_array(array, 0)
            got = ep.recv_array(device=cupy.cuda.Device(0) if array is values else None)
            sending.wait()
            assert (type(got), got.dtype, got.shape) == (cupy.ndarray, values.dtype, values.shape)
            check(ep, got, values)
        sending = ep.isend(zeros := np.zeros_like(values), 0)
        ep.recv(got, 0)
        sending.wait()
        check(ep, got, zeros)


@needs("cupy", "jax")
def test_jax_and_cupy():
    run_on_card(jax_and_cupy_rank)


def torch_rank(ep):
    import torch

    for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype)}:
        if str(dtype).startswith("torch.q"):
            continue
        values = pattern(1000 * dtype.itemsize) % 2
        tensor = torch.from_numpy(values).cuda().view(dtype)
        sending = ep.isend_array(tensor, 0)
        got = ep.recv_array()
        sending.wait()
        assert (got.is_cuda, got.dtype, got.shape) == (True, dtype, tensor.shape)
        out = torch.zeros(values.nbytes, dtype=torch.uint8, device="cuda")
        sending = ep.isend(got, 0)
        ep.recv(out.view(dtype), 0)
        sending.wait()
        same(out.cpu().numpy(), values)


@needs("torch")
def test_torch():
    run_on_card(torch_rank)
