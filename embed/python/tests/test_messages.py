"""Plain messages: matching, rungs, errors and requests."""

import gc
import pickle
import weakref

import numpy as np
import pytest
from ranks import KERNEL_COPY, LONG, STAGED, die, hear, pattern, run, same, tell

import nearwire


@pytest.mark.parametrize(
    ("nbytes", "settings", "rung"),
    [
        (0, {}, "inline"),
        (8, {}, "inline"),
        (40_000, {}, "staged"),
        (LONG + 3, STAGED, "staged"),
        (LONG + 3, KERNEL_COPY, "kernel-copy"),
    ],
)
def test_a_message_arrives_by_its_rung(nbytes, settings, rung):
    def sender(ep):
        status = ep.send(pattern(nbytes), 1, tag=7)
        assert (status.source, status.tag, status.nbytes) == (0, 7, nbytes)

    def receiver(ep):
        out = np.zeros(nbytes + 5, np.uint8)
        status = ep.recv(out, 0, tag=7, timeout=30.0)
        assert (status.source, status.tag, status.nbytes, status.is_array) == (0, 7, nbytes, False)
        # Where tracing is forbidden the system refuses kernel-copy.
        refused = status.passed_over.get("kernel-copy") == "refused"
        assert status.rung == ("staged" if refused else rung)
        same(out, np.append(pattern(nbytes), np.zeros(5, np.uint8)))

    run(sender, receiver, **settings)


