"""The device protocols, on the simulated driver, whose memory faults when the CPU touches it."""

import numpy as np
import pytest
from producers import CudaArray, DeviceDLPack
from ranks import LONG, hear, pattern, same, tell
from simulated import holding, needs_simulator, run, stand_in_for_cupy

pytestmark = needs_simulator

PRODUCERS = {
    "cuda_array": lambda address, n: CudaArray(address, (n // 8, 2), "<f4", strides=(8, 4)),
    "dlpack": lambda address, n: DeviceDLPack(np.empty((n // 8, 2), "f4"), address),
}


@pytest.mark.parametrize("producer", PRODUCERS)
def test_device_memory_goes_by_gpu_ipc(producer):
    def sender(ep, gpu):
        array = PRODUCERS[producer](holding(gpu, pattern(LONG)), LONG)
        assert ep.send(array, 1).rung == "gpu-ipc"
        assert getattr(array, "streams", [1]) == [1]

    def receiver(ep, gpu):
        address = gpu.alloc(LONG)
        assert ep.recv(PRODUCERS[producer](address, LONG)).rung == "gpu-ipc"
        assert gpu.read(address, LONG) == pattern(LONG).tobytes()

    run(sender, receiver)


def test_a_send_waits_for_its_producers_stream():
    def sender(ep, gpu):
        address = holding(gpu, pattern(4096))
        ep.send(
            CudaArray(address, (4096,), stream=gpu.slow_fill(gpu.stream(), address, 4096, 7)), 1
        )

    def receiver(ep, gpu):
        ep.recv(out := bytearray(4096))
        assert out == bytes([7]) * 4096

    run(sender, receiver)


def test_a_receive_waits_for_earlier_work_on_its_target():
    def receiver(ep, gpu):
        address = gpu.alloc(4096)
        ep.probe()
        stream = gpu.slow_fill(gpu.stream(), address, 4096, 9)
        ep.recv(CudaArray(address, (4096,), stream=stream))
        # This waits for the fill, which would by now have overwritten a message that had not.
        request = ep.isend(CudaArray(address, (4096,), stream=stream), 1)
        ep.recv(out := np.zeros(4096, np.uint8), 1)
        request.wait()
        same(out, pattern(4096))

    run(lambda ep, gpu: ep.send(pattern(4096), 1), receiver)


def test_a_message_that_has_landed_on_the_gpu_is_put_back():
    def sender(ep, gpu):
        ep.send(pattern(LONG), 1)
        tell(ep, 1)

    def receiver(ep, gpu):
        request = ep.irecv(CudaArray(gpu.alloc(LONG), (LONG,)), tag=0)
        hear(ep, 0)
        assert request.cancel()
        ep.recv(CudaArray(address := gpu.alloc(LONG), (LONG,)))
        assert gpu.read(address, LONG) == pattern(LONG).tobytes()

    run(sender, receiver)


def test_malloc_memory_behind_an_interface_goes_on_a_gpu_with_pageable_access():
    def rank(ep, gpu):
        values, out = pattern(LONG), np.zeros(LONG, np.uint8)
        gpu.free(freed := gpu.alloc(LONG))
        with pytest.raises(ValueError, match="no driver knows"):
            ep.recv(CudaArray(freed, (LONG,)), timeout=0)
        sending = ep.isend(CudaArray(values.ctypes.data, (LONG,)), 0)
        ep.recv(CudaArray(out.ctypes.data, (LONG,)))
        sending.wait()
        same(out, values)

    run(rank, pageable_access=True)


def test_release_device_returns_freed_memory_after_ready():
    def exporter(ep, gpu):
        before = gpu.free_memory()
        array = CudaArray(address := gpu.alloc(64 * LONG), (LONG,))
        assert ep.send(array, 1).rung == "gpu-ipc"
        for name in (array, address, np.uint64(address)):
            ep.release_device(name)
        gpu.free(address)
        assert before - gpu.free_memory() >= 64 * LONG
        tell(ep, 1)
        hear(ep, 1)
        assert before - gpu.free_memory() < 64 * LONG

    def importer(ep, gpu):
        ep.recv(CudaArray(gpu.alloc(LONG), (LONG,)), ready=True)
        hear(ep, 0)
        with pytest.raises(TypeError, match="str is not a buffer"):
            ep.release_device("all")
        ep.release_device()
        tell(ep, 0)

    run(exporter, importer)


def test_arrays_go_to_and_from_the_gpu():
    value = {"packed": pattern(96).view("f4").reshape(4, 6), "long": pattern(LONG).view("i8")}

    def host(ep, gpu):
        ep.send_array(value, 1)
        got = ep.recv_array(device="cpu")
        for key in value:
            same(got[key], value[key])

    def device(ep, gpu):
        stand_in_for_cupy(gpu)
        got = ep.recv_array(device="cuda:0")
        for key, array in value.items():
            address, _ = got[key].__cuda_array_interface__["data"]
            assert gpu.read(address, array.nbytes) == array.tobytes()
        ep.send_array({**got, "long": DeviceDLPack(value["long"], address)}, 0)

    run(host, device)
