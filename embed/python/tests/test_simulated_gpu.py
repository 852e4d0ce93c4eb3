"""The device protocols, on the simulated driver, whose memory faults when the CPU touches it."""

import sys
import types

import numpy as np
import pytest
from producers import CudaArray, DeviceDLPack
from ranks import LONG, hear, job_name, pattern, run_processes, same, tell

import nearwire

Gpu = getattr(nearwire._native, "_SimulatedGpu", None)
pytestmark = pytest.mark.skipif(Gpu is None, reason="the module was built without the feature sim")


def run(*works):
    def rank(work, at):
        gpu = Gpu()
        with nearwire.join(job, at, len(works)) as ep:
            work(ep, gpu)
            ep.barrier()

    job = job_name()
    run_processes([(rank, work, at) for at, work in enumerate(works)])


def holding(gpu, array):
    address = gpu.alloc(array.nbytes)
    gpu.write(address, array.tobytes())
    return address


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
        ep.send(CudaArray(address, (4096,), stream=gpu.slow_fill(address, 4096, 7)), 1)

    def receiver(ep, gpu):
        ep.recv(out := bytearray(4096))
        assert out == bytes([7]) * 4096

    run(sender, receiver)


def test_a_receive_waits_for_earlier_work_on_its_target():
    def receiver(ep, gpu):
        address = gpu.alloc(4096)
        ep.probe()
        stream = gpu.slow_fill(address, 4096, 9)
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


def stand_in_for_cupy(gpu):
    """What `recv_array` needs of CuPy."""

    class Device:
        def __init__(self, id):
            self.id = id

        def __enter__(self):
            pass

        def __exit__(self, *_):
            pass

    def empty(shape, dtype):
        return CudaArray(gpu.alloc(int(np.prod(shape)) * dtype.itemsize), shape, dtype.str)

    sys.modules["cupy"] = types.SimpleNamespace(
        empty=empty, cuda=types.SimpleNamespace(Device=Device)
    )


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
