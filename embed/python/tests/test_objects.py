"""Anything that pickles."""

import asyncio
import dataclasses
import pickle

import ml_dtypes
import numpy as np
import pytest
import simulated
from ranks import DEADLINE, LONG, STAGED, pattern, run, same

import nearwire


@dataclasses.dataclass
class Sample:
    label: object
    pixels: object


class Broken:
    def __init__(self):
        self.array = pattern(LONG)

    def __setstate__(self, state):
        raise RuntimeError("not here")


@pytest.mark.parametrize("settings", [{}, STAGED])
def test_objects_arrive_as_pickle_would_deliver_them(settings):
    grid = pattern(LONG).view("i4").reshape(512, -1)
    arrays = [grid, grid.T, grid[::2, 1::3], grid[:1, :2], np.zeros((0, 3)), grid.view("M8[s]")]
    arrays += [
        grid.view(ml_dtypes.bfloat16),
        np.array([1, "a"], object),
        np.ma.masked_less(grid, 0),
    ]
    values = [None, {1.5, "a"}, bytes(LONG), pickle.PickleBuffer(bytearray(LONG))]
    values += [Sample(at, array) for at, array in enumerate(arrays)]

    def sender(ep):
        for value in values:
            assert ep.send_object(value, 1, 4).is_object
        ep.isend_object([grid, grid], 1).wait()

    def receiver(ep):
        for value in values:
            got, status = ep.recv_object(with_status=True)
            wanted = pickle.loads(pickle.dumps(value, 5))
            assert (status.tag, status.is_object, status.is_array) == (4, True, False)
            assert repr(got) == repr(wanted)
            if isinstance(value, Sample):
                assert got.pixels.flags.writeable and got.pixels.strides == wanted.pixels.strides
                assert got.pixels.dtype == object or got.pixels.tobytes() == wanted.pixels.tobytes()
        first, second = asyncio.run(ep.recv_object_async())
        assert first is second

    run(sender, receiver, **settings)


def test_an_array_inside_takes_its_own_rung():
    def sender(ep):
        assert ep.send_object(Sample(1, ep.alloc(LONG)), 1).rung == "shared-heap"

    run(sender, lambda ep: same(ep.recv_object().pixels, np.zeros(LONG, "u1")))


def test_no_other_call_unpickles(ep):
    ep.send_object(None, 0), ep.send_array(1, 0), ep.send(b"", 0)
    calls = {"_object": ep.recv_object, "_array": ep.recv_array, "": ep.recv_bytes}
    for sent, right in calls.items():
        for wrong in (call for call in calls.values() if call is not right):
            with pytest.raises(TypeError, match=f"with send{sent}, .* with recv{sent}$"):
                wrong(timeout=DEADLINE)
        right(timeout=DEADLINE)


def test_a_failure_to_pickle_or_unpickle_concerns_that_message_alone():
    def sender(ep):
        with pytest.raises(TypeError, match="pickle"):
            ep.send_object([pattern(LONG), (at for at in ())], 1)
        ep.send_object(Broken(), 1, 3)
        ep.send_object("next", 1)

    def receiver(ep):
        with pytest.raises(nearwire.Error, match=r"rank 0 \(tag 3\).*not here") as raised:
            ep.recv_object()
        assert isinstance(raised.value.__cause__, RuntimeError) and raised.value.peer == 0
        assert ep.recv_object() == "next"

    run(sender, receiver)


@simulated.needs_simulator
def test_gpu_arrays_stay_on_the_gpu():
    def sender(ep, gpu):
        cupy = simulated.stand_in_for_cupy(gpu)
        array = cupy.ndarray((LONG,), np.dtype("u1"), simulated.holding(gpu, pattern(LONG)))
        assert ep.send_object(Sample(pattern(8192), [array, array]), 1).rung == "gpu-ipc"

    def receiver(ep, gpu):
        simulated.stand_in_for_cupy(gpu)
        got = ep.recv_object()
        same(got.label, pattern(8192))
        assert got.pixels[0] is got.pixels[1]
        assert gpu.read(got.pixels[0].address, LONG) == pattern(LONG).tobytes()

    simulated.run(sender, receiver)
