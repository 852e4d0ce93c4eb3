"""What a tree of arrays may hold, where it may land, and that it is one message."""

import asyncio
import collections
import contextlib
import enum
import multiprocessing
import random
import struct

import numpy as np
import pytest
import simulated
from producers import CudaArray
from ranks import DEADLINE, LONG, STAGED, hear, pattern, run, same, tell

import nearwire

MAX_PARTS = 32768
VALUES = [None, True, False, 0, -1, 2**63, -(2**63), -(7**4000), 0.5, -0.0, float("nan"), 1 - 2j]
VALUES += ["", "é\0\ud800", b"", b"x", b"\0" * LONG, (), [], {True: 1, 2**70: 2, "k": [None]}]
VALUES += [np.float64(2), np.bool_(True), np.str_("ab"), np.datetime64("2020-01-02"), np.int8(-3)]


def test_plain_values_arrive_as_they_were():
    def sender(ep):
        for value in [*VALUES, {"id": VALUES, "x": np.ones(2)}]:
            ep.send_array(value, 1)

    def receiver(ep):
        for value in VALUES:
            assert repr(asyncio.run(ep.recv_array_async())) == repr(value)
        assert repr(ep.recv_array()) == repr({"id": VALUES, "x": np.ones(2)})

    run(sender, receiver)


@pytest.mark.parametrize("nbytes", [8, LONG])
def test_the_same_array_stays_the_same(ep, nbytes):
    array = pattern(nbytes)
    sending = ep.isend_array([array, {"tied": array}, array.copy()], 0)
    got = ep.recv_array(timeout=DEADLINE)
    assert got[0] is got[1]["tied"] and got[0] is not got[2]
    assert sending.wait(DEADLINE).nbytes == 2 * nbytes


def test_a_subclass_is_refused_unless_it_adds_nothing(ep, tmp_path):
    class Metres(np.ndarray):
        pass

    for value in (np.ones(3).view(Metres), enum.IntEnum("Level", "LOW").LOW):
        with pytest.raises(TypeError, match=r"(?s)subclass.*send_object.*value\[0\]"):
            ep.send_array([value], 0)
    ep.send_array(np.memmap(tmp_path / "map", "u1", "w+", shape=3), 0)
    same(ep.recv_array(timeout=0), np.zeros(3, "u1"))


def test_fields_may_be_out_of_order(ep):
    view = np.array([(1, 2.5), (2, 3.5)], [("id", "i4"), ("mass", "f8")])[["mass", "id"]]
    ep.send_array(view, 0)
    same(ep.recv_array(timeout=0), view)


def test_more_long_arrays_than_parts_still_go(ep):
    whole = pattern(MAX_PARTS + 5000)
    sending = ep.isend_array([whole[at : at + 4097] for at in range(MAX_PARTS + 20)], 0)
    got = ep.recv_array(timeout=DEADLINE)
    assert all((got[at] == whole[at : at + 4097]).all() for at in range(MAX_PARTS + 20))
    sending.wait(DEADLINE)


def test_spaces_are_apart(ep):
    ep.send_array(1, 0, space=3), ep.send_object(2, 0, space=4), ep.send_array(3, 0)
    assert ep.recv_array(timeout=0) == 3
    assert (ep.recv_object(space=4, timeout=0), ep.recv_array(space=3, timeout=0)) == (2, 1)


@pytest.mark.parametrize("nbytes", [8, LONG])
def test_out_is_filled_and_a_misfit_leaves_the_message(nbytes):
    array = pattern(nbytes)

    def receiver(ep):
        a, b, c = np.zeros((3, nbytes), "u1")
        good = collections.OrderedDict(step=0, tied=b, w=[a, c], name=b"")
        for change, words in [
            ({"w": [a, c[1:]]}, r"out\['w'\]\[1\] is of uint8 with shape"),
            ({"tied": b.view("i1")}, r"out\['tied'\] is of int8"),
            ({"tied": None}, r"out\['tied'\] is of type NoneType"),
            ({"step": a}, r"out\['step'\] .* a plain value"),
            ({"w": [a]}, r"out\['w'\] has a length of 1"),
            ({"w": [a, a]}, r"out\['w'\]\[1\] is also out\['w'\]\[0\]"),
            ({"more": 1}, r"out\['more'\] is there"),
            ({"tied": np.frombuffer(bytes(nbytes), "u1")}, r"(?s)read-only.*out\['tied'\]"),
        ]:
            with pytest.raises(ValueError, match=words):
                ep.recv_array(out=good | change)
        with pytest.raises(ValueError, match=r"out\['w'\] is missing"):
            ep.recv_array(out={})
        with pytest.raises(ValueError, match="no device="):
            ep.recv_array(out=good, device="cpu")
        assert not (a.any() or b.any() or c.any())
        got = ep.recv_array(out=good)
        assert (got["step"], got["name"]) == (7, b"net") and got["w"][0] is a and got["tied"] is b
        same(a, array), same(b, array), same(c, ~array)

    value = {"w": (array, ~array), "step": 7, "name": b"net", "tied": array}
    run(lambda ep: ep.send_array(value, 1), receiver)


