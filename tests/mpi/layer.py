"""What the MPI layer promises, checked on real MPIs."""

import re
from pathlib import Path

import installer
import mpis
from jobs import Ended, Jobs, Skip

_HERE = Path(__file__).parent

# The cases of layer.c in one job, and the least that each rank's counters must show.
HOST = {
    "collectives": ("collectives intercommunicator uneven progress", {"in-groups": 300}),
    "messages": ("messages errors same_machine", {"in-groups": 5}),
    "communicators": ("communicators", {"in-groups": 600}),
    "threads": ("threads", {"in-groups": 120}),
}
GPU = {
    "collectives": ("collectives intercommunicator uneven", {"in-groups": 300, "through-host": 90}),
    "messages": ("messages errors refusals", {"packed": 200}),
    "beside": ("beside_kernel", {"in-groups": 4}),
}


def _program(name: str) -> Path:
    return mpis.build(name, _HERE / "layer.c")


def skip_without_simulator(ended: Ended) -> Ended:
    if "the layer has no simulated GPU" in ended.stdout:
        raise Skip("the layer was built without the feature `sim`")
    return ended


def check(name: str, route: str, ranks: int, kind: str, part: str, jobs: Jobs) -> str:
    cases, least = (HOST if kind == "host" else GPU)[part]
    ended = jobs.over_nearwire(mpis.get(name), route, ranks, _program(name), kind, *cases.split())
    return skip_without_simulator(ended).layered(ranks, least)


def fortran(name: str, route: str, interface: str, jobs: Jobs) -> str:
    """Two Fortran ranks alone, and then with a C rank."""
    mpi, program = mpis.get(name), mpis.build_fortran(name, _HERE / "fortran.F90", interface)
    jobs.over_nearwire(mpi, route, 2, program).layered(2, {"in-groups": 3})
    third = [":", "-n", 1, _program(name), "host", "beside_fortran"]
    return jobs.over_nearwire(mpi, route, 2, program, *third).layered(3, {"in-groups": 3})


def other_tool(name: str, route: str, jobs: Jobs) -> str:
    """It is preloaded by the user, and then behind the layer."""
    mpi, tool = mpis.get(name), mpis.build(name, _HERE / "tool.c", "-shared", "-fPIC")
    behind = ["sh", "-c", f'export LD_PRELOAD=$LD_PRELOAD:{tool}; exec "$@"', "sh"]
    for start in (["env", f"LD_PRELOAD={tool}"], behind):
        ended = jobs.over_nearwire(mpi, route, 2, *start, _program(name), "host", "progress")
        text = ended.layered(2, {"in-groups": 2})
        ended.expect(ended.stdout.count("saw 2 barriers and 1 waits") == 2, "the tool missed calls")
    return text


def killed(name: str, route: str, jobs: Jobs) -> str:
    """The launcher must name the signal, before a survivor can abort in its barrier."""
    ended = jobs.over_nearwire(mpis.get(name), route, 2, _program(name), "host", "killed")
    said = ended.stdout + ended.stderr
    ended.expect(re.search(r"(?i)signal:? 9", said), "the launcher did not name the signal")
    ended.expect("MPI_Barrier" not in said, "the survivor aborted first")
    return f"status {ended.status}"


def left_out(jobs: Jobs) -> str:
    mpi = mpis.get("mpich")
    launch = [*mpi.launcher, "-n", 2, _program("mpich"), "host", "progress"]
    ended = jobs.run(jobs.nearwire, "mpi", "--no-layer", "--", *launch, **mpi.environment)
    return ended.expect("MPI layer" not in ended.stderr, "the layer ran").carried(2, 2)


def unknown_mpi(jobs: Jobs) -> str:
    """MPICH's library for the standard ABI has other values for everything."""
    mpi = mpis.get("mpich")
    source = jobs.folder / "standard.c"
    source.write_text(
        "#include <mpi_abi.h>\n"
        "int main(void) { return MPI_Init(0, 0) || MPI_Barrier(MPI_COMM_WORLD) || MPI_Finalize(); }"
    )
    prefix, program = installer.environment("mpich"), jobs.folder / "standard"
    link = [prefix / "lib/libmpi_abi.so.1", f"-Wl,--disable-new-dtags,-rpath,{prefix}/lib"]
    installer.check("cc", f"-I{prefix}/include", source, *link, "-o", program)
    said = jobs.over_nearwire(mpi, "ofi", 1, program).succeeded().warnings()
    Ended(0, "", said).expect(said.count("\n") == 1 and "stays out" in said, "not one line")
    return said.strip()


def doctor(name: str, jobs: Jobs) -> str:
    mpi = mpis.get(name)
    path = f"{Path(mpi.launcher[0]).parent}:/usr/bin:/bin"
    ended = jobs.run(jobs.nearwire, "doctor", **mpi.environment, PATH=path)
    line = next((it for it in ended.stdout.splitlines() if it.startswith("MPI: ")), "")
    ended.expect(line.endswith("with the layer"), "it has not tried the layer")
    return line