def test_alloc_gives_zeroed_arrays_that_take_the_shared_heap():
    def sender(ep):
        array = ep.alloc((512, 512), np.float32)
        same(array, np.zeros((512, 512), np.float32))
        array[:] = np.arange(512)
        half = array[256:]
        del array
        assert ep.send(half, 1).rung == "shared-heap"
        same(ep.alloc(0), np.zeros(0, np.uint8))
        with pytest.raises(ValueError, match="shape"):
            ep.alloc((2, -1))
        with pytest.raises(TypeError, match="object array"):
            ep.alloc(3, object)
        with pytest.raises(nearwire.Error, match="no room"):
            ep.alloc(1 << 50)

    def receiver(ep):
        out = ep.alloc(LONG // 2)
        assert ep.recv(out).rung == "shared-heap"
        same(out.view(np.float32), np.tile(np.arange(512, dtype=np.float32), 256))

    run(sender, receiver)


def test_source_and_tag_choose_and_default_to_any():
    def sender(ep):
        for tag in (1, 2**64 - 1, 3):
            ep.send(bytes([ep.rank, tag % 256]), 0, tag)
        ep.barrier()

    def receiver(ep):
        out = bytearray(2)
        assert ep.probe(2, 3).nbytes == 2
        assert (ep.recv(out, 2, 2**64 - 1).source, out) == (2, b"\x02\xff")
        assert (ep.recv(out, source=1).tag, out) == (1, b"\x01\x01")
        assert (ep.recv(out, tag=1).source, out) == (2, b"\x02\x01")
        rest = {(status.source, status.tag) for status in (ep.recv(out) for _ in range(3))}
        assert rest == {(1, 2**64 - 1), (1, 3), (2, 3)}
        with pytest.raises(TimeoutError, match="any rank"):
            ep.probe(timeout=0)
        ep.barrier()

    run(receiver, sender, sender)


@pytest.mark.parametrize("nbytes", [100, LONG])
def test_a_short_buffer_gets_what_fits(nbytes):
    def receiver(ep):
        out = np.zeros(10, np.uint8)
        with pytest.raises(nearwire.Truncated) as raised:
            ep.recv(out)
        error = pickle.loads(pickle.dumps(raised.value))
        assert (error.peer, error.status.nbytes, error.status.tag) == (0, nbytes, 4)
        assert repr(error.status) == repr(raised.value.status)
        same(out, pattern(nbytes)[:10])

    run(lambda ep: ep.send(pattern(nbytes), 1, 4), receiver)


def test_timeouts_lose_nothing():
    def sender(ep):
        with pytest.raises(TimeoutError, match="send to rank 1"):
            ep.send(pattern(LONG, 1), 1, tag=5, timeout=0.15)
        with pytest.raises(TimeoutError, match="barrier"):
            ep.barrier(timeout=0.01)
        tell(ep, 1)
        hear(ep, 1)
        ep.send(pattern(LONG), 1, tag=5)
        ep.barrier()

    def receiver(ep):
        hear(ep, 0)
        out = np.zeros(LONG, np.uint8)
        with pytest.raises(TimeoutError, match=r"receive from rank 0 \(tag 5\)"):
            ep.recv(out, 0, 5, timeout=0.15)
        request = ep.irecv(out, 0, 5)
        with pytest.raises(TimeoutError):
            request.wait(0.01)
        assert request.test() is None
        tell(ep, 0)
        assert request.wait().nbytes == request.test().nbytes == LONG
        assert not request.cancel()
        same(out, pattern(LONG))
        ep.barrier(timeout=float("inf"))

    run(sender, receiver)


def test_a_dead_peer_is_lost_after_what_it_sent():
    def victim(ep):
        ep.send(b"last", 0)
        hear(ep, 0)
        die()

    def survivor(ep):
        out = bytearray(4)
        request = ep.irecv(bytearray(1), tag=1)
        tell(ep, 1)
        with pytest.raises(nearwire.PeerLost) as raised:
            ep.recv(out, 1, tag=2)
        assert raised.value.peer == 1
        assert (ep.recv(out).source, out) == (1, b"last")
        calls = [request.wait, ep.probe, ep.recv_array, ep.barrier]
        calls += [lambda: ep.recv(out), lambda: ep.send(out, 1), lambda: ep.send_array(out, 1)]
        for call in calls:
            with pytest.raises(nearwire.PeerLost):
                call()

    run(survivor, victim, killed=[1])


@pytest.mark.parametrize("keeps_request", [True, False])
def test_a_pending_send_keeps_its_buffer_alive(keeps_request):
    def sender(ep):
        array = pattern(8 * LONG)
        alive, request = weakref.ref(array), ep.isend(array, 1)
        del array
        if not keeps_request:
            del request
        gc.collect()
        assert alive() is not None
        tell(ep, 1)
        hear(ep, 1)
        if keeps_request:
            assert request.wait().nbytes == 8 * LONG
        while alive() is not None:
            ep.peers()

    def receiver(ep):
        hear(ep, 0)
        out = np.zeros(8 * LONG, np.uint8)
        ep.recv(out, 0, 0)
        same(out, pattern(8 * LONG))
        tell(ep, 0)

    run(sender, receiver)


def test_a_pending_receive_pins_its_buffer_until_it_ends(ep):
    out = bytearray(4)
    request = ep.irecv(out)
    with pytest.raises(BufferError):
        out.append(0)
    ep.send(b"abcd", 0)
    request.wait()
    out.append(0)
    assert out == b"abcd\0"


@pytest.mark.parametrize("nbytes", [0, 8, LONG])
@pytest.mark.parametrize("arrived", [False, True])
@pytest.mark.parametrize("how", ["cancel", "drop"])
def test_a_receive_that_is_given_up_leaves_its_message(how, arrived, nbytes):
    def sender(ep):
        hear(ep, 1)
        for seed in range(3):
            ep.send(pattern(nbytes, seed), 1, tag=3)
        tell(ep, 1)

    def receiver(ep):
        requests = [ep.irecv(np.zeros(nbytes, np.uint8), 0, 3) for _ in range(3)]
        if arrived:
            tell(ep, 0)
            hear(ep, 0)
        for request in requests if how == "cancel" else []:
            assert request.cancel()
            with pytest.raises(nearwire.Cancelled):
                request.wait()
        requests.clear()
        if not arrived:
            tell(ep, 0)
        for seed in range(3):
            out = np.zeros(nbytes, np.uint8)
            status = ep.recv(out, tag=3)
            assert (status.source, status.nbytes) == (0, nbytes)
            same(out, pattern(nbytes, seed))
        if not arrived:
            hear(ep, 0)

    run(sender, receiver)


def test_a_cancelled_send_is_never_seen(ep):
    assert ep.isend(pattern(LONG), 0).cancel()
    assert not ep.isend(b"gone", 0).cancel()
    assert ep.recv(bytearray(LONG)).nbytes == 4


def test_a_status_never_changes(ep):
    statuses = [ep.send(b"", 0, tag) for tag in range(3)] + [ep.recv(bytearray()) for _ in range(3)]
    assert [status.tag for status in statuses] == [0, 1, 2] * 2
    del statuses
    assert ep.send(b"x", 0, 9).tag == 9


def test_bad_arguments_are_named(ep):
    for call, error, words in [
        (lambda: ep.send(b"", 5), ValueError, "5"),
        (lambda: ep.send(b"", -1), ValueError, "-1 is out of range"),
        (lambda: ep.recv(bytearray(), tag=2**64), ValueError, "out of range"),
        (lambda: ep.recv(bytearray(), timeout=-1), ValueError, "timeout"),
        (lambda: ep.recv(bytearray(), timeout=float("nan")), ValueError, "timeout"),
        (lambda: ep.send(b"", "0"), TypeError, "str"),
        (lambda: ep.connect(""), ValueError, "name"),
        (lambda: nearwire.join(job="a"), TypeError, "all of job, rank and size"),
        (lambda: nearwire.join("a", 2, 2), ValueError, "rank 2 is out of range"),
        (lambda: nearwire.open(eager_limit="much"), ValueError, "much"),
        (lambda: nearwire.open(colour=1), ValueError, "(?i)colour"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert ep.send(b"", np.int64(0), np.uint8(3)).tag == 3


def test_a_status_names_the_other_end(ep):
    with nearwire.open() as other:
        peer = ep.connect(other.address)
        for sent in (ep.send(b"", peer), ep.send_array(np.ones(1), peer)):
            for status in (sent, pickle.loads(pickle.dumps(sent))):
                assert (status.source, status.peer) == (ep.rank, peer)
        got = other.recv(bytearray(), timeout=60)
        assert [got.source] == [got.peer] == other.peers()
