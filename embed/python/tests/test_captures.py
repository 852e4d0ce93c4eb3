"""Graph captures beside calls, on the simulated driver."""

import contextlib
import sys
import types

import numpy as np
import pytest
from producers import CudaArray
from ranks import LONG, hear, pattern, same, tell
from simulated import Lazy, holding, needs_simulator, run, stand_in_for_cupy, stand_in_for_torch

pytestmark = needs_simulator


@contextlib.contextmanager
def capturing(gpu, stream):
    """Fails if the block spoils the capture."""
    gpu.begin_capture(stream)
    yield
    gpu.end_capture(stream)


def refuse_all(ep, buffer, **keywords):
    for call in (ep.send, ep.isend, ep.recv, ep.irecv, ep.send_array, ep.isend_array):
        with pytest.raises(ValueError, match="being captured"):
            call(buffer, 1, 1, **keywords)


# Each gives a buffer that the capturing stream is the stream of, and the call's keywords.
def by_its_interface(gpu, address, stream):
    return CudaArray(address, (LONG,), stream=stream), {}


def by_name(gpu, address, stream):
    return np.zeros(8), {"stream": stream}


def by_name_for_dlpack(gpu, address, stream):
    return Lazy(address, LONG, gpu.query), {"stream": stream}


def by_cupy_behind_dlpack(gpu, address, stream):
    stand_in_for_cupy(gpu, stream)
    return Lazy(address, LONG, lambda _: gpu.query(stream)), {}


def by_torch_behind_dlpack(gpu, address, stream):
    stand_in_for_torch(stream)
    return Lazy(address, LONG, lambda _: gpu.query(stream)), {}


@pytest.mark.parametrize(
    "produce",
    [by_its_interface, by_name, by_name_for_dlpack, by_cupy_behind_dlpack, by_torch_behind_dlpack],
)
def test_a_call_on_a_capturing_stream_is_refused_and_harms_nothing(produce):
    def capturer(ep, gpu):
        buffer, keywords = produce(gpu, gpu.alloc(LONG), stream := gpu.stream())
        ep.probe(1, 1)
        with capturing(gpu, stream):
            refuse_all(ep, buffer, **keywords)
        tell(ep, 1)
        ep.recv(out := np.zeros(LONG, np.uint8), 1, 1)
        same(out, pattern(LONG))

    def peer(ep, gpu):
        sending = ep.isend(pattern(LONG), 0, 1)
        # No refused send has left anything before this.
        assert ep.probe(0).tag == 999
        hear(ep, 0)
        sending.wait()

    run(capturer, peer)


@pytest.mark.parametrize("nbytes", [8, LONG])
def test_recv_array_on_a_capturing_stream_leaves_its_message(nbytes):
    def receiver(ep, gpu):
        stand_in_for_cupy(gpu, stream := gpu.stream())
        with capturing(gpu, stream), pytest.raises(ValueError, match="being captured"):
            ep.recv_array(device="cuda")
        got = ep.recv_array(device="cuda", timeout=10)
        assert gpu.read(got.address, nbytes) == pattern(nbytes).tobytes()

    run(lambda ep, gpu: ep.send_array(pattern(nbytes), 1), receiver)


@pytest.mark.parametrize("blocking", [False, True])
def test_transfers_beside_a_capture_succeed(blocking):
    def rank(ep, gpu):
        source, target = holding(gpu, pattern(LONG, ep.rank)), gpu.alloc(LONG)
        with capturing(gpu, gpu.stream(blocking)):
            receiving = ep.irecv(CudaArray(target, (LONG,)))
            ep.send(CudaArray(source, (LONG,)), 1 - ep.rank)
            receiving.wait()
        assert gpu.read(target, LONG) == pattern(LONG, 1 - ep.rank).tobytes()

    run(rank, rank)


def test_a_library_s_allocations_and_exports_spare_an_unrelated_capture():
    def rank(ep, gpu):
        def alloc(nbytes):
            gpu.query(idle)
            return gpu.alloc(nbytes)

        stand_in_for_cupy(gpu, idle := gpu.stream()).cuda.alloc = alloc
        array = Lazy(holding(gpu, pattern(LONG)), LONG, gpu.query)
        with capturing(gpu, gpu.stream()):
            sending = ep.isend_array(array, 0)
            got = ep.recv_array()
            sending.wait()
        assert gpu.read(got.address, LONG) == pattern(LONG).tobytes()

    run(rank)


def test_no_producer_is_asked_to_touch_the_default_stream_beside_a_blocking_capture():
    class JaxArray(Lazy):
        dtype = np.dtype(np.uint8)

    def capturer(ep, gpu):
        address = holding(gpu, pattern(LONG))
        sys.modules["jax"] = types.SimpleNamespace(Array=JaxArray)
        array = JaxArray(address, LONG, lambda stream: stream is None or gpu.query(stream))
        with capturing(gpu, gpu.stream(blocking=True)):
            refuse_all(ep, Lazy(address, LONG, gpu.query))
            ep.send(array, 1)
        # With no stream, JAX waits for the array itself.
        assert array.streams == [None]

    def peer(ep, gpu):
        ep.recv(out := np.zeros(LONG, np.uint8))
        same(out, pattern(LONG))

    run(capturer, peer)
