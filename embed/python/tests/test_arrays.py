"""Array messages."""

import array
import collections
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from producers import DLPack
from ranks import LONG, STAGED, die, hear, interrupted, pattern, run, same, tell

import nearwire

PADDED = np.dtype([("a", "u1"), ("b", "<f8", (2,)), ("c", [("d", ">i2")])], align=True)
DTYPES = ["?", "i1", "u8", "f2", ">f4", "c16", "M8[ns]", "m8[D]", "S3", "U2", PADDED]
DTYPES += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
SHAPES = [(), (0,), (3, 0, 2), (5,), (2, 3, 4), (300, 301)]


def sample(shape, dtype, seed=0):
    dtype = np.dtype(dtype)
    return np.ndarray(shape, dtype, pattern(int(np.prod(shape)) * dtype.itemsize, seed))


def test_every_dtype_and_shape_arrives():
    cases = [(shape, dtype) for dtype in DTYPES for shape in SHAPES]

    def sender(ep):
        for case in cases:
            assert ep.send_array(sample(*case), 1, tag=2).nbytes == sample(*case).nbytes

    def receiver(ep):
        for case in cases:
            got, status = ep.recv_array(with_status=True)
            same(got, sample(*case))
            assert got.flags.writeable and got.flags.aligned
            assert (status.source, status.tag, status.nbytes) == (0, 2, got.nbytes)
            assert status.is_array

    run(sender, receiver)


