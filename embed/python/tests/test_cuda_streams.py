"""What transfers wait for, on a real NVIDIA GPU."""

import asyncio
import functools
import itertools

import numpy as np
import pytest
from cards import Card, expect, needs, run_on_card
from producers import CudaArray
from ranks import LONG, hear, pattern, same, tell

SMALL = 256


def send_awaited(ep, *arguments, **keywords):
    async def send():
        await ep.isend(*arguments, **keywords)

    asyncio.run(send())


def sends(ep):
    return [ep.send, ep.send_array, functools.partial(send_awaited, ep)]


def address_of(array):
    if isinstance(array, np.ndarray):
        return array.ctypes.data
    return array.__cuda_array_interface__["data"][0]


def check_both_ways(ep, card, array, stream, what, /, **keywords):
    """Rank 0 sends behind a slow writer, and then receives behind a slow reader."""
    nbytes, address = array.shape[0], address_of(array)
    for byte, send in enumerate(sends(ep), 1):
        if ep.rank == 0:
            card.fill(stream, address, nbytes, byte)
            send(array, 1, **keywords)
        else:
            expect(ep, nbytes, byte, (what, nbytes, send))
    if ep.rank == 1:
        return ep.send(np.full(nbytes, 9, np.uint8), 0)
    read = card.full(nbytes, 0)
    ep.probe(1)
    card.copy(stream, read.data.ptr, address, nbytes)
    ep.recv(array, 1, **keywords)
    card.finish()
    assert (read.get() == byte).all(), (what, nbytes, "the reader saw the message")
    card.copy(stream, read.data.ptr, address, nbytes, after=0)
    card.finish()
    assert (read.get() == 9).all(), (what, nbytes)


def numba_rank(kinds, ep):
    from numba import cuda

    card = Card()
    side = card.stream()
    aside = cuda.external_stream(side.ptr)
    makers = {
        "device": lambda n: (cuda.device_array(n, "u1"), card.default),
        "device aside": lambda n: (cuda.device_array(n, "u1", stream=aside), side),
        "managed": lambda n: (cuda.managed_array(n, "u1"), card.default),
        "managed aside": lambda n: (cuda.managed_array(n, "u1", stream=aside), side),
        "managed slice": lambda n: (cuda.managed_array(n + 8, "u1", stream=aside)[8:], side),
        "mapped": lambda n: (cuda.mapped_array(n, "u1"), card.default),
        "mapped aside": lambda n: (cuda.mapped_array(n, "u1", stream=aside), side),
    }
    for name, nbytes in itertools.product(makers, (SMALL, LONG)):
        if name.startswith(kinds):
            check_both_ways(ep, card, *makers[name](nbytes), name)
    if kinds == "device":
        check_both_ways(ep, card, cuda.device_array(SMALL, "u1"), side, "named", stream=aside)


@needs("cupy", "numba")
@pytest.mark.parametrize("kinds", ["device", "managed", "mapped"])
def test_numba(kinds):
    run_on_card(*[functools.partial(numba_rank, kinds)] * 2)


def named_rank(ep):
    card = Card()
    side = card.stream()
    for nbytes in (SMALL, LONG):
        check_both_ways(ep, card, card.pinned(nbytes), side, "pinned", stream=side)
        check_both_ways(ep, card, card.full(nbytes, 0), side, "device", stream=side.ptr)
    # Plain host memory, which a callback on the stream fills.
    if ep.rank == 1:
        return expect(ep, SMALL, 5)
    plain = np.zeros(SMALL, np.uint8)
    card.idle(side, 0.2)
    side.launch_host_func(plain.fill, 5)
    ep.send(plain, 1, stream=side)


@needs("cupy")
def test_a_named_stream_counts_for_any_memory():
    run_on_card(named_rank, named_rank)


JAX_TYPES = ["float32", "bfloat16", "float8_e4m3fn", "int4"]
# The first round of a type compiles its conversion, which gives the products time to end.
JAX_ROUNDS = [(name, call, 1 + call) for name in JAX_TYPES for call in (0, 1, 2, 3, 4)]


def jax_values(name, value):
    import ml_dtypes

    return np.full(LONG, value, getattr(ml_dtypes, name, name))


def jax_sender(ep):
    import jax
    import jax.numpy as jnp

    @jax.jit
    def slowly(value, ones):
        for _ in range(60):
            ones = ones @ ones / len(ones)
        return jnp.broadcast_to(value * ones[0, 0], (LONG,))

    card, ones = Card(), jnp.ones((4096, 4096), jnp.float32)
    assert jax.default_backend() == "gpu"
    calls = [ep.send, *sends(ep), functools.partial(ep.send, stream=card.stream())]
    for name, call, value in JAX_ROUNDS:
        calls[call](slowly(float(value), ones).astype(name), 1)
    for name in JAX_TYPES:
        array = slowly(6.0, ones).astype(name).block_until_ready()
        ep.send(array, 1, ready=True)
        # Asked for the default stream, JAX would spoil this capture.
        with card.capturing(blocking=True, mode="Relaxed"):
            ep.send(array, 1)


def jax_receiver(ep):
    last = [(name, 0, 6) for name in JAX_TYPES for _ in range(2)]
    for name, call, value in JAX_ROUNDS + last:
        wanted = jax_values(name, value)
        if ep.probe(0).is_array:
            got = ep.recv_array(0, device="cpu")
        else:
            ep.recv(got := np.zeros_like(wanted), 0)
        assert got.dtype == wanted.dtype and (got == wanted).all(), (name, call, value)