def test_requests_take_messages_in_the_order_they_were_posted(ep):
    first, second, third = (ep.irecv_array(0) for _ in range(3))
    assert first.test() is None
    with pytest.raises(TimeoutError, match="still pending"):
        first.wait(0)
    with pytest.raises(ValueError, match="irecv_array"):
        _ = first.value
    sends = [ep.isend_array(value, 0) for value in (None, pattern(LONG), "last")]
    assert third.cancel()
    assert second.wait(DEADLINE).nbytes == LONG and not second.cancel()
    same(second.value, pattern(LONG))
    assert nearwire.wait_any([ep.irecv_array(0, 5), first], DEADLINE) == 1 and first.value is None
    ep.irecv_array(0)

    async def last():
        await (request := ep.irecv_array(0))
        return request.value

    assert asyncio.run(asyncio.wait_for(last(), DEADLINE)) == "last"
    nearwire.wait_all(sends, DEADLINE)


def test_ranks_that_post_a_request_and_then_send_both_get_through():
    def rank(ep):
        request = ep.irecv_array(out=(out := np.zeros(LONG, "u1")))
        ep.send_array(pattern(LONG, ep.rank), 1 - ep.rank)
        request.wait()
        same(out, pattern(LONG, 1 - ep.rank))

    run(rank, rank)


@pytest.mark.parametrize("how", ["blocking", "awaited", "request"])
def test_stalled_senders_hold_up_nobody_else_and_keep_their_order(how):
    resume = multiprocessing.get_context("fork").Event()

    def stalled(ep):
        requests = [ep.isend_array((ep.rank, at, pattern(n)), 0) for at, n in enumerate((LONG, 1))]
        tell(ep, 0)
        resume.wait(DEADLINE)
        nearwire.wait_all(requests)

    def healthy(ep):
        hear(ep, 0)
        for at, nbytes in enumerate((1, LONG)):
            ep.send_array((ep.rank, at, pattern(nbytes)), 0)

    def server(ep):
        def receive():
            if how == "request":
                (request := ep.irecv_array()).wait()
                return request.value[:2]
            return (ep.recv_array() if how == "blocking" else asyncio.run(ep.recv_array_async()))[
                :2
            ]

        hear(ep, 1), hear(ep, 2), tell(ep, 3)
        assert [receive(), receive()] == [(3, 0), (3, 1)]
        resume.set()
        rest = sorted((receive() for _ in range(4)), key=lambda it: it[0])
        assert rest == [(1, 0), (1, 1), (2, 0), (2, 1)]

    run(server, stalled, stalled, healthy, progress_thread=False, **STAGED)


@pytest.mark.parametrize("settings", [{}, STAGED])
@pytest.mark.parametrize("awaited", [False, True])
def test_a_loop_of_short_timeouts_ends(awaited, settings):
    async def receive(ep):
        async with asyncio.timeout(0.0001):
            return await ep.recv_array_async()

    def receiver(ep):
        while True:
            with contextlib.suppress(TimeoutError):
                got = asyncio.run(receive(ep)) if awaited else ep.recv_array(timeout=0)
                return same(got[1], np.ones(64 * LONG, "u1"))

    run(lambda ep: ep.send_array([1, np.ones(64 * LONG, "u1")], 1), receiver, **settings)


