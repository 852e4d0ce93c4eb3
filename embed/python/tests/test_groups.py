"""Groups: forming them, and messages by their ranks."""

import asyncio
import signal
import threading

import numpy as np
import pytest
from ranks import LONG, STAGED, die, hear, interrupted, pattern, run, same, tell

import nearwire


def reversed_pair(work, other=lambda ep: None):
    """Peer 2 is rank 0 of the group, and peer 0 is rank 1."""

    def member(ep):
        work(ep.group([2, 0], timeout=10), ep)
        ep.barrier(timeout=20)

    run(member, lambda ep: (other(ep), ep.barrier(timeout=20)), member, **STAGED)


def test_the_whole_job_is_the_default():
    def rank(ep):
        group = ep.group(timeout=10)
        assert (group.rank, group.size, group.members) == (ep.rank, 3, [0, 1, 2])
        assert repr(group) == f"<nearwire.Group: rank {ep.rank} of 3>"
        assert isinstance(group, nearwire.Messenger) and isinstance(ep, nearwire.Messenger)

    run(rank, rank, rank)


@pytest.mark.parametrize(("nbytes", "rung"), [(8, "inline"), (LONG, "staged")])
def test_every_call_speaks_in_the_group_s_ranks(nbytes, rung):
    data = pattern(nbytes)

    def send(group):
        statuses = [group.send(data, 1, tag) for tag in range(4)]
        statuses.append(group.isend(data, 1, 4).wait(10))
        statuses += [group.send_array(data, 1, 5), group.send_array(data, 1, 6)]
        statuses.append(group.isend_array(data, 1, 7).wait(10))
        statuses += [group.send_object(data, 1, 8), group.isend_object(data, 1, 9).wait(10)]
        assert [(it.source, it.peer) for it in statuses] == [(0, 1)] * 10

    async def receive(group):
        def into(call):
            status = call(out := np.zeros_like(data))
            assert status.rung == rung
            return out, status

        assert group.probe(timeout=10).source == (await group.probe_async(0)).source == 0
        results = [into(group.recv), into(lambda out: group.irecv(out, 0).wait(10))]
        results.append(group.recv_bytes(0, with_status=True))
        results.append(await group.recv_bytes_async(with_status=True))
        results.append(into(lambda out: group.recv(out, 0, 4)))
        results.append(group.recv_array(0, with_status=True))
        results.append(await group.recv_array_async(with_status=True))
        status = await (request := group.irecv_array(0))
        results += [(request.value, status), group.recv_object(with_status=True)]
        results.append(await group.recv_object_async(0, with_status=True))
        for tag, (got, status) in enumerate(results):
            assert (status.source, status.peer, status.tag) == (0, 0, tag)
            assert bytes(got) == data.tobytes()

    reversed_pair(lambda group, _: asyncio.run(receive(group)) if group.rank else send(group))


def test_its_messages_meet_no_receive_outside_it():
    def rank(ep):
        ways = [ep, ep.group(timeout=10), ep.group(timeout=10)]
        for at, way in enumerate(ways):
            way.send(bytes([at]), 1 - ep.rank)
        assert [way.recv_bytes(timeout=10) for way in ways[::-1]] == [b"\2", b"\1", b"\0"]

    run(rank, rank)


def test_errors_speak_in_the_group_s_ranks():
    def work(group, _):
        if group.rank == 0:
            group.send(b"long", 1, 7)
            group.send_array([1], 1, 8)
            return
        with pytest.raises(nearwire.Truncated, match=r"rank 0 of the group \(tag 7\)") as raised:
            group.recv(bytearray(1), 0, 7)
        assert raised.value.peer == raised.value.status.source == 0
        with pytest.raises(TypeError, match=r"from rank 0 \(tag 8\) was sent with send_array"):
            group.recv_bytes(0)
        for call in (lambda *a, **k: group.recv(bytearray(), *a, **k), group.recv_array):
            with pytest.raises(TimeoutError, match=r"from rank 0 of the group \(tag 9\) failed"):
                call(0, 9, timeout=0)
        with pytest.raises(ValueError, match="no rank 2 in a group of 2"):
            group.send(b"", 2)
        with pytest.raises(ValueError, match="a space of its own"):
            group.probe(space=1)

    reversed_pair(work)


def test_a_lost_member_is_named_by_its_rank():
    def survivor(ep):
        group = ep.group([1, 0], timeout=10)
        tell(group, 0)
        for call in (
            lambda: group.recv(bytearray(), 0),
            lambda: group.isend(b"", 0).wait(10),
            lambda: group.probe(0),
            lambda: asyncio.run(group.probe_async(0)),
            lambda: group.recv_bytes(0),
            lambda: group.recv_array(0),
        ):
            with pytest.raises(nearwire.PeerLost, match="rank 0 of the group") as raised:
                call()
            assert raised.value.peer == 0

    run(survivor, lambda ep: (hear(ep.group([1, 0], timeout=10), 1), die()), killed=[1])


@pytest.mark.parametrize(
    ("peers", "words"), [([0, 0], "named twice"), ([], "is not named"), ([0, -1], "out of range")]
)
def test_bad_members_are_refused(ep, peers, words):
    with pytest.raises(ValueError, match=words):
        ep.group(peers)


def test_forming_can_be_given_up_and_tried_again():
    def early(ep):
        with pytest.raises(TimeoutError, match=r"waited for the ranks \[1\]"):
            ep.group(timeout=0.05)
        with interrupted():
            ep.group()
        tell(ep, 1)
        tell(ep.group(timeout=10), 1)

    run(early, lambda ep: (hear(ep, 0), hear(ep.group(timeout=10), 0)))


@pytest.mark.parametrize("closer", ["thread", "handler"])
def test_closing_ends_the_wait(closer):
    def early(ep):
        if closer == "thread":
            threading.Timer(0.1, ep.close).start()
        else:
            signal.signal(signal.SIGALRM, lambda *_: ep.close())
            signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(nearwire.Error, match="the endpoint is closed"):
            ep.group(timeout=10)

    def late(ep):
        with pytest.raises(nearwire.PeerLost):
            hear(ep, 0)

    run(early, late)


def test_forming_serves_a_pending_array_receive():
    def receiver(ep):
        request = ep.irecv_array(1)
        ep.group(timeout=10)
        request.wait(10)
        same(request.value, pattern(LONG))

    run(receiver, lambda ep: (ep.send_array(pattern(LONG), 0), ep.group(timeout=10)))
