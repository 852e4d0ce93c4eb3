"""What an array of each library is, and how to make one. None is imported before it is needed."""

import functools
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ._native import _describe_dlpack

_DLPACK_TYPES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DLPACK_BOOL = (6, 8, 1)


class Kind(NamedTuple):
    """An array without its values. `library` is "torch", or "numpy" for all the rest."""

    library: str
    on_gpu: bool
    dtype: str
    shape: list[int]


class Unusable(Exception):
    """No call could ever make this array here."""


@functools.cache
def _numpy() -> Any:
    return importlib.import_module("._numpy", __package__)


def _is(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def describe(array: Any) -> Kind:
    if _is(array, "torch", "Tensor"):
        if array.is_quantized or array.is_nested:
            raise TypeError("a quantized or nested tensor is more than a shape and a dtype")
        return Kind("torch", array.is_cuda, str(array.dtype).removeprefix("torch."), [*array.shape])
    if _is(array, "numpy.ma", "MaskedArray"):
        raise TypeError("a masked array would lose its mask; send its data and its mask")
    if _is(array, "numpy", "ndarray") or _is(array, "numpy", "generic"):
        return Kind("numpy", False, _numpy().name_of(array.dtype), [*array.shape])
    if (interface := getattr(array, "__cuda_array_interface__", None)) is not None:
        dtype = getattr(array, "dtype", None)
        if not isinstance(dtype, _numpy().numpy.dtype):
            dtype = _numpy().numpy.dtype(interface["typestr"])
        return Kind("numpy", True, _numpy().name_of(dtype), [*map(int, interface["shape"])])
    if hasattr(array, "__dlpack__"):
        shape, code, on_gpu = _describe_dlpack(array)
        return Kind("numpy", on_gpu, _name_dlpack_type(*code), shape)
    try:
        view = memoryview(array)
    except TypeError:
        raise TypeError(
            f"{type(array).__name__} is not an array, or a dict, list or tuple of arrays; "
            "give a number as np.array(number)"
        ) from None
    with view:
        return describe(_numpy().numpy.asarray(view))


def _name_dlpack_type(code: int, bits: int, lanes: int) -> str:
    if (code, bits, lanes) == _DLPACK_BOOL:
        return "bool"
    if code not in _DLPACK_TYPES or lanes != 1:
        raise TypeError(f"DLPack's type {code}, of {lanes} x {bits} bits, has no dtype")
    return f"{_DLPACK_TYPES[code]}{bits}"


def _has(library: str) -> bool:
    return sys.modules.get(library) is not None or importlib.util.find_spec(library) is not None


@functools.lru_cache(maxsize=64)
def _parse_device(text: str) -> tuple[bool, int | None]:
    if (found := re.fullmatch(r"cpu(?::0)?|(cuda)(?::(\d+))?", text)) is None:
        raise ValueError(f'device={text!r} is not "cpu", "cuda" or "cuda:N"')
    return found[1] is not None, None if found[2] is None else int(found[2])


def _choose(kind: Kind, device: Any) -> tuple[str, bool, int | None]:
    """The library to make an array with, whether on a GPU, and on which if not the current."""
    if _is(device, "cupy.cuda", "Device"):
        return "cupy", True, device.id
    on_gpu, gpu = (kind.on_gpu, None) if device is None else _parse_device(str(device))
    if _is(device, "torch", "device") or (kind.library == "torch" and _has("torch")):
        return "torch", on_gpu, gpu
    if not on_gpu:
        return "numpy", False, None
    if kind.on_gpu:
        order = ["cupy", "torch"]
    else:
        order = sorted(["torch", "cupy"], key=lambda library: library not in sys.modules)
    for library in filter(_has, order):
        return library, True, gpu
    raise ModuleNotFoundError(
        'an array on a GPU needs PyTorch or CuPy; install one, or give device="cpu"'
    )


def maker(kind: Kind, device: Any) -> tuple[int, Callable[[], Any]]:
    """The bytes of an element, and what makes an empty array of this kind on `device`."""
    library, on_gpu, gpu = _choose(kind, device)
    if library == "torch":
        torch = importlib.import_module("torch")
        dtype = vars(torch).get(kind.dtype)
        if isinstance(dtype, torch.dtype):
            where = torch.device("cuda", gpu) if on_gpu else "cpu"
            return dtype.itemsize, lambda: torch.empty(kind.shape, dtype=dtype, device=where)
    dtype = _numpy().dtype_of(kind.dtype)
    if dtype is None:
        raise Unusable(f"its dtype {kind.dtype} is unknown here; PyTorch or ml_dtypes may have it")
    if library == "torch":
        raise TypeError(f'PyTorch has no dtype {dtype}; device="cpu" gives a NumPy array')
    if library == "numpy":
        # `numpy.empty` would give a string of no characters room for one.
        return dtype.itemsize, lambda: _numpy().numpy.ndarray(kind.shape, dtype)
    cupy = importlib.import_module("cupy")

    def make() -> Any:
        with cupy.cuda.Device(gpu):
            return cupy.empty(kind.shape, dtype)

    return dtype.itemsize, make
