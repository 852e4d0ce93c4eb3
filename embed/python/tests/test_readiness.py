"""What a transfer waits for, on the simulated driver."""

import asyncio
import sys
import threading
import types

import numpy as np
import pytest
from producers import CudaArray, DeviceDLPack
from ranks import LONG, pattern, same
from simulated import (
    DEFAULT,
    Lazy,
    Mapped,
    bytes_at,
    holding,
    needs_simulator,
    run,
    stand_in_for_cupy,
    stand_in_for_torch,
)

pytestmark = needs_simulator
SMALL = 256


def awaited(request):
    async def wait():
        return await request

    return asyncio.run(wait())


SENDS = {
    "send": lambda ep, *arguments, **more: ep.send(*arguments, **more),
    "isend": lambda ep, *arguments, **more: ep.isend(*arguments, **more).wait(),
    "await isend": lambda ep, *arguments, **more: awaited(ep.isend(*arguments, **more)),
    "send_array": lambda ep, *arguments, **more: ep.send_array(*arguments, **more),
    "await isend_array": lambda ep, *arguments, **more: awaited(ep.isend_array(*arguments, **more)),
}
RECEIVES = {
    "recv": lambda ep, *arguments, **more: ep.recv(*arguments, **more),
    "irecv": lambda ep, *arguments, **more: ep.irecv(*arguments, **more).wait(),
    "await irecv": lambda ep, *arguments, **more: awaited(ep.irecv(*arguments, **more)),
}


def take(ep, call, nbytes):
    """The bytes of what one of `SENDS` has sent."""
    if "array" in call:
        return bytes(ep.recv_array(0, device="cpu"))
    ep.recv(out := bytearray(nbytes), 0)
    return out


# Each gives a buffer and the call's keywords, once `queue(stream)` has put work on a stream.
def interface_without_a_stream(gpu, address, nbytes, queue):
    queue(DEFAULT)
    return CudaArray(address, (nbytes,), stream=None), {}


def ordered_only_by_dlpack(gpu, address, nbytes, queue):
    return Lazy(address, nbytes, queue), {}


def refused_by_dlpack(gpu, address, nbytes, queue):
    def refuse(stream):
        raise BufferError("no such type")

    queue(DEFAULT)
    return Lazy(address, nbytes, refuse), {}


def dlpack_on(device_type):
    def produce(gpu, address, nbytes, queue):
        queue(DEFAULT)
        return DeviceDLPack(np.empty(nbytes, np.uint8), address, device_type), {}

    return produce


def dlpack_and_buffer(gpu, address, nbytes, queue):
    class Both(np.ndarray):
        __dlpack_device__ = staticmethod(lambda: (3, 0))
        __dlpack__ = DeviceDLPack(np.empty(nbytes, np.uint8), address, 3).__dlpack__

    queue(DEFAULT)
    return bytes_at(address, nbytes).view(Both), {}


def numba(gpu, address, nbytes, queue):
    return Mapped.over(address, nbytes, queue(gpu.stream())), {}


def numba_slice(gpu, address, nbytes, queue):
    return Mapped.over(address, nbytes, queue(gpu.stream()))[:][:], {}


def numba_default(gpu, address, nbytes, queue):
    queue(DEFAULT)
    return Mapped.over(address, nbytes, None), {}


def tensor(gpu, address, nbytes, queue):
    # The stand-in is learnt once, so its stream must last.
    if not hasattr(sys.modules.get("torch"), "stream"):
        stand_in_for_torch(stream := gpu.stream())
        sys.modules["torch"].stream = stream
    queue(sys.modules["torch"].stream)
    return sys.modules["torch"].Tensor(address, nbytes), {}


def named_for_numpy(gpu, address, nbytes, queue):
    return bytes_at(address, nbytes), {"stream": queue(gpu.stream())}


def named_over_the_interface(gpu, address, nbytes, queue):
    return CudaArray(address, (nbytes,), stream=1), {"stream": queue(gpu.stream())}


def named_for_dlpack(gpu, address, nbytes, queue):
    return Lazy(address, nbytes, queue), {"stream": gpu.stream()}


