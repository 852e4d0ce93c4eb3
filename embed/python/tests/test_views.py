"""Arrays with any strides, on the host and on the simulated GPU."""

import asyncio
import ctypes
import runpy
import tracemalloc

import numpy as np
import pytest
import simulated
from numpy.lib.stride_tricks import as_strided
from producers import CudaArray, DeviceDLPack, DLPack, address_in
from ranks import DEADLINE, KERNEL_COPY, STAGED, hear, in_loop, pattern, run, same, tell
from views import (
    LONG,
    MEDIUM,
    SHORT,
    STENCIL,
    after_receive,
    check_orders,
    check_views,
    filled,
    in_place,
    offset_of,
)

import nearwire

ON_HOST = {SHORT: "inline", MEDIUM: "staged", LONG: "staged"}
PLAIN = in_place(lambda view: view)


def on_gpu(gpu, producer="cuda_array", **fields):
    def place(base, cut):
        address, view = simulated.holding(gpu, base), cut(base)
        first = address + offset_of(view, base)
        array = CudaArray(first, view.shape, view.dtype.str, strides=view.strides, **fields)
        if producer == "dlpack":
            array = DeviceDLPack(view, first)
        return array, lambda: np.ndarray(base.shape, base.dtype, gpu.read(address, base.nbytes))

    return place


def test_what_numpy_returns_is_sent():
    def rank(ep):
        grid = np.arange(12.0).reshape(3, 4)
        windows = np.lib.stride_tricks.sliding_window_view(grid, 2, 1)
        dates, field = grid.view("M8[s]")[:, ::2], grid.view("f4,f4")["f1"]
        spread = np.broadcast_to(grid[0], (2, 4))
        for view in (grid.T, grid[:, 1], grid[::-1], spread, windows, dates, field):
            request = ep.irecv(got := np.empty(view.shape, view.dtype), 1 - ep.rank)
            ep.send(view, 1 - ep.rank)
            assert request.wait(DEADLINE).rung == "inline"
            same(got, view)

    run(rank, rank)


@pytest.mark.parametrize("wrap", [np.asarray, memoryview, DLPack])
def test_random_views(wrap):
    run(*[lambda ep: check_views(ep, in_place(wrap), ON_HOST, rounds=4)] * 2, **STAGED)


@simulated.needs_simulator
@pytest.mark.parametrize("producer", ["cuda_array", "dlpack"])
def test_random_views_on_a_gpu(producer):
    def rank(ep, gpu):
        check_views(ep, on_gpu(gpu, producer), dict.fromkeys(ON_HOST, "gpu-ipc"), rounds=1)

    simulated.run(rank, rank)


@simulated.needs_simulator
def test_random_views_from_the_host_to_a_gpu():
    simulated.run(
        lambda ep, gpu: check_views(ep, PLAIN, ON_HOST, rounds=1),
        lambda ep, gpu: check_views(ep, on_gpu(gpu), ON_HOST, rounds=1),
    )


@simulated.needs_simulator
def test_the_stencil_exchanges_its_faces_on_a_gpu():
    def rank(ep, gpu):
        whole = filled((6, 7, 16), "i8")
        wanted = np.pad(whole, 1, "wrap")[..., 8 * ep.rank :][..., :10]
        base = np.pad(wanted[1:-1, 1:-1, 1:-1], 1)
        address = simulated.holding(gpu, base)

        class Block:
            def __getitem__(self, key):
                face = base[key]
                first = address + offset_of(face, base)
                return CudaArray(first, face.shape, "<i8", strides=face.strides)

        stencil = runpy.run_path(str(STENCIL))
        stencil["exchange"](ep, Block(), [(ep.rank,) * 2] * 2 + [(1 - ep.rank,) * 2])
        for axis in range(3):
            stencil["along"](base, axis, slice(None))[...] = stencil["along"](
                wanted, axis, slice(None)
            )
        assert gpu.read(address, base.nbytes) == base.tobytes()

    simulated.run(rank, rank)


