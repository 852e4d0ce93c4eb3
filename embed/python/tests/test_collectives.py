"""Collectives on the host and on the simulated GPU."""

import array
import asyncio
import ctypes
import threading
import time
import weakref

import collecting
import ml_dtypes
import numpy as np
import pytest
import simulated
from collecting import PATIENCE, Host, blocking, check_ops, check_patterns, enqueued, started
from producers import DLPack
from ranks import die, hear, interrupted, run, same, tell
from simulated import holding, needs_simulator, stand_in_for_cupy

import nearwire

DTYPES = [*"?bBhHiIlLefdFD", ml_dtypes.bfloat16]
each_way = pytest.mark.parametrize("way", [blocking, started])


def in_group(*works, **options):
    run(*[lambda ep, work=work: work(ep.group(timeout=PATIENCE)) for work in works], **options)


def check_sum(group):
    group.allreduce(ones := np.ones(3), timeout=PATIENCE)
    same(ones, np.full(3, float(group.size)))


@each_way
@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_every_pattern_op_and_dtype(size, way):
    def work(group):
        for count in (0, 1, 1001, 100_003):
            for uneven in (False, True):
                check_patterns(group, way(group), Host(), count, uneven)
        check_ops(group, way(group), Host(), DTYPES)
        collecting.check_views(group, way(group), Host())

    in_group(*[work] * size)


@pytest.mark.parametrize("value", ["u1", "i2", "f4", "f8", "i8"])
def test_locations(value):
    def work(group):
        dtype = np.dtype(f"{value},i4", align=True)
        for op, wanted in (("min", [(0, 10), (5, 10)]), ("max", [(2, 12), (5, 10)])):
            pairs = np.array([(group.rank, 10 + group.rank), (5, 10 + group.rank)], dtype)
            group.allreduce(pairs, f"{op}-location", timeout=PATIENCE)
            assert pairs.tolist() == wanted

    in_group(work, work, work)


def test_buffers_of_other_kinds():
    def work(group):
        call, rank = blocking(group), group.rank
        call("broadcast", text := bytearray(5) if rank else b"hello", 0)
        assert text == b"hello"
        call("allreduce", numbers := array.array("d", [1, rank]))
        assert numbers.tolist() == [2, 1]
        call("allreduce", DLPack(shorts := np.full(3, 300, "i2")))
        assert shorts.tolist() == [600] * 3
        names = np.zeros(3, "U3")
        call("allgather", np.array(["abc"] * (rank + 1)), out=names, counts=np.array([1, 2]))
        assert names.tolist() == ["abc"] * 3
        call("scatter", None if rank else np.arange(2), 0, out=(own := np.zeros(1, int)))
        assert own[0] == rank
        # The counts that a rank gives differ from those that it takes.
        out = np.zeros(2 * rank + 2, int)
        call("alltoall", np.arange(3), out=out, counts=[1, 2], out_counts=[rank + 1] * 2)
        assert out.tolist() == [[0, 0], [1, 2, 1, 2]][rank]

    in_group(work, work)