PRODUCERS = {
    "an interface without a stream": ("device", interface_without_a_stream),
    "ordered only by DLPack": ("device", ordered_only_by_dlpack),
    "refused by DLPack": ("device", refused_by_dlpack),
    "DLPack's CUDA host": ("pinned", dlpack_on(3)),
    "DLPack's ROCm host": ("pinned", dlpack_on(11)),
    "DLPack's managed": ("managed", dlpack_on(13)),
    "DLPack and a buffer": ("pinned", dlpack_and_buffer),
    "Numba's managed": ("managed", numba),
    "Numba's mapped": ("pinned", numba),
    "a slice of Numba's": ("managed", numba_slice),
    "Numba's on the default stream": ("managed", numba_default),
    "a pinned tensor": ("pinned", tensor),
    "named for pinned memory": ("pinned", named_for_numpy),
    "named over the interface's": ("device", named_over_the_interface),
    "named for DLPack": ("device", named_for_dlpack),
}


@pytest.mark.parametrize("producer", PRODUCERS)
def test_a_send_comes_after_the_work_on_its_source(producer):
    allocator, produce = PRODUCERS[producer]
    rounds = [*enumerate([(call, nbytes) for call in SENDS for nbytes in (SMALL, LONG)], 1)]

    def sender(ep, gpu):
        address = gpu.alloc(LONG, allocator)
        # An allocation that has once been seen idle must still be asked about.
        ep.send(CudaArray(address, (1,)), 1)
        for byte, (call, nbytes) in rounds:

            def queue(stream, byte=byte):
                return gpu.slow_fill(stream, address, LONG, byte)

            buffer, keywords = produce(gpu, address, nbytes, queue)
            SENDS[call](ep, buffer, 1, **keywords)

    def receiver(ep, gpu):
        sys.modules["torch"] = None
        ep.recv(bytearray(1))
        for byte, (call, nbytes) in rounds:
            assert {*take(ep, call, nbytes)} == {byte}, (call, nbytes)

    run(sender, receiver)


@pytest.mark.parametrize("producer", PRODUCERS)
def test_a_receive_comes_after_the_work_on_its_target(producer):
    allocator, produce = PRODUCERS[producer]
    rounds = [(call, nbytes) for call in RECEIVES for nbytes in (SMALL, LONG)]

    def sender(ep, gpu):
        ep.send(b"x", 1)
        for seed, (_, nbytes) in enumerate(rounds):
            ep.send(pattern(nbytes, seed), 1)

    def receiver(ep, gpu):
        address, busy = gpu.alloc(LONG, allocator), []
        # An allocation that has once been seen idle must still be asked about.
        ep.recv(CudaArray(address, (1,)))

        def queue(stream):
            busy.append(gpu.slow_fill(stream, address, SMALL, 0))
            return stream

        for seed, (call, nbytes) in enumerate(rounds):
            ep.probe()
            buffer, keywords = produce(gpu, address, nbytes, queue)
            RECEIVES[call](ep, buffer, **keywords)
            gpu.synchronize(busy[-1])
            assert gpu.read(address, nbytes) == pattern(nbytes, seed).tobytes(), (call, nbytes)

    run(sender, receiver)


@pytest.mark.parametrize("settings", [{}, {"gpu_ready": True}], ids=["", "with the setting"])
def test_a_kernel_that_still_reads_the_target_does_not_see_the_message(settings):
    def sender(ep, gpu):
        for byte in (1, 2):
            ep.send(bytes([byte]) * SMALL, 1)

    def receiver(ep, gpu):
        target = CudaArray(address := gpu.alloc(SMALL), (SMALL,))
        ep.recv(target)
        ep.probe()
        gpu.spin_while(DEFAULT, address, 1, 0.2)
        ep.recv(target)
        assert not gpu.finish_spin(DEFAULT)
        assert gpu.read(address, SMALL) == bytes([2]) * SMALL

    run(sender, receiver, settings=settings)


