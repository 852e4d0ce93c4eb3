"""Builds nearwire, the yardsticks, and the benchmark for each MPI."""

import sys
from pathlib import Path

import installer
from installer import FROM_CONDA, ROOT, cargo, check

BENCHES = ROOT / "benches"


def nearwire(*plug_ins: str) -> Path:
    """Builds the command, and beside it these packages."""
    packages = [f"--package={name}" for name in ("nearwire-cli", *plug_ins)]
    return cargo("--release", *packages) / "nearwire"


def scale() -> Path:
    return cargo("--release", "--package=nearwire-scale") / "nearwire-scale"


def interface(via: str) -> tuple[list[str], dict[str, str]]:
    """The command that times an interface, and its variables."""
    if via == "c":
        built = cargo("--release", "--package=nearwire-c")
        flags = [f"-I{ROOT}/embed/c/include", str(built / "libnearwire.a"), "-lm"]
        return [str(_cc("interfaces/through.c", "through-c", *flags))], {}
    if via == "python":
        site = FROM_CONDA / "python-site"
        check(ROOT / "embed/python/assemble", cargo("--release", "--package=nearwire-python"), site)
        return [sys.executable, str(BENCHES / "interfaces/through.py")], {"PYTHONPATH": str(site)}
    built = cargo("--release", "--package=nearwire-interfaces")
    return [str(built / "nearwire-interfaces"), via], {}


def touchbench() -> Path:
    return cargo("--release", "--package=touchbench", workspace=BENCHES / "iceoryx2") / "touchbench"


def floor() -> Path:
    return _cc("floor.c", "floor")


def no_yield() -> Path:
    return _cc("noyield.c", "noyield.so", "-shared", "-fPIC")


def _cc(source: str, name: str, *flags: str) -> Path:
    FROM_CONDA.mkdir(parents=True, exist_ok=True)
    check("cc", "-O2", BENCHES / source, *flags, "-o", FROM_CONDA / name)
    return FROM_CONDA / name


def mpich() -> Path:
    return _with_mpibench(installer.conda("mpich"))


def open_mpi() -> Path:
    return _with_mpibench(installer.conda("openmpi"))


def open_mpi_for_gpu() -> Path:
    """Its prefix also has mpibench-gpu."""
    prefix = installer.open_mpi_for_gpu()
    toolkit = next(installer.conda("cuda").glob("targets/*/include/cuda.h")).parent.parent
    _build_mpibench(
        prefix, "mpibench-gpu", "-DGPU", f"-I{toolkit}/include", f"-L{toolkit}/lib/stubs", "-lcuda"
    )
    return _with_mpibench(prefix)


def nccl() -> Path:
    """Its prefix also has ncclbench."""
    prefix, toolkit = installer.nccl(), installer.conda("nvcc")
    (prefix / "bin").mkdir(exist_ok=True)
    check(
        toolkit / "bin/nvcc",
        "-O2",
        "-arch=compute_75",
        "-code=sm_90,compute_75",
        BENCHES / "ncclbench.cu",
        f"-I{prefix}/include",
        f"-L{prefix}/lib",
        "-l:libnccl.so.2",
        "-o",
        prefix / "bin/ncclbench",
    )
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
