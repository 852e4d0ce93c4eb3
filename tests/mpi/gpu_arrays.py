"""Has mpi4py's own tests pass arrays on a GPU: CuPy's, or those of the layer's simulated one.

The tests read each element by itself. With their own CuPy back end that is a kernel each time,
which makes a shared GPU change process, so here the elements are read and written by copies.
"""

import ctypes
import sys


class _Simulated:
    typecodes = "bhilqfd"
    _library = ctypes.CDLL(None)
    _next = _end = 0

    def __init__(self, host):
        size = len(host) * host.itemsize
        if _Simulated._next + size >= _Simulated._end:
            _Simulated.grow(size)
        self.address, self._size, self._host = _Simulated._next, size, host
        _Simulated._next += size + -size % 256
        sort = "f" if host.typecode in "fd" else "i"
        self.raw = self
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (self.address, False),
            "shape": (len(host),),
            "typestr": f"<{sort}{host.itemsize}",
        }

    def __len__(self):
        return len(self._host)

    def __getitem__(self, index):
        self.load(self._host)
        return self._host[index]

    @classmethod
    def grow(cls, size):
        if not hasattr(cls._library, "nearwire_mpi_sim_alloc"):
            print("the layer has no simulated GPU")
            sys.exit(1)
        size, device = max(size + 1, 16 << 20), ctypes.c_size_t(2)
        cls._library.nearwire_mpi_sim_alloc.restype = ctypes.c_uint64
        cls._next = cls._library.nearwire_mpi_sim_alloc(device, ctypes.c_uint64(size))
        cls._end = cls._next + size

    def _copy(self, function, host):
        words = map(ctypes.c_uint64, (self.address, host.buffer_info()[0], self._size))
        assert not self._size or function(*words) & 1

    def store(self, host):
        self._copy(self._library.nearwire_mpi_sim_write, host)

    def load(self, host):
        self._copy(self._library.nearwire_mpi_sim_read, host)


class _CuPy:
    # Some tests do compare CuPy's own elements, and each type's kernels take time to compile.
    typecodes = "id"

    def __init__(self, host):
        import cupy
        import numpy

        self._view = lambda host: numpy.frombuffer(host, host.typecode)
        self.raw = cupy.empty(len(host), host.typecode)
        self.address = self.raw.data.ptr

    def store(self, host):
        if host:
            self.raw.set(self._view(host))
            # That copy is asynchronous. The tests' own back end waits here too.
            self.raw.device.synchronize()

    def load(self, host):
        if host:
            self.raw.get(out=self._view(host))


def prepare(kind):
    """Precedes MPI_Init."""
    if kind == "sim":
        _Simulated.grow(0)


def use(kind):
    """Leaves the tests no other arrays."""
    import arrayimpl

    memory = {"sim": _Simulated, "cupy": _CuPy}[kind]

    class OnGpu(arrayimpl.BaseArray):
        # Under CuPy's name, the tests would leave out what Open MPI's own GPU support lacks.
        backend = f"nearwire-{kind}"
        TypeMap = {code: arrayimpl.TypeMap[code] for code in memory.typecodes}  # noqa: RUF012

        def __init__(self, *arguments):
            self._host = arrayimpl.ArrayArray(*arguments).array
            self._memory = memory(self._host)
            self._memory.store(self._host)
            self.address, self.size, self.flat = self._memory.address, len(self._host), self
            self.typecode, self.itemsize = self._host.typecode, self._host.itemsize

        @property
        def array(self):
            self._memory.load(self._host)
            return self._host

        def __len__(self):
            return self.size

        def __iter__(self):
            return iter(self.array)

        def __setitem__(self, index, value):
            self.array[index] = value.array if isinstance(value, OnGpu) else value
            self._memory.store(self._host)

        def as_raw(self):
            return self._memory.raw

    arrayimpl.ArrayBackends[:] = [OnGpu]
