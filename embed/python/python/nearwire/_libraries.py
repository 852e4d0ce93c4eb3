"""What an array of each library is, and how to make one. None is imported before it is needed."""

import functools
import importlib
import importlib.util
import math
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

# Gives an array's shape, its type's code, bits and lanes, and whether it is on a GPU.
DescribeDlpack = Callable[[object], tuple[list[int], tuple[int, int, int], bool]]

_DLPACK_GPUS = (2, 10, 13)
_DLPACK_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DLPACK_TYPES = {
    (6, 8, 1): "bool",
    (7, 8, 1): "float8_e3m4",
    (8, 8, 1): "float8_e4m3",
    (9, 8, 1): "float8_e4m3b11fnuz",
    (10, 8, 1): "float8_e4m3fn",
    (11, 8, 1): "float8_e4m3fnuz",
    (12, 8, 1): "float8_e5m2",
    (13, 8, 1): "float8_e5m2fnuz",
    (14, 8, 1): "float8_e8m0fnu",
    (15, 6, 1): "float6_e2m3fn",
    (16, 6, 1): "float6_e3m2fn",
    (17, 4, 1): "float4_e2m1fn",
    (17, 4, 2): "float4_e2m1fn_x2",
}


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


def is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def describe(array: Any, dlpack: DescribeDlpack) -> Kind:
    if is_instance(array, "torch", "Tensor"):
        if array.is_quantized or array.is_nested:
            raise TypeError("a quantized or nested tensor is more than a shape and a dtype")
        return Kind("torch", array.is_cuda, str(array.dtype).removeprefix("torch."), [*array.shape])
    if is_instance(array, "numpy", "ndarray") or is_instance(array, "numpy", "generic"):
        return Kind("numpy", False, _numpy().name_of(array.dtype), [*array.shape])
    # The protocols name fewer types than a dtype does.
    dtype: Any = getattr(array, "dtype", None)
    has_dtype = is_instance(dtype, "numpy", "dtype")
    if has_dtype and hasattr(array, "__dlpack_device__") and hasattr(array, "shape"):
        on_gpu = array.__dlpack_device__()[0] in _DLPACK_GPUS
        return Kind("numpy", on_gpu, _numpy().name_of(dtype), [*map(int, array.shape)])
    if (interface := getattr(array, "__cuda_array_interface__", None)) is not None:
        dtype = dtype if has_dtype else _numpy().numpy.dtype(interface["typestr"])
        return Kind("numpy", True, _numpy().name_of(dtype), [*map(int, interface["shape"])])
    if hasattr(array, "__dlpack__"):
        shape, code, on_gpu = dlpack(array)
        return Kind("numpy", on_gpu, _name_dlpack_type(*code), shape)
    try:
        view = memoryview(array)
    except TypeError:
        raise TypeError(
            f"{type(array).__name__} is not an array, a plain value, or a dict, list or tuple of "
            "those; use send_object"
        ) from None
    with view:
        return describe(_numpy().numpy.asarray(view), dlpack)


def _name_dlpack_type(code: int, bits: int, lanes: int) -> str:
    if name := _DLPACK_TYPES.get((code, bits, lanes)):
        return name
    if code not in _DLPACK_FAMILIES or lanes != 1:
        raise TypeError(f"DLPack's type {code}, of {lanes} x {bits} bits, has no dtype")
    return f"{_DLPACK_FAMILIES[code]}{bits}"


def current_streams() -> list[int]:
    """The handles of the current streams of the libraries that the program uses."""
    streams = []
    if (torch := sys.modules.get("torch")) is not None and torch.cuda.is_initialized():
        streams.append(torch.cuda.current_stream().cuda_stream)
    if (cupy := sys.modules.get("cupy")) is not None:
        streams.append(cupy.cuda.get_current_stream().ptr)
    return streams