@pytest.mark.parametrize("rung", ["kernel-copy", "shared-heap"])
def test_long_rows_take_one_copy(rung):
    def rank(ep):
        mine, theirs = (filled((16, 1 << 16), "u1", seed) for seed in (ep.rank, 0))
        grid = ep.alloc(mine.shape) if rung == "shared-heap" else np.empty_like(mine)
        grid[...] = mine
        if ep.rank == 0:
            ep.send(grid[::-2, 9:], 1)
        else:
            assert ep.recv(grid[1::2, :-9], 0).rung == rung
            mine[1::2, :-9] = theirs[::-2, 9:]
        same(grid, mine)

    run(rank, rank, **KERNEL_COPY)


def test_a_message_fills_the_start_of_a_view(ep):
    for nbytes in (5, 20):
        grid, wanted = np.zeros((4, 6), "u1"), np.zeros((4, 6), "u1")
        wanted[::-1, ::2].flat[:nbytes] = pattern(nbytes)[:12]
        ep.send(pattern(nbytes), 0)
        try:
            assert ep.recv(grid[::-1, ::2]).nbytes == nbytes == 5
        except nearwire.Truncated:
            assert nbytes == 20
        same(grid, wanted)


def check_undo(ep, place, shape):
    """The first target is longer than the message."""
    values, base = filled(shape, "i2"), filled((2, *shape, 2), "i2", 1)
    if ep.rank == 0:
        ep.send(values, 1)
        return tell(ep, 1)
    request = ep.irecv(place(base, lambda it: it[:, ::-1, ..., 0])[0], tag=0)
    hear(ep, 0)
    assert request.cancel()
    out, read = place(base, cut := lambda it: it[1, ..., ::-1, 1])
    ep.recv(out, timeout=DEADLINE)
    return same(read(), after_receive(base, cut, values))


@pytest.mark.parametrize("shape", [SHORT, LONG])
def test_a_message_that_has_landed_in_a_view_is_put_back(shape):
    run(*[lambda ep: check_undo(ep, PLAIN, shape)] * 2)


@simulated.needs_simulator
def test_a_message_that_has_landed_in_a_view_on_a_gpu_is_put_back():
    simulated.run(*[lambda ep, gpu: check_undo(ep, on_gpu(gpu, stream=gpu.stream()), LONG)] * 2)


def test_views_are_awaited_and_cancelled():
    async def rank(ep):
        peer, base = 1 - ep.rank, filled((*LONG, 2), "f4", 2)
        grid, values = base.copy(), [filled(LONG[::-1], "f4", seed).T for seed in (0, 1)]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ep.irecv(grid[..., 0], peer), 0.01)
        await ep.barrier_async()
        await asyncio.gather(ep.irecv(grid[..., 1], peer), ep.isend(values[ep.rank], peer))
        same(grid, after_receive(base, lambda it: it[..., 1], values[peer]))
        sending = ep.isend_array(values[ep.rank], peer)
        await asyncio.gather(ep.recv_array_async(out=grid[::-1, ..., 0]), sending)
        same(grid[::-1, ..., 0], values[peer])

    run(in_loop(rank), in_loop(rank))


@simulated.needs_simulator
def test_a_pinned_view_keeps_its_layout_after_its_stream():
    def rank(ep, gpu):
        address = gpu.alloc(64, "pinned")
        grid = simulated.bytes_at(address, 64).reshape(8, 8)
        for send in (ep.send, ep.send_array):
            grid[...] = filled((8, 8), "u1")
            wanted = grid.copy()
            wanted[0] = 7
            send(grid[::-1, 3], 0, stream=gpu.slow_fill(gpu.stream(), address, 8, 7))
            got = ep.recv_bytes() if send == ep.send else ep.recv_array().tobytes()
            assert got == wanted[::-1, 3].tobytes()

    simulated.run(rank)


@pytest.mark.parametrize("wrap", [np.asarray, memoryview, DLPack])
def test_dense_orders_are_kept(wrap):
    run(*[lambda ep: check_orders(ep, in_place(wrap), lambda it: (it, it.strides))] * 2)


@simulated.needs_simulator
def test_dense_orders_are_kept_on_a_gpu():
    def rank(ep, gpu):
        def fetch(array):
            fields = array.__cuda_array_interface__
            memory = gpu.read(array.address, 4 * np.prod(fields["shape"]))
            values = np.ndarray(fields["shape"], array.dtype, memory, strides=fields["strides"])
            return values, values.strides

        simulated.stand_in_for_cupy(gpu)
        check_orders(ep, on_gpu(gpu), fetch)

    simulated.run(rank, rank)


