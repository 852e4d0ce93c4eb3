"""Memory that a peer has open, on a real NVIDIA GPU. These need the GPU to themselves."""

import functools
import time

import pytest
from cards import Card, needs, run_on_card
from ranks import LONG, hear, tell

BIG = 4 << 30


def exporter(releases, ep):
    card = Card()
    card.cupy.cuda.set_allocator(None)
    ep.send(card.full(LONG, 1), 1)
    ep.barrier()
    before, _ = card.cupy.cuda.runtime.memGetInfo()
    big = card.cupy.empty(BIG, "u1")
    assert ep.send(big[:LONG], 1).rung == "gpu-ipc"
    if releases:
        ep.release_device(big)
    del big
    tell(ep, 1)
    end = time.monotonic() + 8
    while (held := before - card.cupy.cuda.runtime.memGetInfo()[0]) > BIG // 4:
        assert time.monotonic() < end, f"{held >> 20} MiB are still held"
        time.sleep(0.05)
    tell(ep, 1)


def importer(releases, ep):
    card = Card()
    target = card.full(LONG, 0)
    ep.recv(target, 0)
    ep.barrier()
    ep.recv(target, 0, ready=releases)
    hear(ep, 0)
    if releases:
        ep.release_device()
    # A training loop, whose next kernel is always queued.
    done, events, end = ep.irecv(bytearray(), 0), [], time.monotonic() + 10
    while not done.test():
        assert time.monotonic() < end
        card.idle(card.default, 0.02)
        events.append(card.default.record())
        if len(events) > 2:
            events.pop(0).synchronize()


@needs("cupy")
@pytest.mark.parametrize("releases", [False, True], ids=["unasked", "released after ready"])
def test_freed_memory_comes_back_while_the_peer_computes(releases):
    run_on_card(functools.partial(exporter, releases), functools.partial(importer, releases))


def reuser(ep):
    card, addresses = Card(), set()
    card.cupy.cuda.set_allocator(None)
    for byte in (1, 2):
        source = card.full(8 * LONG, byte)
        addresses.add(source.data.ptr)
        hear(ep, 1)
        assert ep.send(source, 1).rung == "gpu-ipc"
        ep.barrier()
        del source
    assert len(addresses) == 1, "the address did not come back"


def busy_receiver(ep):
    card = Card()
    target, gate, side = card.full(8 * LONG, 0), card.pinned(1), card.stream()
    tell(ep, 0)
    ep.recv(target, 0)
    card.spin(side, gate.ctypes.data, 5)
    ep.barrier()
    tell(ep, 0)
    ep.recv(target, 0)
    gate[0] = 1
    ep.barrier()
    assert card.finish() == 1, "the receive waited for an unrelated kernel"
    assert (target.get() == 2).all()


@needs("cupy")
def test_an_address_that_comes_back_makes_no_receive_wait_for_a_kernel():
    run_on_card(reuser, busy_receiver)
