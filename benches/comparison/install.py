"""Installs the peers from conda-forge, and builds the yardsticks and nearwire."""

import json
import os
import shutil
import sys
from pathlib import Path

from .process import SetupError, check

BENCHES = Path(__file__).resolve().parent.parent
ROOT = BENCHES.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR") or ROOT / "target").resolve()
PEERS = TARGET / "peers"

_OPEN_MPI = "openmpi=5.0.11"
_UCX = "ucx=1.22"
_MPICH = "mpich=5.0"
_CUDA = ["cuda-version=13", "cuda-cudart", "cuda-cudart-dev", "cuda-driver-dev"]


def nearwire(*plug_ins: str) -> Path:
    """Builds the command, and beside it these packages."""
    return _cargo(ROOT, "nearwire-cli", *plug_ins) / "nearwire"


def scale() -> Path:
    return _cargo(ROOT, "nearwire-scale") / "nearwire-scale"


def touchbench() -> Path:
    return _cargo(BENCHES / "iceoryx2", "touchbench") / "touchbench"


def _cargo(workspace: Path, *packages: str) -> Path:
    print(f"building {', '.join(packages)}", file=sys.stderr)
    places = [f"--manifest-path={workspace}/Cargo.toml", f"--target-dir={TARGET}"]
    check("cargo", "build", "--release", *places, *(f"--package={name}" for name in packages))
    return TARGET / "release"


def floor() -> Path:
    return _cc("floor.c", "floor")


def no_yield() -> Path:
    return _cc("noyield.c", "noyield.so", "-shared", "-fPIC")


def _cc(source: str, name: str, *flags: str) -> Path:
    PEERS.mkdir(parents=True, exist_ok=True)
    check("cc", "-O2", *flags, BENCHES / source, "-o", PEERS / name)
    return PEERS / name


def mpich() -> Path:
    return _with_mpibench(_prefix("mpich", _MPICH))


def open_mpi() -> Path:
    return _with_mpibench(_prefix("openmpi", _OPEN_MPI, _UCX))


def open_mpi_for_gpu() -> Path:
    """A prefix with UCX's CUDA 13 build, the CUDA runtime that it needs, and mpibench-gpu."""
    # Open MPI's UCC package rules out CUDA 13, though UCC is never used here. So CUDA gets a
    # prefix of its own, which also tells which build of UCX goes with it.
    cuda = _prefix("cuda", _UCX, *_CUDA)
    ucx = json.loads(next(cuda.glob("conda-meta/ucx-*.json")).read_text())
    prefix = _prefix("openmpi-gpu", _OPEN_MPI, f"ucx={ucx['version']}={ucx['build']}")
    shutil.copy(cuda / "lib/libcudart.so.13", prefix / "lib")
    toolkit = next(cuda.glob("targets/*/include/cuda.h")).parent.parent
    _build_mpibench(
        prefix, "mpibench-gpu", "-DGPU", f"-I{toolkit}/include", f"-L{toolkit}/lib/stubs", "-lcuda"
    )
    return _with_mpibench(prefix)


def _prefix(name: str, *packages: str) -> Path:
    prefix = PEERS / name
    stamp, wanted = prefix / "installed.txt", " ".join(packages)
    if not stamp.exists() or stamp.read_text() != wanted:
        if not shutil.which("micromamba"):
            raise SetupError(
                "micromamba is missing; install it, or pass --peers with a folder "
                "that `benches/compare pack` made on another machine"
            )
        print(f"installing {wanted}", file=sys.stderr)
        shutil.rmtree(prefix, ignore_errors=True)
        check(
            "micromamba",
            "create",
            "-y",
            "-p",
            prefix,
            "--override-channels",
            "-c",
            "conda-forge",
            *packages,
        )
        stamp.write_text(wanted)
    return prefix


def _with_mpibench(prefix: Path) -> Path:
    _build_mpibench(prefix, "mpibench")
    return prefix


def _build_mpibench(prefix: Path, name: str, *flags: str) -> None:
    # Not mpicc, which asks for conda's own compiler.
    mpi = [f"-I{prefix}/include", f"-L{prefix}/lib", "-lmpi", f"-Wl,-rpath-link,{prefix}/lib"]
    check(
        "cc",
        "-O2",
        BENCHES / "mpibench.c",
        *mpi,
        "-Wl,-rpath,$ORIGIN/../lib",
        *flags,
        "-o",
        prefix / "bin" / name,
    )
