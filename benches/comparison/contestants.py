"""The command line and settings of each contestant."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from . import machine
from .results import CORE, US
from .rows import COLLECTIVES, MPI_ROUTES, ON_A_STREAM, Case

# Binds the ranks of every MPI as `nearwire run --one-cpu` binds ours. $0 lists the cores.
_BIND = (
    "rank=${OMPI_COMM_WORLD_RANK:-$PMI_RANK}; "
    'exec taskset -c "$(echo "$0" | cut -d, -f$((rank + 1)))" "$@"'
)


def _as_peer(case: Case) -> Case | None:
    return None if case.mode == "touch" or case.against_itself else case.plain


def as_nccl(case: Case) -> Case | None:
    return case if case.mode in (*ON_A_STREAM, "allreduce") and not case.via else None


@dataclass(frozen=True)
class Contestant:
    """A program that takes KIND MODE SIZE... after the words that `launcher` gives for N ranks.

    `runs` gives the case that it runs for a row's case, or None if it is not in that row.
    """

    name: str
    launcher: Callable[[int], list[str]]
    environment: dict[str, str] = field(default_factory=dict)
    runs: Callable[[Case], Case | None] = _as_peer

    def command(self, case: Case, sizes: Sequence[int]) -> list[str]:
        return [*self.launcher(case.ranks), case.kind, case.mode, *map(str, sizes)]

    def only_against(self, via: str) -> "Contestant":
        return replace(self, runs=lambda case: self.runs(case) if case.via == via else None)


def nearwire(program: Path) -> Contestant:
    def runs(case: Case) -> Case | None:
        return None if case.mode == "touch" or case.via else case

    return Contestant(US, lambda ranks: [str(program), "bench", "-n", str(ranks)], runs=runs)


def core(program: Path) -> Contestant:
    return replace(nearwire(program), name=CORE, runs=lambda case: case.plain)


def interface(
    via: str, nearwire: Path, program: list[str], variables: dict[str, str]
) -> Contestant:
    start = [str(nearwire), "run", "--one-cpu", "-n"]
    return Contestant(
        US,
        lambda ranks: [*start, str(ranks), *program],
        variables,
        lambda case: case if case.via == via else None,
    )


def touchbench(name: str, program: Path, nearwire: Path) -> Contestant:
    """nearwire or iceoryx2 in the mode `touch`. The memory of iceoryx2 is always its own."""

    def runs(case: Case) -> Case | None:
        if case.mode != "touch":
            return None
        return case if name == US else replace(case, kind="host")

    start = [str(nearwire), "run", "--one-cpu", "-n"]
    return Contestant(name, lambda ranks: [*start, str(ranks), str(program), name], runs=runs)


def inside(mpi: Contestant, program: Path, via: str) -> Contestant:
    """The same launch of the same binary, with the choice of transport left to `nearwire mpi`."""
    kept = {name: value for name, value in mpi.environment.items() if name != "OMPI_MCA_pml"}
    if "OMPI_MCA_btl" in kept:
        # Without smcuda, which no route uses.
        kept["OMPI_MCA_btl"] = "self,sm"
    if via == "ofi" and "OMPI_MCA_opal_cuda_support" in kept:
        # Those rows are for an Open MPI without GPU support.
        kept |= {"OMPI_MCA_accelerator": "null", "OMPI_MCA_opal_cuda_support": "0"}
    return Contestant(
        US,
        lambda ranks: [
            str(program),
            "mpi",
            "--via",
            MPI_ROUTES[via][0],
            "--",
            *mpi.launcher(ranks),
        ],
        kept | {"NEARWIRE_STATS": "1"},
        lambda case: case if case.via == via else None,
    )


def mpich(prefix: Path, no_yield: Path) -> Contestant:
    def launcher(ranks: int) -> list[str]:
        start = [f"{prefix}/bin/mpiexec", "-launcher", "fork", "-hosts", "127.0.0.1"]
        spin = ["-genv", "LD_PRELOAD", str(no_yield)] if _bound(ranks) else []
        return [*start, *spin, "-n", str(ranks), *_bound(ranks), f"{prefix}/bin/mpibench"]

    def runs(case: Case) -> Case | None:
        # Short of cores, one of its collectives can take many time slices, and a launch a minute.
        return None if case.mode in COLLECTIVES and not _bound(case.ranks) else _as_peer(case)

    settings = {"MPIR_CVAR_CH4_CMA_ENABLE": "1", "UCX_TLS": "self,sm"}
    return Contestant("mpich", launcher, settings, runs)


def nccl(prefix: Path) -> Contestant:
    """Its ranks are not bound, since each has helper threads."""
    settings = {
        "LD_LIBRARY_PATH": _library_path(prefix),
        "NCCL_MULTI_RANK_GPU_ENABLE": "1",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_DEBUG": "WARN",
    }
    program = f"{prefix}/bin/ncclbench"
    return Contestant("nccl", lambda ranks: [program, str(ranks)], settings, as_nccl)


def open_mpi(prefix: Path, gpu: bool) -> Contestant:
    settings = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm,smcuda" if gpu else "self,sm"}
    return _under_open_mpi("openmpi", prefix, gpu, settings)


def ucx(prefix: Path, gpu: bool) -> Contestant:
    settings = {
        "OMPI_MCA_pml": "ucx",
        "OMPI_MCA_pml_ucx_tls": "any",
        "OMPI_MCA_pml_ucx_devices": "any",
        "OMPI_MCA_btl": "^tcp,ofi",
    }
    return _under_open_mpi("ucx", prefix, gpu, settings)


def _under_open_mpi(name: str, prefix: Path, gpu: bool, settings: dict[str, str]) -> Contestant:
    def launcher(ranks: int) -> list[str]:
        start = [
            f"{prefix}/bin/mpirun",
            "--allow-run-as-root",
            "--oversubscribe",
            "--bind-to",
            "none",
        ]
        # Its own count of cores ignores our affinity mask.
        start += ["--mca", "mpi_yield_when_idle", "0" if _bound(ranks) else "1"]
        program = "mpibench-gpu" if gpu else "mpibench"
        return [*start, "-n", str(ranks), *_bound(ranks), f"{prefix}/bin/{program}"]

    environment = {
        # The prefix may have been moved since it was installed.
        **dict.fromkeys(["OPAL_PREFIX", "PRTE_PREFIX", "PMIX_PREFIX"], str(prefix)),
        "LD_LIBRARY_PATH": _library_path(prefix),
        "UCX_MODULE_DIR": f"{prefix}/lib/ucx",
        "UCX_TLS": "self,sm,cuda_copy,cuda_ipc" if gpu else "self,sm",
        "OMPI_MCA_coll": "^ucc",
        "PRTE_MCA_plm_ssh_agent": "false",
    }
    if gpu:
        # The driver refuses to pin smcuda's segment unless it is on tmpfs.
        environment |= {"OMPI_MCA_opal_cuda_support": "1", "TMPDIR": "/dev/shm"}
    return Contestant(name, launcher, environment | settings)


def _library_path(prefix: Path) -> str:
    return ":".join(filter(None, [f"{prefix}/lib", os.environ.get("LD_LIBRARY_PATH")]))


def _bound(ranks: int) -> list[str]:
    cores = machine.cores()
    return ["sh", "-c", _BIND, ",".join(map(str, cores))] if ranks <= len(cores) else []