def current_gpu() -> int | None:
    """The current device of PyTorch or CuPy, which a thread has before it has a context."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and (torch.cuda.is_initialized() or (not cupy and torch.cuda.is_available())):
        return int(torch.cuda.current_device())
    return int(cupy.cuda.runtime.getDevice()) if cupy else None


def _has(library: str) -> bool:
    return sys.modules.get(library) is not None or importlib.util.find_spec(library) is not None


@functools.lru_cache(maxsize=64)
def _parse_device(text: str) -> tuple[bool, int | None]:
    if (found := re.fullmatch(r"cpu(?::0)?|(cuda)(?::(\d+))?", text)) is None:
        raise ValueError(f'device={text!r} is not "cpu", "cuda" or "cuda:N"')
    return found[1] is not None, None if found[2] is None else int(found[2])


def _torch_dtype(name: str) -> Any:
    torch = importlib.import_module("torch")
    return dtype if isinstance(dtype := vars(torch).get(name), torch.dtype) else None


def _knows(library: str, name: str) -> bool:
    return (_torch_dtype(name) if library == "torch" else _numpy().dtype_of(name)) is not None


def _choose(kind: Kind, device: Any) -> tuple[str, bool, int | None]:
    """The library to make an array with, whether on a GPU, and on which if not the current."""
    if is_instance(device, "cupy.cuda", "Device"):
        return "cupy", True, device.id
    on_gpu, gpu = (kind.on_gpu, None) if device is None else _parse_device(str(device))
    if is_instance(device, "torch", "device"):
        return "torch", on_gpu, gpu
    order = ["cupy" if on_gpu else "numpy", "torch"]
    if kind.library == "torch":
        order.reverse()
    elif on_gpu and not kind.on_gpu:
        order = sorted(["torch", "cupy"], key=lambda library: library not in sys.modules)
    for library in order:
        if (library == "numpy" or _has(library)) and _knows(library, kind.dtype):
            return library, on_gpu, gpu
    for library in filter(_has, order):
        return library, on_gpu, gpu
    raise ModuleNotFoundError(
        'an array on a GPU needs PyTorch or CuPy; install one, or give device="cpu"'
    )


def maker(kind: Kind, strides: list[int] | None, device: Any) -> tuple[int, Callable[[], Any]]:
    """The bytes of an element, and what makes an empty array of this kind on `device`."""
    library, on_gpu, gpu = _choose(kind, device)
    if library == "torch" and (dtype := _torch_dtype(kind.dtype)) is not None:
        torch = importlib.import_module("torch")
        where = torch.device("cuda", gpu) if on_gpu else "cpu"
        empty = functools.partial(torch.empty_strided, stride=strides) if strides else torch.empty
        return dtype.itemsize, lambda: empty(kind.shape, dtype=dtype, device=where)
    dtype = _numpy().dtype_of(kind.dtype)
    if dtype is None:
        if library == "cupy" and _has("torch") and _knows("torch", kind.dtype):
            raise TypeError(
                f'only PyTorch has the dtype {kind.dtype}; device="cuda" gives a tensor'
            )
        raise Unusable(f"its dtype {kind.dtype} is unknown here; PyTorch or ml_dtypes may have it")
    if library == "torch":
        raise TypeError(f'PyTorch has no dtype {dtype}; device="cpu" gives a NumPy array')
    steps = strides and tuple(stride * dtype.itemsize for stride in strides)
    if library == "numpy":
        # `numpy.empty` would give a string of no characters room for one.
        return dtype.itemsize, lambda: _numpy().numpy.ndarray(kind.shape, dtype, strides=steps)
    cupy = importlib.import_module("cupy")

    def make() -> Any:
        with cupy.cuda.Device(gpu):
            # CuPy allocates only for the dtypes that it computes with, but holds any.
            memory = cupy.cuda.alloc(math.prod(kind.shape) * dtype.itemsize)
            return cupy.ndarray(kind.shape, dtype, memory, steps)

    return dtype.itemsize, make
