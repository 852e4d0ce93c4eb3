"""A message that a call leaves or gives back keeps its place."""

import asyncio

import numpy as np
import pytest
from ranks import DEADLINE, LONG, hear, pattern, run, same, tell

import nearwire


def take(ep, **wanted):
    out = bytearray(2)
    ep.recv(out, timeout=DEADLINE, **wanted)
    return bytes(out)


def assert_nothing_waits(ep):
    with pytest.raises(TimeoutError):
        ep.probe(timeout=0)


@pytest.mark.parametrize("nbytes", [8, 30_000, LONG])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_cancelled_receives_give_back_in_the_order_of_arrival(order, nbytes):
    def sender(ep):
        hear(ep, 1)
        for seed in range(2):
            ep.send(pattern(nbytes, seed), 1, 3)
        tell(ep, 1)
        ep.barrier()

    def receiver(ep):
        outs = np.zeros((3, nbytes), np.uint8)
        requests = [ep.irecv(out, 0, 3) for out in outs]
        tell(ep, 0)
        hear(ep, 0)
        for at in order:
            assert requests[at].cancel()
            outs[at] = 0
        for seed in range(2):
            ep.recv(outs[0], timeout=0)
            same(outs[0], pattern(nbytes, seed))
        ep.barrier()

    run(sender, receiver)


def test_a_cancelled_receive_does_not_pass_an_earlier_tag(ep):
    request = ep.irecv(bytearray(2), tag=2)
    for tag in (1, 2, 3):
        ep.send(b"M%d" % tag, 0, tag)
    ep.probe(tag=3)
    assert request.cancel()
    assert [take(ep) for _ in range(3)] == [b"M1", b"M2", b"M3"]


@pytest.mark.parametrize("call", ["recv", "recv_array"])
def test_a_refused_array_does_not_pass_an_earlier_tag(ep, call):
    for tag in (1, 2, 3):
        ep.send_array(np.array(tag), 0, tag)
    with pytest.raises((TypeError, ValueError), match=r"still waiting|device="):
        ep.recv(bytearray(8), tag=2) if call == "recv" else ep.recv_array(tag=2, device="bad")
    assert [ep.recv_array(timeout=0) for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("call", ["probe_async", "recv_array_async"])
def test_a_task_that_leaves_a_message_never_hides_it(ep, call):
    async def main():
        task = asyncio.create_task(getattr(ep, call)())
        await asyncio.sleep(0)
        request = ep.irecv(out := bytearray(2))
        ep.send(b"M1", 0, 1)
        ep.send(b"M2", 0, 2)
        request.wait(DEADLINE)
        assert (out, take(ep)) == (b"M1", b"M2")
        if call == "probe_async":
            assert (await task).tag == 1
        else:
            with pytest.raises(TypeError, match=r"\(tag 1\) was sent with send,"):
                await task

    asyncio.run(asyncio.wait_for(main(), DEADLINE))


@pytest.mark.parametrize("posted_first", [False, True])
def test_a_request_that_meets_an_array_leaves_it_at_once(ep, posted_first):
    request = ep.irecv(bytearray(8)) if posted_first else None
    for number in (1, 2):
        ep.send_array(np.array(number), 0)
    ep.probe()
    request = request or ep.irecv(bytearray(8))
    assert [ep.recv_array(timeout=1) for _ in range(2)] == [1, 2]
    with pytest.raises(TypeError, match="send_array"):
        request.wait(0)
    assert_nothing_waits(ep)


def test_an_array_that_was_refused_can_be_withdrawn(ep):
    sending = ep.isend_array(pattern(LONG), 0)
    with pytest.raises(TypeError, match="send_array"):
        ep.recv(bytearray(8), timeout=DEADLINE)
    assert sending.cancel()
    assert_nothing_waits(ep)


def test_a_message_that_was_truncated_unseen_fails_the_next_receive(ep):
    request = ep.irecv(bytearray(1), tag=1)
    for tag in (1, 2):
        ep.send(b"M%d" % tag, 0, tag)
    ep.probe(tag=2)
    del request
    with pytest.raises(nearwire.Withdrawn, match="too short a buffer"):
        take(ep)
    assert take(ep) == b"M2"