X = np.zeros(4)
BAD_CALLS = [
    ("allreduce", [object()], {}, TypeError, "is not a buffer"),
    ("allreduce", [b"1234"], {}, ValueError, "read-only"),
    ("allreduce", [X, "mean"], {}, ValueError, "op='mean' is none of"),
    ("allreduce", [X, "xor"], {}, ValueError, "xor is not defined for f64"),
    ("allreduce", [X.astype(">f8")], {}, TypeError, "sum is not defined for"),
    ("allreduce", [X.astype(bool), "average"], {}, TypeError, "not defined for bool"),
    ("allreduce", [X, "max-location"], {}, TypeError, "needs a dtype such as"),
    ("allreduce", [np.zeros(1, "f8,i4"), "max-location"], {}, TypeError, "align=True"),
    ("allreduce", [X], {"out": X.astype("i8")}, TypeError, "float64, but out= has int64"),
    ("allreduce", [X], {"stream": "s"}, TypeError, "is not a stream"),
    ("allreduce", [X[:3]], {"out": X[1:]}, ValueError, "overlap, but are not the same"),
    ("allreduce", [X], {"out": X[::-1]}, ValueError, "overlap, but are not the same"),
    ("scan", [X[:2]], {"out": X[::2]}, ValueError, "overlap, but are not the same"),
    ("allgather", [X[2:]], {"out": X}, ValueError, "overlap, but not in just this rank's part"),
    ("broadcast", [X, 2], {}, ValueError, "there is no rank 2"),
    ("broadcast", [X, -1], {}, ValueError, "out of range for a root"),
    ("broadcast", [X, None], {}, TypeError, "None is no root"),
    ("allgather", [X], {"counts": [4]}, ValueError, "1 parts for 2 ranks"),
    ("allgather", [X], {"counts": [4, 2**63]}, ValueError, "is not within"),
    ("allgather", [X[:3]], {}, ValueError, "3 elements make no 2 equal parts"),
    ("reduce_scatter", [X[:3]], {}, ValueError, "3 elements make no 2 equal parts"),
    ("allreduce", [X], {"out": np.zeros(5)}, ValueError, "has 4 elements, but out= has 5"),
    ("allreduce", [None], {}, TypeError, "None is no buffer"),
    ("allreduce", [X.astype(X.dtype.newbyteorder())], {}, TypeError, "not in this machine's order"),
    ("allgather", [np.zeros(4, "i4,i4,i4")[["f0", "f2"]]], {}, ValueError, "only the fields"),
    ("alltoall", [X], {"out_counts": [2, 2]}, ValueError, "out=, which is missing"),
]


@each_way
def test_a_bad_argument_fails_the_call_on_all_and_spares_the_group(way):
    def wrong(group):
        for name, arguments, named, error, words in BAD_CALLS:
            with pytest.raises(error, match=words):
                way(group)(name, *arguments, **named)
            check_sum(group)

    def right(group):
        for *_, words in BAD_CALLS:
            with pytest.raises(ValueError, match=f"rank 0.*{words}"):
                way(group)("allreduce", np.zeros(4))
            check_sum(group)

    in_group(wrong, right)


def test_views_of_one_array_may_interleave_or_be_in_place():
    def work(group):
        grid = np.zeros((2, 60_000, 3))
        grid[:, :, 0] = ramp = np.arange(60_000)
        group.allreduce(grid[0, :, 0], out=grid[0, ::-1, 1], timeout=PATIENCE)
        assert (grid[0, ::-1, 1] == 2 * ramp).all()
        group.allreduce(grid[1, :, 0], out=grid[1, :, 0], timeout=PATIENCE)
        assert (grid[1, :, 0] == 2 * ramp).all()
        grid[group.rank, :, 2] = ramp + group.rank
        group.allgather(grid[group.rank, :, 2], out=grid[:, :, 2], timeout=PATIENCE)
        assert (grid[:, :, 2] == [ramp, ramp + 1]).all()

    in_group(work, work)


def test_a_bad_timeout_is_told_to_the_others():
    def work(group):
        with pytest.raises(ValueError, match="a timeout is None or a number"):
            group.barrier(timeout=[-1, PATIENCE][group.rank])
        check_sum(group)

    in_group(work, work)


def test_ranks_that_disagree_hear_both_sides():
    def work(group):
        call, rank, located = blocking(group), group.rank, np.dtype("f8,i4", align=True)
        for arguments, words in (
            (["allreduce", np.zeros(4), ["sum", "max"][rank]], ["sum of f64", "max of f64"]),
            (["broadcast", np.zeros(4, ["f4", "i4"][rank]), 0], ["f32", "i32"]),
            (["broadcast", np.zeros(4, ["<f8", ">f8"][rank]), 0], ["f64", ">f8"]),
            (["broadcast", np.zeros(4, ["M8[ms]", "M8[s]"][rank]), 0], ["[ms]", "[s]"]),
            (["allgather", np.zeros(4, ["i4,i4", "f4,f4"][rank])], ["i4", "f4"]),
            (["allgather", [np.zeros(4), np.zeros(2, located)][rank]], ["f64", "names"]),
            (["allreduce", np.zeros(4, ["?", "u1"][rank]), "max"], ["max of bool", "max of u8"]),
            (["broadcast", np.zeros(4), rank], ["root 0", "root 1"]),
            (["allreduce", np.zeros(4 + rank)], ["32 bytes", "40 bytes"]),
            ([["scan", "allgather"][rank], np.zeros(4)], ["scan", "allgather"]),
        ):
            with pytest.raises(ValueError) as raised:
                call(*arguments)
            assert all(word in str(raised.value) for word in words), raised.value
            check_sum(group)

    in_group(work, work)


