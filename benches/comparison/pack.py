"""Packs Open MPI, UCX and the yardsticks for a machine with no network, and unpacks them there."""

import lzma
import re
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

from installer import SetupError, check

from . import build

_ARCHIVE = "peers.tar.xz"
_MOST_BYTES = 45_000_000

# What is started or loaded by name. The libraries that these link are added; the rest stays out.
_PROGRAMS = [
    "bin/mpirun",
    "bin/prterun",
    "bin/prted",
    "bin/ompi_info",
    "bin/ucx_info",
    "bin/mpibench*",
    "lib/openmpi/mca_*.so",
    "lib/pmix/*.so",
    "lib/ucx/libuct_cma.so.0",
    "lib/ucx/libuct_cuda.so.0",
    "lib/ucx/libucm_cuda.so.0",
]
_DATA = [
    "etc/*.conf",
    "etc/prte-*",
    "etc/ucx/*",
    "share/openmpi/help-*",
    "share/pmix/help-*",
    "share/prte/**/*",
]


def pack(folder: Path) -> Path:
    prefix = build.open_mpi_for_gpu()
    floor = build.floor()
    files = _with_libraries(prefix) | {
        path for pattern in _DATA for path in prefix.glob(pattern) if path.is_file()
    }
    print(f"compressing {len(files) + 1} files", file=sys.stderr)
    folder.mkdir(parents=True, exist_ok=True)
    archive = folder / _ARCHIVE
    with tarfile.open(archive, "w:xz", dereference=True) as tar, TemporaryDirectory() as scratch:
        tar.add(floor, "bin/floor")
        for path in sorted(files):
            tar.add(_without_debug_info(path, Path(scratch)), path.relative_to(prefix))
    if (size := archive.stat().st_size) > _MOST_BYTES:
        raise SetupError(f"{archive} has {size} bytes, more than the limit of {_MOST_BYTES}")
    return archive


def unpack(folder: Path, prefix: Path) -> Path:
    archive = folder / _ARCHIVE
    try:
        with tarfile.open(archive, "r|xz") as tar:
            # Python before 3.11.4 has no filters.
            tar.extraction_filter = getattr(tarfile, "data_filter", None)
            tar.extractall(prefix)
    except (OSError, EOFError, tarfile.TarError, lzma.LZMAError) as error:
        raise SetupError(f"cannot unpack {archive} ({error}); run `benches/compare pack`") from None
    return prefix


def _without_debug_info(path: Path, scratch: Path) -> Path:
    if b".debug_info\0" not in path.read_bytes():
        return path
    check("strip", "--strip-debug", "-o", scratch / path.name, path)
    return scratch / path.name


def _with_libraries(prefix: Path) -> set[Path]:
    files: set[Path] = set()
    for pattern in _PROGRAMS:
        matches = set(prefix.glob(pattern))
        if not matches:
            raise SetupError(f"{prefix} has no {pattern}; remove that folder and pack again")
        files |= matches
    unread = list(files)
    while unread:
        for name in re.findall(r"\(NEEDED\).*\[(.+)\]", check("readelf", "-d", unread.pop())):
            library = prefix / "lib" / name
            if library.exists() and library not in files:
                files.add(library)
                unread.append(library)
    return files
