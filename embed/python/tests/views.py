"""Random views of any library's arrays, checked against what NumPy does with the same views.

A `place(base, cut)` copies a NumPy array to a library. It gives `cut`'s view of the copy, and a
function that reads the whole copy back.
"""

import itertools
import math
from pathlib import Path

import numpy as np
from ranks import pattern, same

STENCIL = Path(__file__).parents[3] / "examples" / "python" / "stencil.py"
TIMEOUT = 20
DTYPES = ["u1", "i2", "f4", "f8", "c16"]
# Of 256 bytes at most, within the eager limit, and past it, whatever the dtype.
SHORT, MEDIUM, LONG = (2, 3, 2), (5, 1, 7, 3, 9), (61, 53, 43)
CHANNELS_LAST = (0, 3, 1, 2)


def filled(shape, dtype, seed=0):
    return pattern(math.prod(shape) * np.dtype(dtype).itemsize, seed).view(dtype).reshape(shape)


def random_view(rng, shape, dtype, steps):
    """An array, and what cuts a view of this shape from it. With no steps the view is dense."""
    stored, key, axes = [], [], rng.permutation(len(shape))
    for axis in axes:
        step, margin = (int(rng.choice(steps)), int(rng.integers(2))) if steps else (1, 0)
        stored.append(shape[axis] * abs(step) + margin)
        key.append(slice(margin, None, step) if step > 0 else slice(-1 - margin, None, step))
    back = np.argsort(axes).tolist()
    return filled(stored, dtype, rng.integers(1000)), lambda it: it[tuple(key)].transpose(back)


def offset_of(view, base):
    return view.ctypes.data - base.ctypes.data


def in_place(wrap):
    return lambda base, cut: (wrap(cut(copy := base.copy())), lambda: copy)


def in_torch(device):
    def place(base, cut):
        import torch

        tensor, view = torch.from_numpy(base.copy()).to(device), cut(base)
        strides = [stride // base.itemsize for stride in view.strides]
        offset = offset_of(view, base) // base.itemsize
        return tensor.as_strided(view.shape, strides, offset), lambda: tensor.cpu().numpy()

    return place


def after_receive(base, cut, values):
    """What the whole of a target's array must hold."""
    wanted, whole = base.copy(), f"V{base.itemsize}"
    cut(wanted.view(whole))[...] = np.ascontiguousarray(values).view(whole)
    return wanted


def check_views(ep, place, rungs, steps=(1, 2, -1, -2), rounds=2):
    """Rank 0 sends and rank 1 receives, by `rungs` for each shape."""
    rng = np.random.default_rng(0)
    for case in itertools.product(range(rounds), rungs, DTYPES, ("bytes", "array", "dense array")):
        _, shape, dtype, call = case
        source, take = random_view(rng, shape, dtype, None if call == "dense array" else steps)
        target, cut = random_view(rng, shape, dtype, steps if rng.integers(4) else None)
        if ep.rank == 0:
            send = ep.send if call == "bytes" else ep.send_array
            send(place(source, take)[0], 1, timeout=TIMEOUT)
            continue
        out, read = place(target, cut)
        if call == "bytes":
            status = ep.recv(out, 0, timeout=TIMEOUT)
            assert status.rung == rungs[shape], (case, status, status.passed_over)
        else:
            got, status = ep.recv_array(0, out=out, timeout=TIMEOUT, with_status=True)
            assert got is out and (shape != LONG or status.rung == rungs[shape]), (case, status)
        assert status.nbytes == take(source).nbytes, case
        is_right = read().tobytes() == after_receive(target, cut, take(source)).tobytes()
        assert is_right, (case, take(source).strides, cut(target).strides)


def check_orders(ep, place, fetch, device=None):
    """Dense orders are kept, and other views arrive in C order.

    `fetch` gives the values of what has arrived, and its strides in bytes.
    """
    for shape in [(2, 3, 4, 5), (8, 30, 20, 10)]:
        base = filled(shape, "i4")
        for is_kept, cut in [
            (True, lambda it: it.T),
            (True, lambda it: it.transpose(CHANNELS_LAST)),
            (False, lambda it: it.T[1:]),
            (False, lambda it: np.broadcast_to(it[0], (2, *it.shape[1:]))),
        ]:
            if ep.rank == 0:
                ep.send_array(place(base, cut)[0], 1, timeout=TIMEOUT)
                continue
            values, strides = fetch(ep.recv_array(0, device=device, timeout=TIMEOUT))
            wanted = cut(base) if is_kept else np.ascontiguousarray(cut(base))
            same(values, wanted)
            assert tuple(strides) == wanted.strides, (strides, wanted.strides)


def from_torch(tensor):
    return tensor.cpu().numpy(), [stride * tensor.element_size() for stride in tensor.stride()]