def test_one_dtype_may_be_spelt_in_two_ways():
    def work(group):
        pairs = np.zeros(4, np.dtype("f4,i4", align=group.rank == 0))
        pairs["f1"] = 7 - group.rank
        group.broadcast(pairs.view([np.ndarray, np.recarray][group.rank]), 0, timeout=PATIENCE)
        text = [b"abcd", ctypes.create_string_buffer(4)][group.rank]
        group.broadcast(text, 0, timeout=PATIENCE)
        assert (pairs["f1"] == 7).all() and bytes(text) == b"abcd"

    in_group(work, work)


@each_way
def test_survivors_of_a_death_form_a_new_group(way):
    def survivor(ep):
        with pytest.raises(nearwire.PeerLost, match="rank 0") as raised:
            way(ep.group([2, 0, 1], timeout=PATIENCE))("allreduce", np.ones(5))
        assert raised.value.peer == 0
        check_sum(ep.group([0, 1], timeout=PATIENCE))

    def victim(ep):
        _group = ep.group([2, 0, 1], timeout=PATIENCE)
        time.sleep(0.2)
        die()

    run(survivor, survivor, victim, killed=[2])


def time_out(group):
    with pytest.raises(TimeoutError, match=r"\[1\]|rank 1"):
        group.allreduce(np.ones(1), timeout=0.05)


def interrupt(group):
    with interrupted():
        group.barrier()


def abort_from_a_thread(group):
    threading.Timer(0.05, group.abort).start()
    with pytest.raises(nearwire.Cancelled, match="aborted"):
        group.barrier(timeout=PATIENCE)


def cancel(group):
    assert group.iallreduce(np.ones(1)).cancel()


def cancel_the_task(group):
    async def main():
        async with asyncio.timeout(0.05):
            await group.ibarrier()

    with pytest.raises(TimeoutError):
        asyncio.run(main())


@pytest.mark.parametrize(
    "give_up", [time_out, interrupt, abort_from_a_thread, cancel, cancel_the_task]
)
def test_giving_up_breaks_the_group_for_all(give_up):
    def work(group):
        (give_up(group), tell(group, 1)) if group.rank == 0 else hear(group, 0)
        with pytest.raises((TimeoutError, nearwire.Cancelled), match="the group is broken") as why:
            group.barrier(timeout=PATIENCE)
        assert give_up is time_out or why.value.peer == 0

    in_group(work, work)


def test_requests_are_waited_for_awaited_or_dropped():
    async def finish(request):
        assert await request is None

    def work(group):
        if group.rank == 1:
            hear(group, 0)
        dropped, kept, awaited = (np.ones(100_000) for _ in range(3))
        alive = weakref.ref(dropped)
        group.iallreduce(dropped)
        del dropped
        first, second = group.iallreduce(kept), group.iallreduce(awaited)
        if group.rank == 0:
            with pytest.raises(TimeoutError, match="still pending"):
                first.wait(0.02)
            assert alive() is not None and not first.test()
            tell(group, 1)
        asyncio.run(finish(second))
        assert nearwire.wait_all([first, group.ibarrier()], PATIENCE) == [None, None]
        assert first.test() and not first.cancel() and alive() is None
        assert (kept == 2).all() and (awaited == 2).all()

    in_group(work, work)


