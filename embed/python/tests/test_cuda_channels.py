"""Channels on a real NVIDIA GPU, with or without MPS. One job of eight forms every group."""

import contextlib
import functools
import time
import weakref

import numpy as np
import pytest
from cards import Card, needs, run_on_card
from ranks import hear, same, tell

PATIENCE = 30
SIZES = [1, 7, 4096, 65537, (1 << 20) + 3, 24 << 20, 256 << 20]
REPLAYS = 10_000


class CuPy:
    def __init__(self):
        import cupy

        self.cupy = cupy

    @functools.cached_property
    def card(self):
        return Card()

    def upload(self, array):
        on_gpu = self.cupy.asarray(array)
        self.cupy.cuda.get_current_stream().synchronize()
        return on_gpu

    def download(self, array):
        return self.cupy.ascontiguousarray(array).get()

    def zeros(self, nbytes):
        return self.cupy.zeros(nbytes, np.uint8)

    def pinned(self, nbytes):
        array = self.card.pinned(nbytes)
        return array, array

    def new_stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def using(self, stream):
        return stream

    def delay(self):
        self.card.idle(self.cupy.cuda.get_current_stream(), 0.05)

    def capture(self, step):
        with self.new_stream() as stream:
            stream.begin_capture(self.cupy.cuda.runtime.streamCaptureModeGlobal)
            step()
            graph = stream.end_capture()
        return lambda: graph.launch(self.cupy.cuda.get_current_stream())


class Torch:
    def __init__(self):
        import torch

        self.torch = torch

    def upload(self, array):
        on_gpu = self.torch.from_numpy(array).cuda()
        self.torch.cuda.current_stream().synchronize()
        return on_gpu

    def download(self, array):
        return array.contiguous().cpu().numpy()

    def zeros(self, nbytes):
        return self.torch.zeros(nbytes, dtype=self.torch.uint8, device="cuda")

    def pinned(self, nbytes):
        tensor = self.torch.zeros(nbytes, dtype=self.torch.uint8).pin_memory()
        return tensor, tensor.numpy()

    def new_stream(self):
        return self.torch.cuda.Stream()

    def using(self, stream):
        return self.torch.cuda.stream(stream)

    def delay(self):
        self.torch.cuda._sleep(80_000_000)

    def capture(self, step):
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            step()
        return graph.replay


def neighbours(link):
    return (link.rank + 1) % link.size, (link.rank - 1) % link.size


def shift(link, source, target, **options):
    up, down = neighbours(link)
    link.exchange(sends=[(source, up)], recvs=[(target, down)], **options)


def message(noise, nbytes, sender, way=0):
    start = 16 * sender + 129 * way
    return noise[start : start + nbytes]


def check_sizes(link, library, noise):
    up, down = neighbours(link)
    for nbytes in SIZES:
        below, above = library.zeros(nbytes), library.zeros(nbytes)
        upward, downward = (message(noise, nbytes, link.rank, way) for way in (0, 1))
        link.exchange(sends=[(upward, up), (downward, down)], recvs=[(below, down), (above, up)])
        link.synchronize(timeout=PATIENCE)
        assert (below == message(noise, nbytes, down, 0)).all(), nbytes
        assert (above == message(noise, nbytes, up, 1)).all(), nbytes


def check_views(link, library, _):
    def grid(rank):
        return np.arange(64 * 48 * 40, dtype=np.int32).reshape(64, 48, 40) * 8 + rank + 1

    views = [
        lambda it: it[:, :, 1],
        lambda it: it[1:-1, 2, 1:-1],
        lambda it: it[::2, 3:9, ::3],
        lambda it: it.swapaxes(0, 2),
    ]
    if isinstance(library, CuPy):
        views.append(lambda it: it[::-1, 5, ::-2])
    source = library.upload(grid(link.rank))
    for view in views:
        wanted = np.zeros_like(grid(0))
        target = library.upload(wanted)
        shift(link, view(source), view(target))
        link.synchronize(timeout=PATIENCE)
        view(wanted)[...] = view(grid(neighbours(link)[1]))
        same(library.download(target), wanted)


def check_current_stream(link, library, noise):
    """On any other stream, the call would send zeros, or its target be copied before it is full."""
    nbytes, down = 1 << 20, neighbours(link)[1]
    with library.using(library.new_stream()):
        for slow in range(2):
            source, target, copy = (library.zeros(nbytes) for _ in range(3))
            link.synchronize(timeout=PATIENCE)
            if link.rank == slow:
                library.delay()
            source[...] = message(noise, nbytes, link.rank)
            shift(link, source, target)
            copy[...] = target
            link.synchronize(timeout=PATIENCE)
            assert (copy == message(noise, nbytes, down)).all()