@needs("cupy", "jax")
def test_jax_results_are_sent_once_they_are_computed():
    run_on_card(jax_sender, jax_receiver)


def pinned_sender(ep):
    import torch

    ep.send(torch.ones(SMALL, dtype=torch.uint8), 1)
    assert not torch.cuda.is_initialized()
    card = Card()
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        handle = stream.cuda_stream
        aside = card.cupy.cuda.ExternalStream(handle) if handle else card.default
        for nbytes in (SMALL, LONG):
            pinned = torch.zeros(nbytes, dtype=torch.uint8).pin_memory()
            device = torch.zeros(nbytes, dtype=torch.uint8, device="cuda")
            card.finish()
            with torch.cuda.stream(stream):
                for byte, send in enumerate(sends(ep), 1):
                    card.fill(aside, device.data_ptr(), nbytes, byte)
                    send(pinned.copy_(device, non_blocking=True), 1)
                ep.probe(1)
                card.fill(aside, device.data_ptr(), nbytes, 0)
                device.copy_(pinned, non_blocking=True)
                ep.recv(pinned, 1)
            card.finish()
            assert (device.cpu() == byte).all() and (pinned == 9).all(), (stream, nbytes)
    card.fill(aside, device.data_ptr(), LONG, 8)
    ep.send(device, 1, stream=stream)


def pinned_receiver(ep):
    expect(ep, SMALL, 1)
    for stream, nbytes in itertools.product(("default", "side"), (SMALL, LONG)):
        for byte in (1, 2, 3):
            expect(ep, nbytes, byte, (stream, nbytes, byte))
        ep.send(np.full(nbytes, 9, np.uint8), 0)
    expect(ep, LONG, 8)


@needs("cupy", "torch")
def test_a_pinned_tensor_waits_for_its_copies():
    run_on_card(pinned_sender, pinned_receiver)


def ready_rank(ep):
    card = Card()
    for nbytes, on_gpu in itertools.product((8, LONG), (False, True)):
        if ep.rank == 0:
            source = card.full(nbytes, 3) if on_gpu else np.full(nbytes, 3, np.uint8)
            hear(ep, 1)
            ep.send(source, 1)
            continue
        target = card.full(nbytes, 0)
        card.spin(card.default, target.data.ptr + nbytes - 1)
        tell(ep, 0)
        ep.recv(target, 0, ready=True)
        assert card.finish() == 3, (nbytes, on_gpu, "the kernel gave up")
        assert (target.get() == 3).all()


@needs("cupy")
def test_ready_serves_a_kernel_that_spins_until_its_message_lands():
    run_on_card(ready_rank, ready_rank)


def timeout_rank(ep):
    card = Card()
    side, gate, array = card.stream(), card.pinned(1), card.full(LONG, 4)
    # The first transfers load what the later ones need.
    sending = ep.isend(array, 1 - ep.rank)
    ep.recv(card.full(LONG, 0), 1 - ep.rank)
    sending.wait()
    if ep.rank == 1:
        pending = [ep.isend(pattern(LONG), 0, 1), ep.isend_array(pattern(LONG), 0, 2)]
        ep.recv(out := np.zeros(LONG, np.uint8), 0, 3)
        assert (out == 4).all()
        return [request.wait() for request in pending]
    target = card.full(LONG, 0)
    ep.probe(1, 2)
    with side:
        # The pool keeps this for `recv_array`.
        card.cupy.empty(LONG, np.uint8)
        card.spin(side, gate.ctypes.data, 20)
        sending = ep.isend(array, 1, 3)
        for call in (
            lambda: ep.send(array, 1, 4, timeout=0.2),
            lambda: ep.send_array(array, 1, 4, timeout=0.2),
            lambda: ep.send(gate, 1, 4, timeout=0.2, stream=side),
            lambda: sending.wait(0.2),
            lambda: ep.recv(target, 1, 1, timeout=0.2),
            lambda: ep.recv_array(1, 2, device="cuda", timeout=0.2),
        ):
            with pytest.raises(TimeoutError, match=f"stream {side.ptr:#x} of GPU 0 was busy"):
                call()
        gate[0] = 1
        sending.wait()
        ep.recv(target, 1, 1)
        got = ep.recv_array(1, 2, device="cuda")
    assert card.finish() == 1
    same(target.get(), pattern(LONG))
    same(got.get(), pattern(LONG))


@needs("cupy")
def test_a_timeout_names_the_busy_stream_and_loses_nothing():
    run_on_card(timeout_rank, timeout_rank)


def malloc_rank(ep):
    card, values, out = Card(), np.zeros(LONG, np.uint8), np.zeros(LONG, np.uint8)
    source, target = (CudaArray(array.ctypes.data, (LONG,)) for array in (values, out))
    if not card.cupy.cuda.Device().attributes["PageableMemoryAccess"]:
        with pytest.raises(ValueError, match="no driver knows"):
            ep.send(source, 0)
        return
    card.fill(card.default, values.ctypes.data, LONG, 6)
    sending = ep.isend(source, 0)
    ep.recv(target, 0)
    sending.wait()
    assert (out == 6).all()


@needs("cupy")
def test_malloc_memory_behind_an_interface_goes_where_the_gpu_can_use_it():
    run_on_card(malloc_rank)
