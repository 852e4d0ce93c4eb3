"""Channels on the simulated GPU."""

import os
import threading
import time
import weakref

import numpy as np
import pytest
import simulated
from producers import CudaArray, DeviceDLPack
from ranks import die, hear, interrupted, job_name, pattern, run_processes, tell
from simulated import DEFAULT, Gpu, bytes_at, holding, stand_in_for_cupy, stand_in_for_torch

import nearwire

pytestmark = simulated.needs_simulator
each_way = pytest.mark.parametrize("mps", [False, True], ids=["in turns", "mps"])
PATIENCE = 20
BYTE = np.dtype("u1")


def open_channel(ep, rung="device-slots", **options):
    link = ep.group(timeout=PATIENCE).channel(gpu=0, highest=rung, timeout=PATIENCE, **options)
    assert link.rung == rung, link.passed_over
    return link


def array(gpu, values, **more):
    made = CudaArray(address := holding(gpu, values), (values.nbytes,), **more)
    made.address, made.read = address, lambda: gpu.read(address, values.nbytes)
    return made


def zeros(gpu, nbytes=8, **more):
    return array(gpu, np.zeros(nbytes, BYTE), **more)


def shift(link, source, target, **options):
    up, down = (link.rank + 1) % link.size, (link.rank - 1) % link.size
    link.exchange(sends=[(source, up)], recvs=[(target, down)], **options)


@each_way
@pytest.mark.parametrize("rung", ["device-slots", "host-slots", "blocking"])
def test_a_line_of_ranks_swaps_with_its_neighbours(rung, mps):
    def rank(ep, gpu):
        down, up = [None, 0, 1, 2, None][ep.rank : ep.rank + 3 : 2]
        with open_channel(ep, rung, peers=[down, up], memory=8 << 20) as link:
            assert (link.rank, link.size, link.gpu) == (ep.rank, 3, 0)
            assert link.peers == [it for it in range(3) if abs(it - ep.rank) < 2]
            assert repr(link) == f"<nearwire.Channel: rank {ep.rank} of 3 on GPU 0, {rung}>"
            assert ("device-slots" in link.passed_over) == (rung != "device-slots")
            assert rung == "blocking" or link.takes_turns != mps
            for nbytes in (1, 4099, 3 << 20):
                own = array(gpu, pattern(nbytes, ep.rank))
                recvs = [(zeros(gpu, nbytes), peer) for peer in (down, up)]
                link.exchange(sends=[(own, up), (own, down)], recvs=recvs)
                link.synchronize(timeout=PATIENCE)
                for got, peer in recvs:
                    wanted = bytes(nbytes) if peer is None else pattern(nbytes, peer).tobytes()
                    assert got.read() == wanted

    simulated.run(rank, rank, rank, mps=mps)


def test_views_of_any_stride_and_pinned_memory():
    def rank(ep, gpu):
        link, Array = open_channel(ep), stand_in_for_cupy(gpu).ndarray
        values = pattern(600).reshape(20, 30)
        if ep.rank == 0:
            link.send(Array((15, 20), BYTE, holding(gpu, values) + 29, (-2, 30)), 1)
            return link.synchronize(PATIENCE)
        target = bytes_at(holding(gpu, np.zeros(900, BYTE), "pinned"), 900).reshape(15, 60)
        link.recv(target[:, ::3], 0)
        link.synchronize(PATIENCE)
        assert (target[:, ::3] == values[:, ::-2].T).all()
        assert not target[:, 1::3].any() and not target[:, 2::3].any()

    simulated.run(rank, rank)