@pytest.mark.parametrize("call", SENDS)
def test_a_named_stream_holds_up_plain_host_memory(call):
    def sender(ep, gpu):
        flag, values = holding(gpu, np.zeros(1, np.uint8)), np.zeros(SMALL, np.uint8)
        gpu.spin_while(stream := gpu.stream(), flag, 0, 30)

        def callback():
            values.fill(5)
            gpu.write(flag, b"\1")

        threading.Timer(0.05, callback).start()
        SENDS[call](ep, values, 1, stream=stream)

    def receiver(ep, gpu):
        assert {*take(ep, call, SMALL)} == {5}

    run(sender, receiver)


def test_new_arrays_are_filled_after_the_work_on_their_recycled_memory():
    value = [pattern(SMALL), pattern(LONG)]

    def receiver(ep, gpu):
        def recycled(nbytes):
            address = gpu.alloc(nbytes)
            gpu.slow_fill(stream, address, SMALL, 0)
            return address

        stand_in_for_cupy(gpu, stream := gpu.stream()).cuda.alloc = recycled
        got = ep.recv_array(device="cuda")
        gpu.synchronize(stream)
        for array, wanted in zip(got, value, strict=True):
            assert gpu.read(array.address, wanted.nbytes) == wanted.tobytes()

    run(lambda ep, gpu: ep.send_array(value, 1), receiver)


@pytest.mark.parametrize("uses_gpu", [False, True])
def test_a_tensor_that_is_not_pinned_waits_for_nothing(uses_gpu):
    def rank(ep, gpu):
        flag, values = holding(gpu, np.zeros(1, np.uint8)), pattern(SMALL)
        tensor = stand_in_for_torch(DEFAULT, uses_gpu)(values.ctypes.data, SMALL)
        gpu.spin_while(DEFAULT, flag, 0, 30)
        ep.send(tensor, 0)
        ep.recv(out := np.zeros_like(values))
        gpu.write(flag, b"\1")
        assert gpu.finish_spin(DEFAULT)
        same(out, values)

    run(rank)


@pytest.mark.parametrize("producer", ["a pinned tensor", "Numba's managed", "Numba's mapped"])
@pytest.mark.parametrize("call", ["send", "send_array"])
def test_a_short_host_send_waits_for_its_stream_but_not_for_its_receiver(producer, call):
    allocator, produce = PRODUCERS[producer]

    def rank(ep, gpu):
        address = gpu.alloc(SMALL, allocator)
        buffer, _ = produce(gpu, address, SMALL, lambda on: gpu.slow_fill(on, address, SMALL, 7))
        SENDS[call](ep, buffer, 0, timeout=10)
        sys.modules["torch"] = None
        assert take(ep, call, SMALL) == bytes([7]) * SMALL

    run(rank)


@pytest.mark.parametrize("call", RECEIVES)
def test_ready_serves_a_kernel_that_spins_until_its_message_lands(call):
    def receiver(ep, gpu):
        address = holding(gpu, np.zeros(SMALL, np.uint8))
        gpu.spin_while(DEFAULT, address, 0, 30)
        RECEIVES[call](ep, CudaArray(address, (SMALL,), stream=1), ready=True)
        assert gpu.finish_spin(DEFAULT)

    run(lambda ep, gpu: ep.send(bytes([1]) * SMALL, 1), receiver)


@pytest.mark.parametrize("call", SENDS)
def test_a_ready_send_passes_a_busy_stream_and_has_no_producer_order_its_work(call):
    def sender(ep, gpu):
        flag, address = holding(gpu, np.zeros(1, np.uint8)), holding(gpu, pattern(SMALL))
        gpu.spin_while(DEFAULT, flag, 0, 30)
        both = Lazy(address, SMALL, lambda stream: None)
        dlpack = DeviceDLPack(pattern(SMALL), address)
        for buffer in (both, dlpack):
            SENDS[call](ep, buffer, 1, ready=True)
        gpu.write(flag, b"\1")
        assert gpu.finish_spin(DEFAULT) and (both.streams, {*dlpack.streams}) == ([], {-1})

    def receiver(ep, gpu):
        for _ in range(2):
            assert take(ep, call, SMALL) == pattern(SMALL).tobytes()

    run(sender, receiver)