def test_a_dense_array_takes_one_copy_however_many_axes_it_has():
    values = filled((2,) * 18, "f4").T

    def receiver(ep):
        got, status = ep.recv_array(with_status=True)
        same(got, values)
        assert got.flags.f_contiguous and got.flags.owndata and status.rung == "kernel-copy"

    run(lambda ep: ep.send_array(values, 1), receiver, **KERNEL_COPY)


@pytest.mark.parametrize("dtype", ["f8", ">i2", "M8[s]", np.dtype("u4,f4", align=True)])
def test_a_view_in_an_object_is_not_copied(dtype):
    base = filled((512, 1024), dtype)
    views = [base[::-1, 1::2], np.broadcast_to(base[0], (300, 1024))]

    def sender(ep):
        # The first call imports modules.
        ep.send_object(views, 1)
        tracemalloc.start()
        assert ep.send_object([*views, views[0]], 1).rung == "staged"
        assert tracemalloc.get_traced_memory()[1] < views[0].nbytes / 2

    def receiver(ep):
        ep.recv_object()
        *got, again = ep.recv_object()
        assert again is got[0] and again.dtype.isalignedstruct == base.dtype.isalignedstruct
        same(got[0], views[0])
        same(got[1], views[1])

    run(sender, receiver, **STAGED)


@pytest.mark.parametrize("wrap", [np.asarray, memoryview, DLPack])
@pytest.mark.parametrize("strides", [(0, 8), (8, 8)])
def test_a_target_that_overlaps_itself_is_refused(ep, wrap, strides):
    first, base = np.zeros(3), np.zeros(12)
    target, values = wrap(as_strided(base, (3, 4), strides)), np.ones((3, 4))
    ep.send(values, 0, 1)
    ep.send_array([np.ones(3), values], 0, 2)
    for call in (ep.recv, ep.irecv):
        with pytest.raises(ValueError, match="overlaps itself"):
            call(target, 0, 1)
    with pytest.raises(ValueError, match=r"(?s)overlaps itself.*out\[1\]"):
        ep.recv_array(0, 2, out=[first, target])
    assert not first.any() and not base.any()
    assert ep.recv_bytes(0, 1, timeout=0) == values.tobytes()
    same(ep.recv_array(0, 2, timeout=0)[1], values)


def test_a_message_to_oneself_is_not_spoilt_by_its_target(ep):
    values, refused = np.arange(2**17), "overlaps the one that is being sent"
    receive = ep.irecv(values[::-1], 0)
    with pytest.raises(ValueError, match=refused):
        ep.send(values, 0, timeout=DEADLINE)
    with pytest.raises(ValueError, match=refused):
        receive.wait(DEADLINE)
    send = ep.isend_array(values, 0)
    with pytest.raises(ValueError, match=refused):
        ep.recv_array(0, out=values[::-1])
    same(ep.recv_array(0, timeout=DEADLINE), np.arange(2**17))
    assert send.wait(DEADLINE).rung == "local"


PADDED = np.dtype("f8,i4", align=True)