@each_way
@pytest.mark.parametrize("kind", ["cupy", "torch", "interface", "pinned", "dlpack"])
def test_a_captured_step_is_replayed_between_plain_calls(kind, mps):
    nbytes, steps = 5000, 60

    def rank(ep, gpu):
        # Any touch of the default stream spoils the capture of a blocking one.
        stream = gpu.stream(blocking=True)
        named = {"stream": stream} if kind in ("dlpack", "interface") else {}
        if kind == "torch":
            Tensor = stand_in_for_torch(stream)
        elif not named:
            Array = stand_in_for_cupy(gpu, stream).ndarray
        wrap = {
            "cupy": lambda at: Array((nbytes,), BYTE, at),
            "torch": lambda at: Tensor(at, nbytes),
            "interface": lambda at: CudaArray(at, (nbytes,), stream=stream),
            "pinned": lambda at: bytes_at(at, nbytes),
            "dlpack": lambda at: DeviceDLPack(np.empty(nbytes, BYTE), at),
        }[kind]
        link = ep.group().channel(gpu=0 if named else None, timeout=PATIENCE)
        assert link.rung == "device-slots"
        allocator = "pinned" if kind in ("torch", "pinned") else "device"
        addresses = [holding(gpu, pattern(nbytes, ep.rank), allocator) for _ in range(2)]

        def step():
            values, spare = map(wrap, addresses)
            gpu.add_on(stream, addresses[0], nbytes, 1)
            shift(link, values, spare, **(named if kind == "dlpack" else {}))
            shift(link, spare, values, **named)
            assert getattr(values, "streams", [-1]) in ([-1], [-1, -1])
            return weakref.ref(values)

        gpu.begin_capture(stream)
        captured = step()
        graph = gpu.finish_graph(stream)
        for at in range(steps):
            step() if at % 7 == ep.rank else gpu.replay(graph, stream)
        gpu.replay(graph, stream)
        link.synchronize(PATIENCE, **named)
        wanted = pattern(nbytes, (ep.rank - 2 * (steps + 1)) % 3) + BYTE.type(steps + 1)
        assert gpu.read(addresses[0], nbytes) == wanted.tobytes()
        other = open_channel(ep)
        link = None
        other.synchronize(PATIENCE)
        assert captured() is not None
        gpu.destroy_graph(graph)
        other.synchronize(PATIENCE)
        assert captured() is None

    simulated.run(rank, rank, rank, mps=mps)


def test_arrays_live_until_their_call_has_run_and_no_longer():
    def rank(ep, gpu):
        link, alive = open_channel(ep), weakref.WeakSet()
        if ep.rank == 0:
            alive.add(target := zeros(gpu))
            link.recv(target, 1)
            del target
            link.exchange()
            assert len(alive) == 1
            tell(ep, 1)
        else:
            hear(ep, 0)
            link.send(zeros(gpu), 0)
        link.synchronize(PATIENCE)
        assert not alive
        source, address = zeros(gpu), gpu.alloc(8)
        for _ in range(200):
            alive.add(target := CudaArray(address, (8,)))
            shift(link, source, target)
            gpu.synchronize(DEFAULT)
            assert len(alive) <= 2

    simulated.run(rank, rank)


@pytest.mark.parametrize("end", ["drop", "close", "endpoint"])
def test_closing_waits_for_plain_calls(end):
    def rank(at):
        gpu, ep = Gpu(), nearwire.join(job, at, 2)
        link, buffer = open_channel(ep), array(gpu, pattern(1000, at))
        time.sleep(0.1 * at)
        link.send(buffer, 0) if at else link.recv(buffer, 1)
        if end == "drop":
            del link
        else:
            (ep if end == "endpoint" else link).close()
            with pytest.raises(nearwire.Error, match="closed"):
                link.send(buffer, 0)
        assert buffer.read() == pattern(1000, 1).tobytes()

    job = job_name()
    run_processes([(rank, 0), (rank, 1)])


def waiting(error, words):
    """A rank whose receive from rank 0 is never met."""

    def rank(ep, gpu):
        link = open_channel(ep)
        link.recv(zeros(gpu), 0)
        tell(ep, 0)
        with pytest.raises(error, match=words):
            link.synchronize(PATIENCE)
        gpu.synchronize(DEFAULT)
        with pytest.raises(error, match=words):
            link.check()

    return rank


def acting(act):
    def rank(ep, gpu):
        link = open_channel(ep)
        hear(ep, 1)
        act(link, gpu)

    return rank


BAD_CALLS = {
    "is not a buffer": lambda link, gpu: link.send("text", 1),
    "out of range": lambda link, gpu: link.send(zeros(gpu), -1),
    "only 2 ranks": lambda link, gpu: link.send(zeros(gpu), 2),
    "is not a stream": lambda link, gpu: link.send(zeros(gpu), 1, stream="text"),
    "read-only": lambda link, gpu: link.recv(zeros(gpu, read_only=True), 1),
    "ordinary host memory": lambda link, gpu: link.send(np.zeros(8, BYTE), 1),
    "list tuples": lambda link, gpu: link.exchange(sends=(zeros(gpu), 1)),
    "choose one": lambda link, gpu: shift(link, zeros(gpu), zeros(gpu, stream=gpu.stream())),
}