@pytest.mark.parametrize("named", [False, True], ids=["the default stream", "another"])
def test_a_timeout_names_the_busy_stream_and_loses_nothing(named):
    def busy(ep, gpu):
        flag, stream = holding(gpu, np.zeros(1, np.uint8)), gpu.stream() if named else 1
        source, target = (holding(gpu, pattern(LONG, seed)) for seed in (1, 2))
        sent, filled = (CudaArray(at, (LONG,), stream=stream) for at in (source, target))
        stand_in_for_cupy(gpu, stream)
        ep.probe(1, 2)
        gpu.spin_while(stream, flag, 0, 30)
        sending, receiving = ep.isend(sent, 1, 3), ep.irecv(filled, 1, 1)
        name = f"stream {stream:#x}" if named else "the default stream"
        for call in (
            lambda: sending.wait(0.02),
            lambda: receiving.wait(0.02),
            lambda: receiving.cancel() and ep.recv(filled, 1, 1, timeout=0.02),
            lambda: ep.send(sent, 1, 3, timeout=0.02),
            lambda: ep.send(bytes(8), 1, 3, timeout=0.02, stream=stream),
            lambda: ep.send_array([bytes(8), sent], 1, 3, timeout=0.02),
            lambda: ep.send_array(bytes(8), 1, 3, timeout=0.02, stream=stream),
            lambda: ep.recv_array(1, 2, device="cuda", timeout=0.02),
        ):
            with pytest.raises(TimeoutError, match=f"ran out while {name} of GPU 0 was busy"):
                call()
        gpu.write(flag, b"\1")
        assert gpu.finish_spin(stream)
        ep.recv(filled, 1, 1)
        assert gpu.read(target, LONG) == pattern(LONG, 3).tobytes()
        got = ep.recv_array(1, 2, device="cuda")
        assert gpu.read(got.address, SMALL) == pattern(SMALL, 4).tobytes()
        ep.send(b"last", 1, 3)
        sending.wait()

    def peer(ep, gpu):
        pending = [ep.isend(pattern(LONG, 3), 0, 1), ep.isend_array(pattern(SMALL, 4), 0, 2)]
        ep.recv(out := np.zeros(LONG, np.uint8), 0, 3)
        same(out, pattern(LONG, 1))
        assert ep.recv(out, 0, 3).nbytes == 4
        for request in pending:
            request.wait()

    run(busy, peer)


def streams_with(handle):
    def stream(name="Stream", **attributes):
        return type(name, (), attributes)()

    return [
        handle,
        np.uint64(handle),
        stream("Anything", __cuda_stream__=lambda self: (0, handle)),
        stream("Anything", __cuda_stream__=(0, handle)),
        stream(cuda_stream=handle),
        stream(native_handle=handle),
        stream("ExternalStream", ptr=handle),
        stream(__int__=lambda self: handle),
    ]


def test_each_library_s_stream_can_be_named():
    def rank(ep, gpu):
        address, handle = gpu.alloc(SMALL), gpu.stream()
        for byte, stream in enumerate(streams_with(handle), 1):
            gpu.slow_fill(handle, address, SMALL, byte)
            request = ep.isend(CudaArray(address, (SMALL,)), 0, stream=stream)
            assert {*take(ep, "send", SMALL)} == {byte}, stream
            request.wait()

    run(rank)


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"ready": True, "stream": 0}, ValueError, "give one of them"),
        ({"stream": -1}, ValueError, "-1 is no stream's handle"),
        ({"stream": True}, TypeError, "bool is not a stream"),
        ({"stream": 1.0}, TypeError, "float is not a stream"),
        ({"stream": types.SimpleNamespace(ptr=64)}, TypeError, "SimpleNamespace is not a stream"),
    ],
)
def test_bad_keywords_are_refused(ep, keywords, error, words):
    for call in (ep.send, ep.isend, ep.recv, ep.irecv, ep.send_array, ep.isend_array):
        with pytest.raises(error, match=words):
            call(np.zeros(1), 0, **keywords)
    with pytest.raises(TimeoutError):
        ep.probe(timeout=0)


def test_a_program_without_a_gpu_may_give_the_keywords(ep):
    for keywords in ({"ready": True}, {"stream": 0}, {"ready": False, "stream": None}):
        ep.send(pattern(SMALL), 0, **keywords)
        ep.recv(out := np.zeros(SMALL, np.uint8), **keywords)
        same(out, pattern(SMALL))
