"""What needs NumPy, which the rest of the package does without."""

import ast
import functools
import importlib
import math
import operator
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
    """The name that libraries share, such as "float32", or else what a .npy file would say."""
    if dtype.hasobject:
        _refuse_objects()
    if _names(dtype.name, dtype):
        return str(dtype.name)
    if _names(text := repr(numpy.lib.format.dtype_to_descr(dtype)), dtype):
        return text
    raise TypeError(f"the dtype {dtype} cannot be described to another process")


def _names(name: str, dtype: Any) -> bool:
    return (found := dtype_of(name)) is not None and bool(found == dtype)


@functools.lru_cache(maxsize=256)
def _parse(name: str) -> Any:
    if not name.isidentifier():
        return numpy.lib.format.descr_to_dtype(ast.literal_eval(name))
    try:
        return numpy.dtype(name)
    except TypeError:
        return numpy.dtype(getattr(importlib.import_module("ml_dtypes"), name))


def dtype_of(name: str) -> Any:
    """The dtype that `name_of` gave this name, or None if there is none here."""
    try:
        dtype = _parse(name)
    except Exception:
        return None
    return None if dtype.hasobject else dtype


def measure(shape: Any, dtype: Any) -> tuple[tuple[int, ...], Any, int]:
    """The shape, dtype and bytes of an array for `alloc`."""
    dtype = numpy.dtype(numpy.uint8 if dtype is None else dtype)
    extents = tuple(map(operator.index, shape if numpy.iterable(shape) else (shape,)))
    if dtype.hasobject:
        raise TypeError("an object array cannot lie in memory that other processes share")
    nbytes = math.prod(extents) * dtype.itemsize
    if min(extents, default=0) < 0 or nbytes >= 2**63:
        raise ValueError(f"no array has the shape {extents}")
    return extents, dtype, nbytes


def lay_over(block: object, shape: tuple[int, ...], dtype: Any) -> Any:
    return numpy.ndarray(shape, dtype, buffer=block)
