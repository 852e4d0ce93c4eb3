"""What an array message needs beside NumPy's plain arrays: other libraries, and `out=`."""

import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ._libraries import DescribeDlpack, Kind, Unusable, describe, is_instance, maker

# The forms of `arrays/description.rs`. The first two are bits.
_ON_GPU, _TENSOR, _NUMPY_SCALAR = 1, 2, 4
_PLAIN = (type(None), int, float, complex, str, bytes)

Place = tuple[str | int, ...]


class Slot(NamedTuple):
    """An array of a message, without its values."""

    number: int
    form: int
    dtype: str
    shape: list[int]
    # In elements, unless it is in C order.
    strides: list[int] | None
    nbytes: int


def kind_of(array: object, dlpack: DescribeDlpack) -> tuple[int, str, list[int]]:
    """The form, dtype and shape of an array to send."""
    if is_instance(array, "numpy", "generic"):
        return _NUMPY_SCALAR, describe(array, dlpack).dtype, []
    if _is_stripped(array):
        raise TypeError(
            f"{type(array).__name__} is a subclass, and would lose what it adds, such as a mask or "
            "a unit; send the plain value, or use send_object"
        )
    kind = describe(array, dlpack)
    return _ON_GPU * kind.on_gpu + _TENSOR * (kind.library == "torch"), kind.dtype, kind.shape


def _is_stripped(value: object) -> bool:
    """Whether it is of a subclass that says more than where its bytes lie."""
    base = type(value)
    if is_instance(value, "numpy", "ndarray"):
        if hasattr(base, "__cuda_array_interface__") or "__dlpack_device__" in vars(base):
            return False
        return base.__module__ != "numpy" or base.__name__ not in ("ndarray", "memmap")
    if is_instance(value, "torch", "Tensor"):
        return any(
            (it.__name__, it.__module__) != ("Parameter", "torch.nn.parameter")
            for it in base.__mro__[: base.__mro__.index(sys.modules["torch"].Tensor)]
        )
    if is_instance(value, "cupy", "ndarray"):
        return base is not sys.modules["cupy"].ndarray
    return isinstance(value, _PLAIN)


def _spell(root: str, place: Place) -> str:
    return root + "".join(f"[{step!r}]" for step in place)


def locate(error: BaseException, root: str, place: Place) -> None:
    if place:
        error.add_note(f"It is at {_spell(root, place)}")


def allocate(slots: list[Slot], device: object, is_object: bool) -> list[Any] | str:
    """Makes empty arrays, or says why no call ever could."""
    try:
        makers = []
        for slot in slots:
            library = "torch" if slot.form & _TENSOR else "numpy"
            kind = Kind(library, bool(slot.form & _ON_GPU), slot.dtype, slot.shape)
            size, make = maker(kind, slot.strides, device)
            if math.prod(slot.shape) * size != slot.nbytes:
                return "its shapes do not fit its bytes"
            makers.append(make)
        return [make() for make in makers]
    except Unusable as why:
        return str(why)
    except Exception as error:
        # No later call can ask for an object on another device, though it may find memory.
        if is_object and "Memory" not in type(error).__name__:
            return f"its arrays cannot be made here: {error}"
        raise


def fit(sent: object, out: object, dlpack: DescribeDlpack) -> list[tuple[int, object, Place]]:
    """For each slot in a tree: its number, the array of `out` for it if any, and their place."""
    found = [*_pair(sent, out, (), dlpack)]
    first: dict[int, tuple[int, Place]] = {}
    for number, array, place in found:
        other, there = first.setdefault(id(array), (number, place))
        if array is not None and other != number:
            raise _misfit(place, f"is also {_spell('out', there)}", "two arrays")
    return found


def _misfit(place: Place, ours: str, theirs: str) -> ValueError:
    return ValueError(
        f"{_spell('out', place)} {ours}, where the message has {theirs}; it is still waiting"
    )


def _pair(
    sent: Any, out: Any, place: Place, dlpack: DescribeDlpack
) -> Iterator[tuple[int, object, Place]]:
    is_plain = isinstance(out, _PLAIN) or is_instance(out, "numpy", "generic")
    ours = f"is of type {type(out).__name__}"
    if isinstance(sent, Slot) and sent.form < _NUMPY_SCALAR:
        theirs = f"an array of {sent.dtype} with shape {tuple(sent.shape)}"
        try:
            kind = None if is_plain else describe(out, dlpack)
        except TypeError:
            kind = None
        if kind is None:
            raise _misfit(place, ours, theirs)
        if (kind.dtype, kind.shape) != (sent.dtype, sent.shape):
            raise _misfit(place, f"is of {kind.dtype} with shape {tuple(kind.shape)}", theirs)
        yield sent.number, out, place
    elif isinstance(sent, (Slot, *_PLAIN)):
        if not is_plain:
            raise _misfit(place, ours, "a plain value")
        if isinstance(sent, Slot):
            yield sent.number, None, place
    elif isinstance(sent, dict):
        if not isinstance(out, Mapping):
            raise _misfit(place, ours, "a dict")
        for key in out.keys() - sent.keys():
            raise _misfit((*place, key), "is there", "nothing")
        for key, branch in sent.items():
            if key not in out:
                raise _misfit((*place, key), "is missing", "a value")
            yield from _pair(branch, out[key], (*place, key), dlpack)
    else:
        theirs = f"a {type(sent).__name__} of {len(sent)}"
        if not isinstance(out, list | tuple):
            raise _misfit(place, ours, theirs)
        if len(out) != len(sent):
            raise _misfit(place, f"has a length of {len(out)}", theirs)
        for at, branch in enumerate(sent):
            yield from _pair(branch, out[at], (*place, at), dlpack)
