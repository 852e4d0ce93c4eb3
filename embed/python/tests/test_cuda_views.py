"""Arrays with any strides on a real NVIDIA GPU."""

import runpy

import numpy as np
from cards import needs, run_on_card
from ranks import same
from views import (
    LONG,
    MEDIUM,
    SHORT,
    STENCIL,
    TIMEOUT,
    check_orders,
    check_views,
    filled,
    from_torch,
    in_torch,
)

RUNGS = dict.fromkeys([SHORT, MEDIUM, LONG], "gpu-ipc")


def with_cupy(ep):
    import cupy

    def place(base, cut):
        array = cupy.asarray(base)
        return cut(array), array.get

    def fetch(array):
        # Reading its memory as it lies needs no kernel, which CuPy would first compile.
        memory = cupy.ndarray((array.nbytes,), "u1", array.data).get()
        return np.ndarray(array.shape, array.dtype, memory, strides=array.strides), array.strides

    check_views(ep, place, RUNGS, rounds=1)
    check_orders(ep, place, fetch)
    base = filled(LONG, "i4")
    if ep.rank == 0:
        array = cupy.asarray(base)
        ep.send_object([array.T, array[::-1, 1]], 1, timeout=TIMEOUT)
    else:
        turned, face = ep.recv_object(0, timeout=TIMEOUT)
        same(fetch(turned)[0], base.T)
        same(fetch(face)[0], base[::-1, 1])
        assert turned.flags.f_contiguous and face.flags.c_contiguous


def with_torch(ep):
    def fetch(tensor):
        assert tensor.is_cuda
        return from_torch(tensor)

    check_views(ep, in_torch("cuda"), RUNGS, steps=(1, 2), rounds=1)
    check_orders(ep, in_torch("cuda"), fetch)


def with_stencil(ep):
    import cupy

    runpy.run_path(str(STENCIL))["simulate"](ep, cupy)


@needs("cupy")
def test_cupy():
    run_on_card(with_cupy, with_cupy)


@needs("torch")
def test_torch():
    run_on_card(with_torch, with_torch)


@needs("cupy")
def test_the_stencil():
    run_on_card(with_stencil, with_stencil)
