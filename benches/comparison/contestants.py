"""The command line and settings of each contestant."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from . import machine
from .results import US
from .rows import Case

# Binds the ranks of every MPI as `nearwire run` binds ours. $0 lists the cores.
_BIND = (
    "rank=${OMPI_COMM_WORLD_RANK:-$PMI_RANK}; "
    'exec taskset -c "$(echo "$0" | cut -d, -f$((rank + 1)))" "$@"'
)


@dataclass(frozen=True)
class Contestant:
    """A program that takes KIND MODE SIZE... after the words that `launcher` gives for N ranks."""

    name: str
    launcher: Callable[[int], list[str]]
    environment: dict[str, str] = field(default_factory=dict)

    def stand_in(self, case: Case) -> Case:
        """The peers have no shared heap, so their host buffers compete with it."""
        return replace(case, kind="host") if case.kind == "heap" and self.name != US else case

    def command(self, case: Case, sizes: Sequence[int]) -> list[str]:
        return [*self.launcher(case.ranks), case.kind, case.mode, *map(str, sizes)]


def nearwire(program: Path) -> Contestant:
    return Contestant(US, lambda ranks: [str(program), "bench", "-n", str(ranks)])


def mpich(prefix: Path) -> Contestant:
    def launcher(ranks: int) -> list[str]:
        start = [
            f"{prefix}/bin/mpiexec",
            "-launcher",
            "fork",
            "-hosts",
            "127.0.0.1",
            "-n",
            str(ranks),
        ]
        return [*start, *_bound(ranks), f"{prefix}/bin/mpibench"]

    return Contestant("mpich", launcher, {"MPIR_CVAR_CH4_CMA_ENABLE": "1", "UCX_TLS": "self,sm"})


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

    libraries = filter(None, [f"{prefix}/lib", os.environ.get("LD_LIBRARY_PATH")])
    environment = {
        # The prefix may have been moved since it was installed.
        **dict.fromkeys(["OPAL_PREFIX", "PRTE_PREFIX", "PMIX_PREFIX"], str(prefix)),
        "LD_LIBRARY_PATH": ":".join(libraries),
        "UCX_MODULE_DIR": f"{prefix}/lib/ucx",
        "UCX_TLS": "self,sm,cuda_copy,cuda_ipc" if gpu else "self,sm",
        "OMPI_MCA_coll": "^ucc",
        "PRTE_MCA_plm_ssh_agent": "false",
    }
    if gpu:
        # The driver refuses to pin smcuda's segment unless it is on tmpfs.
        environment |= {"OMPI_MCA_opal_cuda_support": "1", "TMPDIR": "/dev/shm"}
    return Contestant(name, launcher, environment | settings)


def _bound(ranks: int) -> list[str]:
    cores = machine.cores()
    return ["sh", "-c", _BIND, ",".join(map(str, cores))] if ranks <= len(cores) else []