@pytest.mark.parametrize("words", BAD_CALLS)
def test_a_bad_argument_fails_the_peers_too(words):
    def act(link, gpu):
        with pytest.raises((TypeError, ValueError), match=words):
            BAD_CALLS[words](link, gpu)

    simulated.run(acting(act), waiting(ValueError, f"a call of rank 0 was refused.*{words}"))


@pytest.mark.parametrize(
    "bad", [{"highest": "best"}, {"memory": -1}, {"peers": 1}, {"peers": [5]}, {"timeout": -1}]
)
def test_a_bad_option_fails_the_opening_on_every_rank(bad):
    def rank(ep, _):
        words = "on rank 0" if ep.rank else None
        with pytest.raises((TypeError, ValueError, OverflowError), match=words):
            ep.group().channel(gpu=0, **({"timeout": PATIENCE} if ep.rank else bad))

    simulated.run(rank, rank)


def test_lengths_must_agree():
    words = "rank 0 sent 9 bytes to rank 1, whose receive is of 8 bytes"

    def act(link, gpu):
        with pytest.raises(ValueError, match=words):
            shift(link, zeros(gpu, 9), zeros(gpu))
            link.synchronize(PATIENCE)

    simulated.run(acting(act), waiting(ValueError, words))


@pytest.mark.parametrize(
    ("dtypes", "words"),
    [(["<f4", "<i4"], ["f32", "i32"]), (["|b1", "|u1"], ["a named type", "u8"])],
)
def test_dtypes_must_agree(dtypes, words):
    def rank(ep, gpu):
        link, dtype = open_channel(ep), np.dtype(dtypes[ep.rank])
        buffer = CudaArray(zeros(gpu).address, (8 // dtype.itemsize,), dtype.str)
        with pytest.raises(ValueError) as raised:
            link.broadcast(buffer, 0)
            link.synchronize(PATIENCE)
        assert all(word in str(raised.value) for word in words), raised.value

    simulated.run(rank, rank)


def by_timeout(link, gpu):
    link.recv(zeros(gpu), 1)
    with pytest.raises(TimeoutError):
        link.synchronize(0.05)


def by_interrupt(link, gpu):
    link.recv(zeros(gpu), 1)
    with interrupted():
        link.synchronize()


def by_another_thread(link, gpu):
    link.recv(zeros(gpu), 1)
    threading.Timer(0.05, link.abort).start()
    with pytest.raises(nearwire.Cancelled):
        link.synchronize(PATIENCE)


def by_exception(link, gpu):
    warned = pytest.warns(RuntimeWarning, match="before its calls had run")
    with warned, pytest.raises(ZeroDivisionError), link:
        link.recv(zeros(gpu), 1)
        raise ZeroDivisionError


@each_way
@pytest.mark.parametrize(
    ("act", "error", "words"),
    [
        (by_timeout, TimeoutError, "rank 0 gave up"),
        (by_interrupt, nearwire.Cancelled, "rank 0 gave up.*interrupted"),
        (by_another_thread, nearwire.Cancelled, "rank 0 has aborted"),
        (by_exception, nearwire.PeerLost, "rank 0 has closed"),
    ],
)
def test_giving_up_frees_every_rank(act, error, words, mps):
    simulated.run(acting(act), waiting(error, words), mps=mps)


@pytest.mark.parametrize("is_killed", [False, True], ids=["exits", "is killed"])
def test_a_rank_that_leaves_frees_the_others(is_killed):
    def leaver():
        Gpu()
        kept.append(ep := nearwire.join(job, 0, 2))
        kept.append(open_channel(ep))
        hear(ep, 1)
        die() if is_killed else nearwire._native._close_all()

    def survivor():
        gpu = Gpu()
        waiting(nearwire.PeerLost, "rank 0")(nearwire.join(job, 1, 2), gpu)

    job, kept = job_name(), []
    run_processes([(leaver,), (survivor,)], killed=[0] * is_killed)


def test_a_forked_child_leaves_the_channel_to_its_parent():
    def rank(ep, gpu):
        link, source, target = open_channel(ep), array(gpu, pattern(99, ep.rank)), zeros(gpu, 99)
        shift(link, source, target)
        if (child := os.fork()) == 0:
            status = 1
            try:
                for call in (link.check, link.synchronize, lambda: link.send(source, 0)):
                    with pytest.raises(nearwire.Error, match="before a fork"):
                        call()
                link.abort()
                link.close()
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        link.synchronize(PATIENCE)
        assert target.read() == pattern(99, 1 - ep.rank).tobytes()

    simulated.run(rank, rank)