@pytest.mark.parametrize(
    "select",
    [
        lambda: np.zeros(4, "i4,i4,i4")[["f0", "f2"]],
        lambda: np.zeros(4, "i4,i4,i4")[["f2", "f0"]][::-2],
        lambda: np.zeros(4, "f8,i4,i4")[["f0", "f1"]],
        lambda: np.zeros(4, "i4,i4,i4")[["f0", "f2"]].view(np.recarray),
        lambda: as_strided(np.zeros(4, "i4,i4,i4")[["f0", "f2"]], (2,), (24,)),
        lambda: np.asarray(np.zeros(4, "i4,i4,i4")[["f0", "f2"]].data),
        lambda: nearwire.open().alloc(4, "i4,i4,i4")[["f0", "f2"]],
        lambda: np.zeros(4, [("id", "i8"), ("in", "f8,i4,i4", 2)])["in"][["f0", "f1"]],
        lambda: np.zeros(12).view("f8,f8,f8")[["f0", "f1"]],
        lambda: np.zeros(48, "u1").view("i4,i4,i4")[["f0", "f2"]],
        lambda: np.zeros(128, "u1").view({"names": ["a"], "formats": ["i8"], "itemsize": 64}),
    ],
    ids=[
        "ends",
        "reordered",
        "like padding",
        "subclass",
        "restrided",
        "exported",
        "heap",
        "nested",
        "over numbers",
        "over bytes",
        "wide over bytes",
    ],
)
def test_a_view_of_some_fields_is_no_target(ep, select):
    target = select()
    values = np.ones(target.shape, target.dtype)
    ep.send(values, 0, 1)
    ep.send_array(values, 0, 2)
    with pytest.raises(ValueError, match="only the fields"):
        ep.recv(target, 0, 1)
    with pytest.raises(ValueError, match="only the fields"):
        ep.recv_array(0, 2, out=target)
    ep.recv(spare := np.empty_like(target), 0, 1, timeout=0)
    assert (spare == values).all() and (ep.recv_array(0, 2, timeout=0) == values).all()


def test_a_memoryview_of_some_fields_is_no_target(ep):
    with pytest.raises(ValueError, match="only the fields"):
        ep.irecv(np.zeros(4, "i4,i4,i4")[["f0", "f2"]].data, 0)


NESTED = np.dtype([("id", "i8"), ("in", [("key", "i8"), ("pair", PADDED)])])


@pytest.mark.parametrize(
    "select",
    [
        lambda: np.zeros(4, PADDED)[::2],
        lambda: np.zeros(128, "u1").view(NESTED),
        lambda: np.zeros(32, "u1").view({"a": ("i8", 0), "b": ("i8", 0)}),
        lambda: np.zeros(4, {"names": ["a"], "formats": ["i8"], "itemsize": 64})[1:],
        lambda: np.zeros(4, NESTED)["in"].view(np.recarray)[1:]["pair"],
        lambda: np.zeros(4, PADDED).view(np.dtype([("x", "f8"), ("y", "i4")], align=True)),
    ],
    ids=["sliced", "over bytes", "union", "wide", "nested", "renamed"],
)
def test_a_view_with_true_padding_is_a_target(ep, select):
    target = select()
    ep.send(values := np.ones(target.shape, target.dtype), 0)
    ep.recv(target, 0, timeout=0)
    assert (target == values).all()


@simulated.needs_simulator
def test_a_view_that_leaves_its_allocation_is_refused():
    def rank(ep, gpu):
        address = gpu.alloc(4096)
        ep.send(b"waiting", 0)
        for stride in (1 << 30, -(1 << 30)):
            for call in (ep.send, ep.isend, ep.recv, ep.irecv):
                with pytest.raises(ValueError, match="allocation"):
                    request = call(CudaArray(address, (2,), strides=(stride,)), 0)
                    request.wait(DEADLINE)
        assert ep.recv_bytes(timeout=0) == b"waiting"

    simulated.run(rank)


def test_suboffsets_are_refused(ep):
    buffers = pytest.importorskip("_testbuffer")
    rows = buffers.ndarray([*range(6)], shape=[2, 3], flags=buffers.ND_PIL | buffers.ND_WRITABLE)
    for call in (ep.send, ep.recv, ep.send_array):
        with pytest.raises((ValueError, BufferError), match="suboffsets"):
            call(memoryview(rows), 0)


def test_a_buffer_that_gives_no_strides_takes_another_order(ep):
    values, out = filled((3, 2), "i4").T, (ctypes.c_int32 * 3 * 2)()
    ep.send_array(values, 0)
    ep.recv_array(out=out)
    assert bytes(out) == values.tobytes()


def test_a_negative_stride_that_dlpack_gives_as_unsigned(ep):
    class AsCuPy(DLPack):
        def __dlpack__(self, **options):
            capsule = super().__dlpack__(**options)
            strides = ctypes.c_void_p.from_address(address_in(capsule) + 64).value
            ctypes.c_int64.from_address(strides).value = (2**64 - 4) // 4
            return capsule

    values = filled((5,), "i4")[::-1]
    ep.send(AsCuPy(values), 0)
    assert ep.recv_bytes() == values.tobytes()
