"""What an array's elements are to a collective."""

import re
from typing import Any, NamedTuple

from ._libraries import DescribeDlpack, _numpy, describe

_NUMBERS = {
    **{f"{kind}{bits}": f"{kind[0]}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    **{name: name for name in ("complex64", "complex128")},
    "bfloat16": "bf16",
    "bool": "u8",
}


class Element(NamedTuple):
    """`number` is the core's name for the type of its value, or empty if it has none."""

    name: str
    size: int
    number: str
    is_located: bool = False


_BYTE = Element("uint8", 1, "u8")


def element_of(array: Any, dlpack: DescribeDlpack) -> Element:
    if isinstance(array, bytes | bytearray):
        return _BYTE
    name, dtype = describe(array, dlpack).dtype, getattr(array, "dtype", None)
    if dtype is None and name == "'|S1'":
        # It is a buffer of C's chars.
        return _BYTE
    if not hasattr(dtype, "itemsize"):
        # A type of DLPack's has its bits in its name, even where NumPy lacks it.
        dtype = _numpy().dtype_of(name)
    size = dtype.itemsize if dtype is not None else -(-int(re.findall(r"\d+", name)[0]) // 8)
    if number := _located_number(dtype):
        return Element(name, size, number, is_located=True)
    return Element(name, size, _NUMBERS.get(name, ""))


def _located_number(dtype: Any) -> str | None:
    """The type of the value, if this is C's `struct { T value; int32_t index; }`."""
    if len(getattr(dtype, "names", None) or ()) != 2:
        return None
    (value, value_at, *_), (index, index_at, *_) = (dtype.fields[name] for name in dtype.names)
    half = max(value.itemsize, 4)
    fits = index == "int32" and (value_at, index_at, dtype.itemsize) == (0, half, 2 * half)
    return _NUMBERS.get(_numpy().name_of(value)) if fits else None
