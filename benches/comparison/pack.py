"""Packs the peers and the yardsticks for a machine with no network, and unpacks them there."""

import io
import lzma
import re
import sys
import tarfile
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory

from installer import SetupError, check

from . import build, fatbin

MPI = "peers.tar.xz"
# Apart, since few rows need it, and in the format that is quickest to unpack, since it is long.
NCCL = "nccl.tar.gz"
_HOPPER = 90
_MOST_BYTES = 35_000_000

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


def pack(folder: Path) -> int:
    """Fills the folder, and returns the size of what it put there."""
    folder.mkdir(parents=True, exist_ok=True)
    _pack_mpi(folder / MPI)
    _pack_nccl(folder / NCCL)
    size = sum((folder / name).stat().st_size for name in (MPI, NCCL))
    if size > _MOST_BYTES:
        raise SetupError(f"{folder} got {size} bytes, more than the limit of {_MOST_BYTES}")
    return size


def _pack_nccl(archive: Path) -> None:
    prefix, library = build.nccl(), "lib/libnccl.so.2"
    with tarfile.open(archive, "w:gz", compresslevel=6) as tar:
        tar.add(prefix / "bin/ncclbench", "bin/ncclbench")
        shrunk = io.BytesIO(fatbin.only_for(prefix / library, _HOPPER))
        tar.addfile(tar.gettarinfo(prefix / library, library), shrunk)


def _pack_mpi(archive: Path) -> None:
    prefix = build.open_mpi_for_gpu()
    floor = build.floor()
    files = _with_libraries(prefix) | {
        path for pattern in _DATA for path in prefix.glob(pattern) if path.is_file()
    }
    print(f"compressing {len(files) + 1} files", file=sys.stderr)
    with tarfile.open(archive, "w:xz", dereference=True) as tar, TemporaryDirectory() as scratch:
        tar.add(floor, "bin/floor")
        for path in sorted(files):
            tar.add(_without_debug_info(path, Path(scratch)), path.relative_to(prefix))


def unpack(archive: Path, prefix: Path) -> Path:
    try:
        with tarfile.open(archive, "r") as tar:
            # Python before 3.11.4 has no filters.
            tar.extraction_filter = getattr(tarfile, "data_filter", None)
            tar.extractall(prefix)
    except (OSError, EOFError, tarfile.TarError, lzma.LZMAError, zlib.error) as error:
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
