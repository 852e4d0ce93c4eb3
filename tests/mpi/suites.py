"""Other projects' tests and programs. Each returns a few words on what it saw."""

import re
from dataclasses import replace
from pathlib import Path

import installer
import mpis
from jobs import Skip
from layer import skip_without_simulator

_RANK = Path(__file__).with_name("mpi4py_rank.py")
_BTL_SCRIPTS = installer.ROOT / "embed/openmpi/scripts"


def mpi4py(name, route, ranks, patterns, jobs):
    """A test that fails is let off if it also fails without nearwire."""
    mpi, running = mpis.get(name), jobs.folder / "running"
    program = [mpi.python, "-B", _RANK, installer.mpi4py_tests()]
    let_off = []
    if name == "openmpi4" and any(it.startswith("test_rma") for it in patterns):
        # mpi4py skips these tests unless one rank alone can make a window. That takes osc pt2pt,
        # which Debian turns off, and which refuses MPI_THREAD_MULTIPLE.
        allowed = {"OMPI_MCA_osc": "^ucx", "MPI4PY_RC_THREAD_LEVEL": "serialized"}
        mpi = replace(mpi, environment=mpi.environment | allowed)
    while True:
        ended = jobs.over_nearwire(mpi, route, ranks, *program, *patterns, *let_off)
        if ended.status == 0 or not running.exists():
            break
        test = running.read_text()
        running.unlink()
        stock = jobs.stock(mpi, ranks, *program, test)
        fails_too = stock.status != 0 and running.exists()
        ended.expect(
            fails_too, f"{test} ended with status {ended.status}, but not on the stock MPI"
        )
        running.unlink()
        let_off.append(f"-{test}")

    passed = re.search(r"([1-9]\d*) tests passed", ended.succeeded().stdout)
    ended.expect(passed, "no test ran")
    # Each test starts with a barrier.
    carried = ended.carried(ranks, int(passed[1]))
    others = "".join(f"; {it[1:]} fails on the stock MPI too" for it in let_off)
    return f"{passed[0]}, {carried}{others}"


def mpi4py_on_gpu(name, route, ranks, patterns, jobs):
    """With buffers on the simulated GPU, which no stock MPI could take."""
    mpi, running = mpis.get(name), jobs.folder / "running"
    program = [mpi.python, "-B", _RANK, installer.mpi4py_tests(), *patterns]
    ended = skip_without_simulator(jobs.over_nearwire(mpi, route, ranks, *program, ARRAYS="sim"))
    ended.expect(not running.exists(), running.exists() and f"{running.read_text()} failed")
    passed = re.search(r"([1-9]\d*) tests passed", ended.succeeded().stdout)
    ended.expect(passed, "no test ran")
    return f"{passed[0]}, {ended.layered(ranks, {'in-groups': int(passed[1])})}"


def netpipe(name, route, longest, jobs):
    mpi = mpis.get(name)
    program = installer.debian("/usr/bin/NPopenmpi", "netpipe-openmpi")
    options = ["-i", "-n", 20, "-u", longest]
    ended = jobs.over_nearwire(mpi, route, 2, *mpi.in_place_of_its_own(), program, *options)
    carried = ended.carried(2, 500)
    sizes = re.findall(r"(\d+) bytes +\d+ times -->  Integrity check (\w+)", ended.warnings())
    ended.expect(sizes and all(verdict == "passed" for _, verdict in sizes), "wrong data")
    ended.expect(int(sizes[-1][0]) > longest // 2, "it stopped early")
    return f"{len(sizes)} sizes, {carried}"


def imb(name, ranks, jobs):
    mpi, program = mpis.get(name), mpis.get("intel").python.with_name("IMB-MPI1")
    options = ["-npmin", ranks, "-iter", 20, "-time", 2, "-msglog", "0:22"]
    ended = jobs.over_nearwire(mpi, "ofi", ranks, *mpi.in_place_of_its_own(), program, *options)
    carried = ended.carried(ranks, 1000)
    ended.expect("All processes entering MPI_Finalize" in ended.stdout, "it stopped early")
    return f"{ended.stdout.count('# Benchmarking')} benchmarks, {carried}"


def lammps(name, route, jobs):
    mpi = mpis.get(name)
    melt = installer.debian("/usr/share/lammps/examples/melt/in.melt", "lammps-examples")
    program = [*mpi.in_place_of_its_own(), installer.debian("/usr/bin/lmp", "lammps"), "-in", melt]

    def thermodynamics(ended):
        table = re.search(r"^ *Step .*?^ *250 .*?$", ended.succeeded().stdout, re.M | re.S)
        ended.expect(table and "on 4 procs for 250 steps" in ended.stdout, "it stopped early")
        return table[0]

    ended = jobs.over_nearwire(mpi, route, 4, *program)
    carried, stock = ended.carried(4, 1000), thermodynamics(jobs.stock(mpi, 4, *program))
    ended.expect(thermodynamics(ended) == stock, f"the stock MPI gives\n{stock}")
    return f"the stock result, {carried}"


def two_hosts(name, jobs):
    installer.debian("/usr/bin/mpicc.openmpi", "libopenmpi-dev")
    installer.debian("/bin/ip", "iproute2")
    prefix = Path(mpis.get(name).launcher[0]).parents[1]
    ended = jobs.run(_BTL_SCRIPTS / "test-two-hosts", jobs.nearwire, prefix)
    if ended.status == 77:
        raise Skip(ended.stderr.strip())
    return ended.succeeded().stdout.strip()


def layouts(version, jobs):
    installer.debian("/usr/bin/mpicc.openmpi", "libopenmpi-dev")
    ended = jobs.run(_BTL_SCRIPTS / "check-layouts", version, CARGO_TARGET_DIR=installer.TARGET)
    return ended.succeeded().stdout.strip()


def btl_tests(jobs):
    """The BTL's own, of which those with simulated device buffers need Open MPI 5."""
    chosen = [f"--manifest-path={installer.ROOT}/Cargo.toml"]
    chosen += ["--package=nearwire-openmpi", "--features=sim", "--test=openmpi"]
    # `cargo test` builds no cdylib.
    jobs.run("cargo", "build", "--lib", *chosen, CARGO_TARGET_DIR=installer.TARGET).succeeded()
    command = ["cargo", "test", *chosen, "--", "--ignored"]
    places = {
        "NEARWIRE_TEST_OPENMPI": installer.conda("openmpi"),
        "CARGO_TARGET_DIR": installer.TARGET,
    }
    ended = jobs.run(*command, **places).succeeded()
    passed = re.search(r"[1-9]\d* passed", ended.stdout)
    ended.expect(passed, "no test ran")
    return passed[0]