def test_a_send_that_raises_was_not_delivered():
    def sender(ep):
        for number in range(200):
            while True:
                with contextlib.suppress(TimeoutError):
                    ep.send_array((number, np.ones((2, LONG // 4), "u1")), 1, timeout=0.0005)
                    break

    def receiver(ep):
        seen = []
        while len(seen) < 200:
            with contextlib.suppress(TimeoutError, nearwire.Withdrawn):
                seen.append(ep.recv_array(0, timeout=random.random() / 1000)[0])
        assert seen == [*range(200)]

    run(sender, receiver)


def test_sends_that_time_out_leave_nothing_at_the_receiver():
    settings = {"progress_thread": False, "unexpected_limit": "1MiB"}
    with nearwire.open(**settings) as server, nearwire.open(**settings) as client:
        peer, value = client.connect(server.address), [pattern(60_000), pattern(LONG)]
        for _ in range(300):
            with pytest.raises(TimeoutError):
                client.send_array(value, peer, timeout=0)
            with pytest.raises(TimeoutError):
                server.recv_array(timeout=0)
        assert client.send(b"x", peer, timeout=DEADLINE).rung == "inline"


def header(description, *arrays):
    entries = [len(array) | 1 << 63 for array in arrays]
    numbers = struct.pack(f"<{2 + len(arrays)}Q", len(arrays), len(description), *entries)
    return b"nwarray3" + numbers + description + b"".join(arrays)


@simulated.needs_simulator
def test_a_malformed_header_drops_that_message_alone(ep):
    huge = b"\xff" * 8 + b"\x7f"
    good = header(b"\0\5uint8\1\2\0" + b"\x0b\2\7\1a\x08\0\3\1\x09\2\4\2ff\5\0", b"xy")
    ep._send_header(good)
    assert repr(ep.recv_array()) == repr({"a": np.frombuffer(b"xy", "u1"), 1: [255, 0.0]})
    for bad, words in [
        *((good[:cut], "malformed") for cut in range(len(good))),
        (header(b"\x09\1" * 30_000 + b"\0"), "malformed"),
        (header(b"\x09" + huge), "malformed"),
        (header(b"\x08\0"), "malformed"),
        (header(b"\0\0"), "malformed"),
        (header(b"\x07\1\xff"), "malformed"),
        (header(b"\x04\1z"), "malformed"),
        (header(b"\x0b\1\x09\0\0"), "malformed"),
        (header(b"\x0b\2\1\0\1\0"), "malformed"),
        (header(b"\0\5uint8\3\0" + huge * 2 + b"\0\x08\0", b""), "malformed"),
        (header(b"\0\5uint8\1" + huge + b"\0\x08\0", b"x"), "shapes do not fit"),
        *(
            (header(b"\0\5uint8\2\1\2" + order + b"\x08\0", b"xy"), "malformed")
            for order in (b"\2\1\1", b"\2\0\2", b"\1\1", b"\3\2\1\0", b"\1" + huge)
        ),
        (header(b"\0\5int64\2\0" + huge + b"\2\1\0\x08\0", b""), "malformed"),
        (header(b"\0\6object\0\0\x08\0", bytes(8)), "dtype object is unknown"),
        (header(b"\4\x10__import__('os')\0\0\x08\0", b"x"), "is unknown"),
    ]:
        for keywords in ({}, {"device": "cpu"}):
            ep._send_header(bad)
            with pytest.raises(nearwire.Error, match=words):
                ep.recv_array(timeout=0, **keywords)
    with pytest.raises(TimeoutError):
        ep.probe(timeout=0)


@simulated.needs_simulator
def test_out_may_be_on_a_gpu():
    value = {"short": pattern(96), "long": pattern(LONG), "step": 3}

    def receiver(ep, gpu):
        cupy = simulated.stand_in_for_cupy(gpu)
        sizes = {"short": 96, "long": LONG}
        out = {key: cupy.ndarray((n,), np.dtype("u1"), gpu.alloc(n)) for key, n in sizes.items()}
        assert ep.recv_array(out=out | {"step": 0}) == out | {"step": 3}
        for key, nbytes in sizes.items():
            assert gpu.read(out[key].address, nbytes) == value[key].tobytes()

    simulated.run(lambda ep, gpu: ep.send_array(value, 1), receiver)


@simulated.needs_simulator
def test_more_gpu_arrays_than_parts_are_refused():
    def rank(ep, gpu):
        address = gpu.alloc(8)
        with pytest.raises(ValueError, match="at most 32767 arrays that are on a GPU"):
            ep.send_array([CudaArray(address, (8,)) for _ in range(MAX_PARTS)], 0, ready=True)

    simulated.run(rank)
