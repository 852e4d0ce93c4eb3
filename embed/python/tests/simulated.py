"""Ranks on the simulated driver, and stand-ins that use it as the real libraries use a GPU."""

import contextlib
import ctypes
import sys
import types

import numpy as np
import pytest
from producers import CudaArray, DeviceDLPack
from ranks import job_name, run_processes

import nearwire

Gpu = getattr(nearwire._native, "_SimulatedGpu", None)
needs_simulator = pytest.mark.skipif(
    Gpu is None, reason="the module was built without the feature sim"
)
DEFAULT = 0


def run(*works, settings=None, **abilities):
    """Runs one rank for each function, which is given its endpoint and its GPU."""

    def rank(work, at):
        gpu = Gpu(**abilities)
        with nearwire.join(job, at, len(works), **(settings or {})) as ep:
            work(ep, gpu)
            ep.barrier()

    job = job_name()
    run_processes([(rank, work, at) for at, work in enumerate(works)])


def holding(gpu, array, allocator="device"):
    address = gpu.alloc(array.nbytes, allocator)
    gpu.write(address, array.tobytes())
    return address


def bytes_at(address, nbytes):
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), np.uint8)


class Lazy(DeviceDLPack):
    """As JAX's arrays: no stream in the interface, and `work` is ordered only through DLPack."""

    def __init__(self, address, nbytes, work):
        super().__init__(np.empty(nbytes, np.uint8), address)
        self.__cuda_array_interface__ = CudaArray(address, (nbytes,)).__cuda_array_interface__
        self.work = work

    def __dlpack__(self, *, stream, **options):
        self.work(stream)
        return super().__dlpack__(stream=stream, **options)


class Mapped(np.ndarray):
    """As Numba's mapped and managed arrays, whose slices have no stream, and so no interface."""

    @classmethod
    def over(cls, address, nbytes, stream):
        array = bytes_at(address, nbytes).view(cls)
        array.stream = stream
        return array

    @property
    def __cuda_array_interface__(self):
        return CudaArray(self.ctypes.data, self.shape, stream=self.stream).__cuda_array_interface__


def stand_in_for_cupy(gpu, stream=1):
    """What `recv_array` and channels need of CuPy, whose current stream is `stream`."""

    class Device(contextlib.nullcontext):
        id = 0

    class Array(CudaArray):
        device = Device()

        def __init__(self, shape, dtype, memory, strides=None):
            super().__init__(memory, shape, dtype.str, stream=stream, strides=strides)
            self.address, self.dtype = memory, dtype
            self.data, self.itemsize = types.SimpleNamespace(ptr=memory), dtype.itemsize
            self.shape, self.strides = shape, strides or np.empty(shape, dtype).strides

    runtime = types.SimpleNamespace(getDevice=lambda: 0)
    cuda = types.SimpleNamespace(Device=Device, alloc=gpu.alloc, runtime=runtime)
    cuda.get_current_stream = lambda _gpu=0: types.SimpleNamespace(ptr=stream)
    sys.modules["cupy"] = types.SimpleNamespace(ndarray=Array, cuda=cuda)
    return sys.modules["cupy"]


def stand_in_for_torch(stream, uses_gpu=True):
    """PyTorch's tensors of bytes on the CPU, with `stream` as the current one."""

    class Tensor:
        layout, dtype, is_cpu = "strided", "torch.uint8", True
        is_cuda = is_quantized = is_nested = requires_grad = False

        def __init__(self, address, nbytes):
            self.nbytes, self.shape, self.data_ptr = nbytes, (nbytes,), lambda: address
            self.is_contiguous, self.is_conj, self.is_neg = lambda: True, bool, bool
            storage = types.SimpleNamespace(data_ptr=self.data_ptr, nbytes=lambda: nbytes)
            self.untyped_storage = lambda: storage

    def current_device():
        assert uses_gpu, "this would start CUDA"
        return 0

    cuda = types.SimpleNamespace(
        is_initialized=lambda: uses_gpu,
        current_device=current_device,
        current_stream=lambda *_: types.SimpleNamespace(cuda_stream=stream),
    )
    sys.modules["torch"] = types.SimpleNamespace(Tensor=Tensor, strided=Tensor.layout, cuda=cuda)
    return Tensor