def test_closing_ends_a_collective():
    def early(ep):
        group = ep.group(timeout=PATIENCE)
        threading.Timer(0.1, ep.close).start()
        with pytest.raises(nearwire.Error, match="the endpoint is closed"):
            group.barrier(timeout=PATIENCE)
        with pytest.raises(nearwire.Error):
            group.ibarrier()

    def late(ep):
        with pytest.raises(nearwire.PeerLost):
            hear(ep.group(timeout=PATIENCE), 0)

    run(early, late)


class Simulated:
    def __init__(self, gpu):
        self.gpu, self.stream = gpu, gpu.stream()
        self.Array = stand_in_for_cupy(gpu, self.stream).ndarray

    def upload(self, values):
        made = self.Array(
            values.shape, values.dtype, holding(self.gpu, values) if values.size else 0
        )
        made.nbytes, made.__dlpack_device__ = values.nbytes, lambda: (2, 0)
        return made

    def download(self, made):
        return np.frombuffer(self.gpu.read(made.address, made.nbytes) if made.nbytes else b"", "u1")


def open_channel(ep, **options):
    return ep.group(timeout=PATIENCE).channel(gpu=0, timeout=PATIENCE, **options)


@needs_simulator
@pytest.mark.parametrize("mps", [False, True], ids=["in turns", "mps"])
@pytest.mark.parametrize("way", ["group", "request", "mixed", "device-slots", "blocking"])
def test_on_a_gpu(way, mps):
    def work(ep, gpu):
        library = Host() if way == "mixed" and ep.rank == 1 else Simulated(gpu)
        if way in ("device-slots", "blocking"):
            call = enqueued(member := open_channel(ep, highest=way))
        else:
            call = (started if way == "request" else blocking)(member := ep.group(timeout=PATIENCE))
        check_patterns(member, call, library, 5, uneven=False)
        check_patterns(member, call, library, 20_001, uneven=True)
        check_ops(member, call, library, "?eF")

    simulated.run(work, work, work, mps=mps)


@needs_simulator
@each_way
def test_a_group_waits_for_the_array_s_stream(way):
    def work(ep, gpu):
        library, group = Simulated(gpu), ep.group(timeout=PATIENCE)
        buffer = library.upload(np.zeros(64, "u1"))
        gpu.slow_fill(library.stream, buffer.address, 64, 3)
        way(group)("allreduce", buffer)
        assert (library.download(buffer) == 6).all()

    simulated.run(work, work)


@needs_simulator
def test_a_graph_replays_a_collective_and_keeps_its_array():
    def work(ep, gpu):
        library, link = Simulated(gpu), open_channel(ep)
        buffer = library.upload(np.ones(64, "u1"))
        gpu.begin_capture(library.stream)
        link.barrier()
        link.allreduce(buffer)
        graph, alive = gpu.finish_graph(library.stream), weakref.ref(buffer)
        del buffer
        for _ in range(3):
            gpu.replay(graph, library.stream)
        link.synchronize(timeout=PATIENCE)
        assert (library.download(alive()) == 8).all()

    simulated.run(work, work)


@needs_simulator
def test_a_bad_argument_fails_a_channel_for_all():
    def work(ep, gpu):
        buffer, link = Simulated(gpu).upload(np.ones(4)), open_channel(ep)
        with pytest.raises(ValueError, match="op='mean' is none of"):
            enqueued(link)("allreduce", buffer, ["mean", "sum"][ep.rank])

    simulated.run(work, work)


@needs_simulator
@pytest.mark.parametrize("rung", ["device-slots", "blocking"])
def test_a_call_s_timeout_frees_its_stream(rung):
    def work(ep, gpu):
        library, link = Simulated(gpu), open_channel(ep, highest=rung, call_timeout=0.3)
        # Time without calls does not count.
        time.sleep(0.5)
        link.check()
        ep.barrier()
        with pytest.raises(TimeoutError):
            if ep.rank == 0:
                link.allreduce(library.upload(np.ones(4)))
                gpu.synchronize(library.stream)
                link.check()
            for _ in range(100 * PATIENCE):
                time.sleep(0.01)
                link.check()

    simulated.run(work, work)
