"""Blanks the GPU code that one architecture never loads, so that a library compresses well."""

import re
import struct
from pathlib import Path

from installer import SetupError, check

_MAGIC = struct.pack("<I", 0xBA55ED50)
# A container: the length of its header, and of its images together.
_CONTAINER = struct.Struct("<6xHQ")
# An image: the length of its header, the length of its code, and its architecture.
_IMAGE = struct.Struct("<4xIQ12xI")


def only_for(library: Path, architecture: int) -> bytearray:
    """The library's bytes, with every offset as it was."""
    data, table = bytearray(library.read_bytes()), check("readelf", "--sections", "-W", library)

    def section(name: str) -> slice:
        found = re.search(rf"{re.escape(name)} +PROGBITS +\S+ (\S+) (\S+)", table)
        if not found:
            raise SetupError(f"{library} has no section {name}, so it cannot be shrunk")
        start = int(found[1], 16)
        return slice(start, start + int(found[2], 16))

    # Relocatable code is input for a device link, and no loader reads it.
    unlinked, linked = section("__nv_relfatbin"), section(".nv_fatbin")
    data[unlinked] = bytes(unlinked.stop - unlinked.start)
    data[linked] = blank_others(data[linked], architecture)
    return data


def blank_others(containers: bytearray, architecture: int) -> bytearray:
    at = 0
    while (at := containers.find(_MAGIC, at)) >= 0:
        header, length = _CONTAINER.unpack_from(containers, at)
        at += header
        end = at + length
        while at < end:
            header, length, built_for = _IMAGE.unpack_from(containers, at)
            at += header + length
            if built_for != architecture:
                containers[at - length : at] = bytes(length)
    return containers