def batch(seed):
    small = {f"w{at}": sample((at, 7), "f4", seed + at) for at in range(20)}
    return {
        "x": sample((seed % 5 + 1, LONG // 8), "u2", seed),
        3: [small, ()],
        "y": pattern(70_000),
    }


def check_batch(got, seed):
    wanted = batch(seed)
    assert [*got] == ["x", 3, "y"] and got[3][1] == () and [*got[3][0]] == [*wanted[3][0]]
    same(got["x"], wanted["x"])
    same(got["y"], wanted["y"])
    for key, value in wanted[3][0].items():
        same(got[3][0][key], value)


@pytest.mark.parametrize("settings", [{}, STAGED, {"eager_limit": 0}, {"unexpected_limit": 0}])
def test_nested_values_keep_their_form(settings):
    def sender(ep):
        ep.send_array(collections.OrderedDict(batch(1)), 1)
        ep.send_array({}, 1)
        ep.send_array(
            (np.array(2, "f4"), bytearray(b"ab"), array.array("h", [3]), DLPack(np.eye(2))), 1
        )

    def receiver(ep):
        check_batch(ep.recv_array(0, device="cpu"), 1)
        assert ep.recv_array() == {}
        wanted = np.array(2, "f4"), np.array([97, 98], "u1"), np.array([3], "h"), np.eye(2)
        got = ep.recv_array()
        assert type(got) is tuple
        for pair in zip(got, wanted, strict=True):
            same(*pair)

    run(sender, receiver, **settings)


def test_a_long_array_takes_the_rung_of_a_plain_message():
    def sender(ep):
        assert ep.send_array({"a": ep.alloc(LONG), "b": np.ones(3)}, 1).rung == "shared-heap"

    def receiver(ep):
        value, status = ep.recv_array(with_status=True)
        assert (status.rung, status.nbytes) == ("shared-heap", LONG + 24)
        same(value["a"], np.zeros(LONG, np.uint8))

    run(sender, receiver)


def test_small_arrays_need_no_answer_from_the_receiver():
    def rank(ep):
        for seed in range(200):
            ep.send_array({at: pattern(16, seed + at) for at in range(10)}, 1 - ep.rank)
        for seed in range(200):
            same(ep.recv_array()[9], pattern(16, seed + 9))

    run(rank, rank)


def test_many_senders_and_threads_never_mix_their_arrays():
    def sender(ep):
        def send(seed):
            ep.send_array(batch(seed), 0, tag=seed)

        with ThreadPoolExecutor(3) as pool:
            [*pool.map(send, range(100 * ep.rank, 100 * ep.rank + 12))]

    def receiver(ep):
        def receive(_):
            got, status = ep.recv_array(with_status=True)
            check_batch(got, status.tag)
            return status.source, status.tag

        with ThreadPoolExecutor(3) as pool:
            seen = sorted(pool.map(receive, range(24)))
        assert seen == [(rank, 100 * rank + at) for rank in (1, 2) for at in range(12)]

    run(receiver, sender, sender)


@pytest.mark.parametrize("nbytes", [8, LONG])
def test_the_wrong_call_is_an_error_that_leaves_the_message(nbytes):
    def sender(ep):
        ep.send_array(pattern(nbytes, 1), 1, tag=1)
        ep.send(pattern(nbytes, 2), 1, tag=2)

    def receiver(ep):
        out = np.zeros(nbytes, np.uint8)
        assert ep.probe().is_array
        for call in (lambda: ep.recv(out), lambda: ep.irecv(out).wait()):
            with pytest.raises(TypeError, match=r"rank 0 \(tag 1\).*take it with recv_array"):
                call()
        assert not out.any()
        same(ep.recv_array(), pattern(nbytes, 1))
        with pytest.raises(TypeError, match=r"\(tag 2\).*take it with recv$"):
            ep.recv_array()
        ep.recv(out)
        same(out, pattern(nbytes, 2))

    run(sender, receiver)


def test_a_receive_that_gives_up_halfway_is_taken_up_by_the_next():
    resume = multiprocessing.get_context("fork").Event()

    def sender(ep):
        requests = [ep.isend_array(batch(seed), 1) for seed in (4, 5)]
        # A staged message moves only while its sender is in a call.
        resume.wait()
        assert all(request.wait().is_array for request in requests)

    def receiver(ep):
        ep.probe()
        for _ in range(2):
            with pytest.raises(TimeoutError):
                ep.recv_array(timeout=0.05)
        with interrupted():
            ep.recv_array()
        resume.set()
        check_batch(ep.recv_array(), 4)
        check_batch(ep.recv_array(), 5)

    run(sender, receiver, progress_thread=False, **STAGED)


def test_a_send_that_gives_up_is_never_seen():
    def sender(ep):
        with pytest.raises(TimeoutError):
            ep.send_array(batch(1), 1, timeout=0.05)
        with interrupted():
            ep.send_array(batch(2), 1)
        assert ep.isend_array(batch(3), 1).cancel()
        tell(ep, 1)
        ep.send_array(batch(4), 1)

    def receiver(ep):
        hear(ep, 0)
        check_batch(ep.recv_array(), 4)

    run(sender, receiver)


def test_a_sender_that_dies_halfway_is_lost():
    def sender(ep):
        ep.send_array(np.arange(3), 1)
        request = ep.isend_array(batch(1), 1)
        assert request.test() is None
        die()

    def receiver(ep):
        with pytest.raises(nearwire.PeerLost):
            hear(ep, 0)
        same(ep.recv_array(), np.arange(3))
        with pytest.raises(nearwire.PeerLost):
            ep.recv_array(0)

    run(sender, receiver, killed=[0])


def test_a_bad_device_leaves_the_message(ep):
    request = ep.isend_array(batch(1), 0)
    with pytest.raises(ValueError, match="tpu"):
        ep.recv_array(device="tpu")
    check_batch(ep.recv_array(), 1)
    assert request.wait().is_array


def test_what_is_no_array_is_refused_with_its_place(ep):
    endless = []
    endless.append(endless)
    for value, error, words in [
        ({"a": [np.ones(1), {3}]}, TypeError, r"(?s)set is not an array.*value\['a'\]\[1\]"),
        ({"a": np.array([None])}, TypeError, r"(?s)object array.*value\['a'\]"),
        ([np.broadcast_to(np.uint8(0), 2**62) for _ in range(2)], ValueError, "overflows"),
        ({1.5: np.ones(1)}, TypeError, "keys"),
        (np.ma.array([1]), TypeError, "mask"),
        (endless, ValueError, "32 deep"),
    ]:
        with pytest.raises(error, match=words):
            ep.send_array(value, 0)


def test_strings_of_no_characters_arrive(ep):
    for value in (np.str_(""), np.bytes_(b""), np.ndarray((2, 3), "U0")):
        ep.send_array(value, 0)
        got = ep.recv_array(timeout=0)
        assert (got.dtype, got.shape, got.tolist()) == (value.dtype, value.shape, value.tolist())


def test_errors_do_not_show_how_arrays_travel(ep):
    with nearwire.open() as other:
        sending = ep.isend_array(pattern(LONG), peer := ep.connect(other.address), 5)
        other.probe(timeout=60)
        with pytest.raises(TimeoutError) as waited:
            other.recv(bytearray(), tag=6, timeout=0)
    with pytest.raises(nearwire.PeerLost) as lost:
        sending.wait(60)
    assert str(waited.value).endswith("(tag 5) was waiting")
    assert "space" not in str(lost.value) and "(tag 5)" in str(lost.value)
    assert lost.value.peer == peer
