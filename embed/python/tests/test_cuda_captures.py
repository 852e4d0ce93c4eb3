"""Graph captures beside transfers, on a real NVIDIA GPU."""

import functools
import time

import numpy as np
import pytest
from cards import Card, expect, needs, run_on_card
from producers import DLPack
from ranks import LONG, hear, pattern, same, tell


def exchange_during(capturing, ep, card, nbytes):
    peer = 1 - ep.rank
    source, early, late = (card.full(nbytes, byte) for byte in (1 + ep.rank, 0, 0))
    pending = ep.irecv(early, peer, 1)
    with capturing():
        ep.barrier()
        ep.send(source, peer, 1)
        pending.wait()
        receiving = ep.irecv(late, peer, 2)
        ep.send(source, peer, 2)
        receiving.wait()
        sending = ep.isend_array(source, peer, 3)
        allocated = ep.recv_array(peer, 3)
        sending.wait()
    for array in (early, late, allocated):
        assert (array.get() == 1 + peer).all(), nbytes


def beside_rank(blocking, elsewhere, ep):
    card = Card()
    capturing = functools.partial(card.capturing, blocking, elsewhere)
    # Each buffer is an allocation of its own, which the peer must open during the capture.
    card.cupy.cuda.set_allocator(None)
    for nbytes in (8, 4 * LONG):
        exchange_during(capturing, ep, card, nbytes)
    # Nothing is pending now, and each side lets go of what the other has freed.
    with capturing():
        time.sleep(2)


@needs("cupy")
@pytest.mark.parametrize("blocking", [False, True], ids=["non-blocking", "blocking"])
@pytest.mark.parametrize("elsewhere", [False, True], ids=["this thread", "another thread"])
def test_a_capture_and_the_transfers_beside_it_succeed(blocking, elsewhere):
    run_on_card(*[functools.partial(beside_rank, blocking, elsewhere)] * 2)


def check_refusals(ep, array):
    for buffer in (array, DLPack(array)):
        for call in (ep.send, ep.recv, ep.send_array):
            with pytest.raises(ValueError, match="being captured"):
                call(buffer, 1, 1, timeout=10)
        for start in (ep.isend, ep.irecv, ep.isend_array):
            with pytest.raises(ValueError, match="being captured"):
                start(buffer, 1, 1).wait(10)
    with pytest.raises(ValueError, match="being captured"):
        ep.recv_array(1, 2, device="cuda", timeout=10)


def cupy_refuser(ep):
    card = Card()
    array = card.full(LONG, 0)
    ep.probe(1, 2)
    with card.capturing(blocking=False) as stream, stream:
        check_refusals(ep, array)
    ep.recv(array, 1, 1)
    same(array.get(), pattern(LONG, 1))
    same(ep.recv_array(1, 2, device="cuda").get(), pattern(LONG, 2))
    tell(ep, 1)
    ep.send(card.full(LONG, 7), 1, 1)


def torch_refuser(ep):
    import torch

    array = torch.zeros(LONG, dtype=torch.uint8, device="cuda")
    count, graph = torch.zeros(1, device="cuda").add_(1), torch.cuda.CUDAGraph()
    ep.probe(1, 2)
    with torch.cuda.graph(graph):
        count.add_(1)
        check_refusals(ep, array)
        count.add_(1)
    graph.replay()
    assert count.item() == 3
    ep.recv(array, 1, 1)
    same(array.cpu().numpy(), pattern(LONG, 1))
    same(ep.recv_array(1, 2, device="cuda").cpu().numpy(), pattern(LONG, 2))
    tell(ep, 1)
    ep.send(array.fill_(7), 1, 1)


def refuser_s_peer(ep):
    pending = [ep.isend(pattern(LONG, 1), 0, 1), ep.isend_array(pattern(LONG, 2), 0, 2)]
    hear(ep, 0)
    # No refused send has left anything before this one.
    expect(ep, LONG, 7)
    for request in pending:
        request.wait()


@needs("cupy", "torch")
@pytest.mark.parametrize("refuser", [cupy_refuser, torch_refuser])
def test_a_transfer_on_a_capturing_stream_is_refused_and_harms_nothing(refuser):
    run_on_card(refuser, refuser_s_peer)


def allocating_rank(ep):
    import torch

    card = Card()
    torch.zeros(1, device="cuda")
    sending = ep.isend_array(torch.ones(32 * LONG, dtype=torch.uint8), 0)
    # PyTorch's cache has nothing of this size, so it calls the driver.
    with card.capturing(blocking=False, elsewhere=True):
        got = ep.recv_array(device="cuda")
    sending.wait()
    same(got.cpu().numpy(), np.ones(32 * LONG, np.uint8))


@needs("cupy", "torch")
def test_allocating_a_tensor_spares_another_thread_s_capture():
    run_on_card(allocating_rank)
