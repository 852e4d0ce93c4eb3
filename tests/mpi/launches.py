"""What `nearwire mpi` promises of a launch, checked on real MPIs."""

import shutil

import install
import mpis

_RING = """
from mpi4py import MPI
world = MPI.COMM_WORLD
right, left = (world.rank + 1) % world.size, (world.rank - 1) % world.size
for step in range(100):
    sent = bytes([world.rank, step]) * step**2
    assert world.sendrecv(sent, right, source=left) == bytes([left, step]) * step**2
"""


def _ring(mpi):
    return [mpi.python, "-m", "mpi4py", "-c", _RING]


def _quietly_carried(ended):
    carried = ended.carried(2, 100)
    ended.expect(not ended.stdout and not ended.warnings(), "it printed more than the counters")
    return carried


def plain(name, route, jobs):
    mpi = mpis.get(name)
    return _quietly_carried(jobs.over_nearwire(mpi, route, 2, *_ring(mpi)))


def printed(name, route, jobs):
    """A job script takes the settings, twice over, and starts the launcher itself."""
    mpi = mpis.get(name)
    take = f'eval "$("$0" mpi --via {route} --print -- "$1")"'
    script = ["sh", "-c", f'{take}; {take}; exec "$@"', jobs.nearwire]
    return _quietly_carried(
        jobs.run(*script, *mpi.launcher, "-n", 2, *_ring(mpi), **mpi.environment)
    )


def users_settings(name, jobs):
    """Left as they are, each of these would keep nearwire out."""
    mpi = mpis.get(name)
    options = ["--mca", "btl", "self,tcp", "-x", "PATH"]
    ended = jobs.over_nearwire(mpi, "btl", 2, *options, *_ring(mpi), OMPI_MCA_pml="ucx")
    said = 'nearwire: OMPI_MCA_pml is "ucx" in the environment; this job uses "ob1"\n'
    return ended.expect(ended.warnings() == said, "it did not name the conflict").carried(2, 100)


def other_launcher(jobs):
    """Under a launcher such as srun, only the program shows the MPI."""
    mpi = mpis.get("openmpi4")
    launcher = jobs.folder / "launch"
    launcher.write_text(f'#!/bin/sh\nexec {" ".join(mpi.launcher)} -n 2 "$@"\n')
    launcher.chmod(0o755)
    program = [install.debian("/usr/bin/NPopenmpi", "netpipe-openmpi"), "-i", "-n", 20, "-u", 64]
    ended = jobs.run(jobs.nearwire, "mpi", "--", launcher, *program, **mpi.environment)
    return ended.carried(2, 100)


def broken_plugin(name, route, jobs):
    """The MPI must not go on over its own shared memory."""
    mpi, command = mpis.get(name), shutil.copy(jobs.nearwire, jobs.folder)
    for plugin in ("libnearwire_btl.so", "libnearwire_fi.so"):
        (jobs.folder / plugin).write_text("no library")
    # One rank, since Open MPI 5's launcher can hang when several fail in MPI_Init.
    start = "print('starting', flush=True); from mpi4py import MPI; print('started')"
    launch = [*mpi.launcher, "-n", 1, mpi.python, "-c", start]
    ended = jobs.run(command, "mpi", "--via", route, "--", *launch, **mpi.environment)
    ended.expect("starting" in ended.stdout, "the rank did not start")
    ended.expect(ended.status != 0 and "started" not in ended.stdout, "it ran without nearwire")


def refused(name, route, cause, jobs):
    ended = jobs.over_nearwire(mpis.get(name), route, 2, "echo", "started")
    ended.expect(ended.status == 1 and not ended.stdout and cause in ended.stderr, "not refused")
    return cause
