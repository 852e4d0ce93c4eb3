"""Pickling that leaves arrays out, as the out-of-band buffers of protocol 5."""

import io
import pickle
import sys
from typing import Any

from ._errors import Error
from ._libraries import is_instance
from ._native import Status

# Stands in the pickle for an array that is no buffer. Unpickling puts the array in its place.
_STAND_IN = pickle.PickleBuffer(bytearray())
# Up to this many bytes cost less in the pickle than beside it.
_SMALL = 4096
# A layout holds any strides of this many axes.
_AXES = 8


class _Arrays(list[object]):
    def take(self, buffer: pickle.PickleBuffer) -> bool:
        """Says whether a buffer stays in the pickle."""
        if buffer is _STAND_IN:
            return False
        view = memoryview(buffer)
        if view.nbytes <= _SMALL or not is_instance(view.obj, "numpy", "ndarray"):
            return True
        self.append(sys.modules["numpy"].frombuffer(buffer.raw(), "u1"))
        return False


class _Pickler(pickle.Pickler):
    arrays: _Arrays
    # The bytes of each of PyTorch's storages, so that its views share one part.
    storages: dict[int, object]

    def reducer_override(self, value: Any) -> Any:
        if type(value) is getattr(sys.modules.get("cupy"), "ndarray", None):
            self.arrays.append(value)
            return _same, (_STAND_IN,)
        if type(value) is getattr(sys.modules.get("numpy"), "ndarray", None):
            return self._reduce_view(value)
        # A tensor pickles as its storage and all else, so only the storage need be replaced.
        if is_instance(value, "torch", "TypedStorage"):
            return self._reduce_storage(value._untyped_storage, value.dtype)
        if is_instance(value, "torch", "UntypedStorage"):
            return self._reduce_storage(value, sys.modules["torch"].uint8)
        return NotImplemented

    def _reduce_view(self, array: Any) -> Any:
        """NumPy would copy one that is not contiguous into the pickle."""
        if (
            array.nbytes <= _SMALL
            or array.flags.forc
            or array.dtype.hasobject
            or array.ndim > _AXES
        ):
            return NotImplemented
        # As bytes, since a pickle says more of a dtype than a description does.
        self.arrays.append(array[..., None].view("u1"))
        return _elements, (_STAND_IN, array.dtype)

    def _reduce_storage(self, storage: Any, dtype: object) -> Any:
        if storage.device.type not in ("cpu", "cuda"):
            return NotImplemented
        torch = sys.modules["torch"]
        tensor = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self.arrays.append(self.storages.setdefault(storage._cdata, tensor))
        return _storage, (_STAND_IN, dtype)


def _same(array: object) -> object:
    return array


def _elements(array: Any, dtype: object) -> object:
    return array.view(dtype)[..., 0]


def _storage(tensor: Any, dtype: object) -> object:
    """PyTorch's own pickles give a typed storage too, whichever went in."""
    typed = sys.modules["torch"].TypedStorage
    return typed(wrap_storage=tensor.untyped_storage(), dtype=dtype, _internal=True)


def dumps(value: object) -> tuple[object, ...]:
    """The pickle, and then the arrays that it lacks."""
    file, arrays = io.BytesIO(), _Arrays()
    pickler = _Pickler(file, 5, buffer_callback=arrays.take)
    pickler.arrays, pickler.storages = arrays, {}
    pickler.dump(value)
    return file.getvalue(), *arrays


def loads(pickled: Any, status: Status) -> object:
    try:
        return pickle.loads(pickled[0], buffers=pickled[1:])
    except Exception as cause:
        error = Error(
            f"the object from rank {status.source} (tag {status.tag}) was dropped: it does not "
            f"unpickle: {cause!r}"
        )
        error.peer, error.status = status.source, status
        raise error from cause
