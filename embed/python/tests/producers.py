"""Stand-ins for libraries that have one protocol only."""

import ctypes
import struct


def address_in(capsule):
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")


class DLPack:
    """A NumPy array behind DLPack alone."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldDLPack(DLPack):
    """The same from before DLPack had versions."""

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class DeviceDLPack(DLPack):
    """An array's shape and dtype, said to lie at `address` on a device of some type."""

    def __init__(self, array, address, device_type=2, flags=0, dtype=None):
        super().__init__(array)
        self.code_bits_lanes = dtype
        self.address, self.device_type, self.flags, self.streams = address, device_type, flags, []

    def __dlpack_device__(self):
        return self.device_type, 0

    def __dlpack__(self, *, stream, max_version, copy):
        self.streams.append(stream)
        capsule = self.array.__dlpack__(max_version=max_version, copy=copy)
        at = address_in(capsule)
        ctypes.c_uint64.from_address(at + 24).value = self.flags
        ctypes.c_uint64.from_address(at + 32).value = self.address - 16
        ctypes.c_int32.from_address(at + 40).value = self.device_type
        ctypes.c_uint64.from_address(at + 72).value = 16
        if self.code_bits_lanes:
            ctypes.memmove(at + 52, struct.pack("BBH", *self.code_bits_lanes), 4)
        return capsule


class CudaArray:
    """Memory behind `__cuda_array_interface__` alone."""

    def __init__(self, address, shape, typestr="|u1", read_only=False, **more):
        fields = {"shape": shape, "typestr": typestr, "data": (address, read_only), "version": 3}
        self.__cuda_array_interface__ = fields | more