def check_pinned(link, library, _):
    (source, written), (target, read) = library.pinned(70_000), library.pinned(70_000)
    replay = library.capture(lambda: shift(link, source[::2], target[1::2]))
    for byte, call in [(10, lambda: shift(link, source[::2], target[1::2])), (20, replay)]:
        written[:] = byte + link.rank
        call()
        link.synchronize(timeout=PATIENCE)
        assert read.tolist() == [0, byte + neighbours(link)[1]] * 35_000


def check_freed_array(link, library, noise):
    nbytes, side = 3 << 20, library.new_stream()
    source, target = library.zeros(nbytes), library.zeros(nbytes)
    source[...] = message(noise, nbytes, link.rank)
    link.synchronize(timeout=PATIENCE)
    with library.using(side):
        library.delay()
    shift(link, source, target, stream=side)
    alive = weakref.ref(source)
    del source
    # The allocator would give one of these the source's block, and clear it during the delay.
    others = [library.zeros(nbytes) for _ in range(4)]
    link.synchronize(timeout=PATIENCE)
    assert (target == message(noise, nbytes, neighbours(link)[1])).all()
    assert alive() is None and not any(other.any() for other in others)


def check_replays(link, library, _):
    def start(rank):
        return np.arange(5000, dtype=np.int32) * 8 + rank

    def step(spare):
        nonlocal values
        values += 1
        shift(link, values, spare)
        values[...] = spare

    replays = REPLAYS if link.size == 2 else 100
    values, plain = library.upload(start(link.rank)), library.upload(start(0))
    captured = [library.upload(np.zeros(10_000, np.int32))[::2]]
    alive = weakref.ref(captured[0])
    # Kernels are compiled and loaded before the capture.
    step(captured[0])
    link.synchronize(timeout=PATIENCE)
    replay, steps = library.capture(lambda: step(captured.pop())), 1
    with library.using(library.new_stream()):
        for _ in range(replays // 100):
            step(plain)
            for _ in range(100):
                replay()
            link.synchronize(timeout=PATIENCE)
            steps += 101
    same(library.download(values), start((link.rank - steps) % link.size) + np.int32(steps))
    assert alive() is not None, "the graph's array was let go"
    del replay
    deadline = time.monotonic() + 5
    while alive() is not None:
        assert time.monotonic() < deadline, "the array outlives its graph"
        link.synchronize(timeout=PATIENCE)


def check_mismatch(group, library):
    with group.channel(timeout=PATIENCE) as link:
        words = "rank 0 sent 1000 bytes to rank 1, whose receive is of 999 bytes"
        if link.rank == 0:
            link.send(library.zeros(1000), 1)
        if link.rank == 1:
            link.recv(library.zeros(999), 0)
        else:
            hear(group, 1)
        with pytest.raises(ValueError, match=words):
            link.synchronize(timeout=PATIENCE)
        if link.rank == 1:
            for rank in (0, *range(2, link.size)):
                tell(group, rank)


@contextlib.contextmanager
def noted(what):
    try:
        yield
    except BaseException as error:
        error.add_note(f"It was in {what}")
        raise


def rank(kind, ep):
    library = kind()
    # No rank has a context yet.
    whole = ep.group(timeout=120)
    with whole.channel(timeout=120) as first:
        assert (first.rung, first.gpu) == ("device-slots", 0), first.passed_over
    noise = library.upload(np.random.default_rng(0).integers(0, 256, SIZES[-1] + 512, np.uint8))
    library.delay()
    checks = [check_sizes, check_views, check_current_stream, check_replays]
    for members in ([1, 0], [2, 4, 3], range(8)):
        ep.barrier(timeout=120)
        if ep.rank not in members:
            continue
        group = ep.group(members, timeout=PATIENCE)
        with group.channel(timeout=PATIENCE) as link:
            assert link.rung == "device-slots", link.passed_over
            for check in checks + [check_pinned, check_freed_array] * (link.size == 2):
                with noted(f"{check.__name__} of {link}"):
                    check(link, library, noise)
        check_mismatch(group, library)


@pytest.mark.parametrize(
    "kind", [pytest.param(CuPy, marks=needs("cupy")), pytest.param(Torch, marks=needs("torch"))]
)
def test_channels_of_two_three_and_eight(kind):
    run_on_card(*[functools.partial(rank, kind)] * 8)
