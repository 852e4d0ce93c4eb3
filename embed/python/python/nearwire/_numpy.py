"""What needs NumPy, which the rest of the package does without."""

import ast
import functools
import importlib
import math
import operator
import sys
from typing import Any

from ._native import _refuse_objects

try:
    numpy: Any = importlib.import_module("numpy")
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "nearwire needs NumPy to make this array: pip install numpy", name="numpy"
    ) from error


@functools.lru_cache(maxsize=256)
def name_of(dtype: Any) -> str:
    """The name that libraries share, such as "float32", or else a literal for `numpy.dtype`."""
    if dtype.hasobject:
        _refuse_objects()
    if _names(dtype.name, dtype):
        return str(dtype.name)
    if _names(text := repr(_spell(dtype)), dtype):
        return text
    raise TypeError(f"the dtype {dtype} cannot be described to another process")


def _spell(dtype: Any) -> object:
    if dtype.subdtype is not None:
        return _spell(dtype.base), dtype.shape
    if dtype.names is None:
        # The letters of another package's type say only how long it is.
        return dtype.str if dtype.type.__module__ == "numpy" else dtype.name
    fields = [dtype.fields[name] for name in dtype.names]
    return {
        "names": dtype.names,
        "formats": [_spell(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "titles": [field[2] if len(field) > 2 else None for field in fields],
        "itemsize": dtype.itemsize,
    }


def _names(name: str, dtype: Any) -> bool:
    return (found := dtype_of(name)) is not None and bool(found == dtype)


@functools.lru_cache(maxsize=256)
def _parse(name: str) -> Any:
    spelling = name if name.isidentifier() else ast.literal_eval(name)
    try:
        return numpy.dtype(spelling)
    except TypeError:
        # Importing it gives NumPy the names of its types.
        importlib.import_module("ml_dtypes")
        return numpy.dtype(spelling)


def dtype_of(name: str) -> Any:
    """The dtype that `name_of` gave this name, or None if there is none here."""
    try:
        dtype = _parse(name)
    except Exception:
        return None
    return None if dtype.hasobject else dtype


def check_fields(target: Any) -> None:
    """Refuses a view such as `table[["x", "y"]]`, since a message has whole elements."""
    dtype, whole = target.dtype, target.base
    while dtype.names and whole is not None:
        if isinstance(whole, numpy.ndarray) and _may_hide_fields(target, whole):
            raise ValueError(
                f"the array is a view of only the fields {list(dtype.names)}, and a message would "
                "overwrite the bytes between; receive into numpy.empty_like(view), and assign it"
            )
        whole = whole.obj if isinstance(whole, memoryview) else getattr(whole, "base", None)


def _may_hide_fields(view: Any, whole: Any) -> bool:
    if whole.dtype.names is None:
        # NumPy has forgotten any table that lay between the two.
        return _has_gap(view.dtype)
    if not (whole.flags.forc and whole.itemsize) or whole.dtype == view.dtype:
        return False
    return _hides(view.dtype, whole.dtype, (view.ctypes.data - whole.ctypes.data) % whole.itemsize)


@functools.lru_cache(maxsize=256)
def _hides(dtype: Any, whole: Any, start: int) -> bool:
    """Whether the padding of a dtype lies on fields of another, if it starts so far into that."""
    under = numpy.resize(numpy.roll(_used(whole), -start), dtype.itemsize)
    return bool((under & ~_used(dtype)).any())


@functools.lru_cache(maxsize=256)
def _has_gap(dtype: Any) -> bool:
    """Whether it has other padding than C would give its fields."""
    used = _used(dtype)
    return not (used.all() or numpy.array_equal(used, _used(_as_in_c(dtype))))


def _as_in_c(dtype: Any) -> Any:
    if dtype.subdtype is not None:
        return numpy.dtype((_as_in_c(dtype.base), dtype.shape))
    if dtype.names is None:
        return dtype
    fields = sorted((dtype.fields[name] for name in dtype.names), key=operator.itemgetter(1))
    return numpy.dtype([("", _as_in_c(field[0])) for field in fields], align=True)


def _used(dtype: Any) -> Any:
    """For each byte of an element, whether it is in a field."""
    used = numpy.full(dtype.itemsize, dtype.base.names is None)
    if dtype.subdtype is not None:
        return numpy.resize(_used(dtype.base), used.size)
    for field, offset, *_ in (dtype.fields or {}).values():
        used[offset : offset + field.itemsize] |= _used(field)
    return used


def measure(shape: Any, dtype: Any) -> tuple[tuple[int, ...], Any, int]:
    """The shape, dtype and bytes of an array for `alloc`."""
    if not isinstance(dtype, getattr(sys.modules.get("torch"), "dtype", ())):
        dtype = numpy.dtype(numpy.uint8 if dtype is None else dtype)
    extents = tuple(map(operator.index, shape if numpy.iterable(shape) else (shape,)))
    if getattr(dtype, "hasobject", False):
        raise TypeError("an object array cannot lie in memory that other processes share")
    nbytes = math.prod(extents) * dtype.itemsize
    if min(extents, default=0) < 0 or nbytes >= 2**63:
        raise ValueError(f"no array has the shape {extents}")
    return extents, dtype, nbytes


def lay_over(block: object, shape: tuple[int, ...], dtype: Any) -> Any:
    if isinstance(dtype, numpy.dtype):
        return numpy.ndarray(shape, dtype, buffer=block)
    torch = sys.modules["torch"]
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(block, dtype=dtype, count=math.prod(shape)).view(shape)
