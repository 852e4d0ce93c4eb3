"""The dtypes of ml_dtypes, in NumPy, in JAX on the CPU, behind DLPack and on the simulated GPU."""

import math
import sys

import ml_dtypes
import numpy as np
import pytest
import simulated
from producers import DeviceDLPack
from ranks import pattern, run_processes, same

import nearwire

NAMES = [
    name
    for name, value in vars(ml_dtypes).items()
    if isinstance(value, type) and issubclass(value, np.generic)
]
# DLPack's code, bits and lanes.
CODES = {
    "float8_e3m4": (7, 8, 1),
    "float8_e4m3": (8, 8, 1),
    "float8_e4m3b11fnuz": (9, 8, 1),
    "float8_e4m3fn": (10, 8, 1),
    "float8_e4m3fnuz": (11, 8, 1),
    "float8_e5m2": (12, 8, 1),
    "float8_e5m2fnuz": (13, 8, 1),
    "float8_e8m0fnu": (14, 8, 1),
    "float6_e2m3fn": (15, 6, 1),
    "float6_e3m2fn": (16, 6, 1),
    "float4_e2m1fn": (17, 4, 1),
    "int4": (0, 4, 1),
    "uint2": (1, 2, 1),
    "complex32": (5, 32, 1),
}
PADDED = 4


def sample(name, shape=(3, 5)):
    return (pattern(math.prod(shape)) % 3).reshape(shape).astype(getattr(ml_dtypes, name))


def check(ep, value, wanted):
    """Sends `value` to itself in both ways."""
    sending = ep.isend(value, 0)
    assert ep.recv(out := np.zeros_like(wanted)).nbytes == sending.wait().nbytes == wanted.nbytes
    same(out, wanted)
    sending = ep.isend_array(value, 0)
    same(np.asarray(ep.recv_array(device="cpu")), wanted)
    sending.wait()


@pytest.mark.parametrize("name", NAMES)
def test_numpy_arrays_scalars_and_fields(ep, name):
    check(ep, sample(name), sample(name))
    check(ep, sample(name)[0, 0], np.array(sample(name)[0, 0]))
    dtype = np.dtype([("id", ">u2"), ("values", getattr(ml_dtypes, name), (3,))])
    records = pattern(4 * dtype.itemsize).view(dtype)
    check(ep, records, records)


@pytest.mark.parametrize("name", CODES)
def test_dlpack_s_types(ep, name):
    values = sample(name)
    carrier = values.view(f"u{values.itemsize}")
    check(ep, DeviceDLPack(carrier, values.ctypes.data, 1, PADDED, CODES[name]), values)


def test_packed_elements_behind_dlpack_are_refused(ep):
    values = pattern(8)
    for call in (ep.send, ep.recv, ep.send_array):
        with pytest.raises(ValueError, match="packs elements of 4 bits"):
            call(DeviceDLPack(values, values.ctypes.data, 1, dtype=CODES["int4"]), 0)


def jax_names(jax):
    """JAX makes no arrays of the rest."""
    names = [name for name in NAMES if name.startswith(("float8", "float4", "bfloat"))]
    names = {*names, "int2", "uint2", "int4", "uint4"} & {*vars(jax.numpy)}
    assert len(names) >= 14
    return names


def jax_on_the_cpu():
    import jax

    with nearwire.open() as ep:
        for name in jax_names(jax):
            for shape in [(), (0, 2), (3, 5), (300, 301)]:
                array = jax.device_put(sample(name, shape), jax.devices("cpu")[0])
                check(ep, array, sample(name, shape))
            with pytest.raises(ValueError, match="read-only"):
                ep.recv(array, timeout=0)


def test_jax():
    run_processes([(jax_on_the_cpu,)], start="spawn")


@simulated.needs_simulator
def test_on_the_gpu():
    def rank(ep, gpu):
        simulated.stand_in_for_cupy(gpu)
        # A PyTorch that has none of them, which would come first for an array from the host.
        simulated.stand_in_for_torch(simulated.DEFAULT)
        sys.modules["torch"].dtype = np.dtype
        for name in NAMES:
            ep.send_array(values := sample(name), 0)
            got = ep.recv_array(device="cuda")
            assert got.dtype == values.dtype
            check(ep, got, values)
            # As JAX's arrays, which have an interface only for NumPy's own types.
            array = DeviceDLPack(values.view(f"u{values.itemsize}"), got.address)
            array.dtype, array.shape = values.dtype, values.shape
            check(ep, array, values)

    simulated.run(rank)
