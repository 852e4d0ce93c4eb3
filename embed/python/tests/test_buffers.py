"""What counts as a buffer, and what is refused."""

import array
import ctypes
import mmap
import subprocess
import sys
import weakref
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from producers import CudaArray, DeviceDLPack, DLPack, OldDLPack
from ranks import DEADLINE, pattern, run

SIZE = 4096 * 24


def typed(dtype):
    return lambda memory: np.frombuffer(memory, dtype)


# Each lays a buffer over writable memory.
KINDS = {
    "bytearray": lambda memory: memory,
    "memoryview": lambda memory: memoryview(memory).cast("d", (3, SIZE // 24)),
    "ctypes": lambda memory: (ctypes.c_int * (SIZE // 4)).from_buffer(memory),
    "byte-swapped": typed(">f8"),
    "structured": typed([("Odd", "<i4"), ("O", ">f8")]),
    "datetime": typed("M8[ns]"),
    "bfloat16": typed(ml_dtypes.bfloat16),
    "dlpack": lambda memory: DLPack(np.frombuffer(memory, np.int16).reshape(3, 1, -1)),
    "old dlpack": lambda memory: OldDLPack(np.frombuffer(memory, np.complex64)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_sent_and_filled_in_place(kind):
    def receiver(ep):
        memory = bytearray(SIZE)
        assert ep.recv(KINDS[kind](memory)).nbytes == SIZE
        assert memory == pattern(SIZE).tobytes()

    run(lambda ep: ep.send(KINDS[kind](bytearray(pattern(SIZE))), 1), receiver)


def test_bytes_arrays_scalars_and_maps(ep):
    with mmap.mmap(-1, 8) as mapped:
        for value in (b"12345678", array.array("i", [1, 2]), np.float64(1.5), np.array(7)):
            ep.send(value, 0)
            ep.recv(mapped)
            assert mapped[:] == memoryview(value).tobytes()


@pytest.mark.parametrize("code", sorted({*np.typecodes["All"]} - {*"OSUV"}))
def test_every_numeric_type_has_its_length(ep, code):
    for shape in [(), (0, 2), (3, 1, 5)] * 2:
        array = np.ndarray(shape, code, pattern(1000), offset=1)
        out = np.zeros_like(array)
        assert ep.send(array, 0).nbytes == ep.recv(out).nbytes == array.nbytes
        assert out.tobytes() == array.tobytes()


def frozen():
    return np.frombuffer(bytes(8), np.uint8)


@pytest.mark.parametrize(
    "target", [bytes(8), frozen(), DLPack(frozen()), CudaArray(64, (8,), read_only=True)]
)
def test_a_read_only_target_is_refused(ep, target):
    ep.send(b"12345678", 0)
    for call in (ep.recv, ep.irecv):
        with pytest.raises(ValueError, match="read-only"):
            call(target)
    assert ep.recv(bytearray(8)).nbytes == 8


GRID = np.zeros((4, 6))


@pytest.mark.parametrize(
    ("buffer", "error", "words"),
    [
        (np.zeros((3,) * 9)[(slice(2),) * 9][..., ::-1], ValueError, "9 dimensions"),
        (CudaArray(64, (3,), strides=(2**62,)), ValueError, "overflows"),
        (CudaArray(64, (2,), strides=(2**64,)), ValueError, "overflows"),
        (CudaArray(64, (4, 6), strides=(1,)), ValueError, "2 dimensions, and 1 strides"),
        (np.array([1, None]), TypeError, "object array"),
        (np.zeros(2, [("a", "i4"), ("b", "O")]), TypeError, "object array"),
        (np.zeros(2, [("a", "M8[s]"), ("b", "O")]), TypeError, "object array"),
        (np.array(["text"], np.dtypes.StringDType()), TypeError, "object array"),
        ((ctypes.py_object * 2)(), TypeError, "object array"),
        (CudaArray(64, (2,), "|O"), TypeError, "object array"),
        (CudaArray(64, (2,), mask=object()), ValueError, "mask"),
        (CudaArray(64, (2**62, 4)), ValueError, "overflows"),
        (CudaArray(64, (-1,)), ValueError, "no array has the shape"),
        (DeviceDLPack(GRID, 64, device_type=8), ValueError, "device type 8"),
        ("text", TypeError, "^str is not"),
        (None, TypeError, "^NoneType is not"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_travel_is_refused_by_name(ep, buffer, error, words):
    is_value = isinstance(buffer, str | None)
    for call in (ep.send, ep.isend, ep.recv, ep.irecv, *([] if is_value else [ep.send_array])):
        with pytest.raises(error, match=words):
            call(buffer, 0)
    with pytest.raises(TimeoutError):
        ep.probe(timeout=0)


def test_a_copy_is_no_target(ep):
    with pytest.raises(ValueError, match="gave a copy"):
        ep.recv(DeviceDLPack(GRID, GRID.ctypes.data, device_type=1, flags=2))


def test_host_memory_that_claims_to_be_on_a_gpu_is_an_error(ep):
    with pytest.raises(ValueError, match="no driver knows"):
        ep.send(CudaArray(GRID.ctypes.data, (8,)), 0)


@pytest.mark.parametrize("producer", [DLPack, OldDLPack])
def test_a_dlpack_export_is_held_and_then_let_go(ep, producer):
    wrapper = producer(np.zeros(3))
    alive, request = weakref.ref(wrapper.array), ep.irecv(wrapper)
    del wrapper.array
    assert alive() is not None
    request.cancel()
    assert alive() is None


def test_host_messages_import_no_array_library():
    program = """
import sys, nearwire
with nearwire.open() as ep:
    ep.send(b"x", 0), ep.recv(bytearray(1))
    assert not {"numpy", "asyncio"} & {*sys.modules}
    ep.send_array(b"x", 0), ep.recv_array()
    assert not {"torch", "cupy"} & {*sys.modules}
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=DEADLINE)


def test_a_cupy_array_is_asked_for_its_stream_on_its_own_gpu(ep, monkeypatch):
    current, asked_on = [0], []

    class Device:
        id = 1

        def __enter__(self):
            current.append(self.id)

        def __exit__(self, *exception):
            current.pop()

    class Array:
        device = Device()

        @property
        def __cuda_array_interface__(self):
            asked_on.append(current[-1])
            return CudaArray(0, (0,)).__cuda_array_interface__

    cuda = SimpleNamespace(runtime=SimpleNamespace(getDevice=lambda: current[-1]))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=Array, cuda=cuda))
    ep.send(Array(), 0)
    ep.recv(Array())
    assert (asked_on, current) == ([1, 1], [0])
