"""What `nearwire mpi` promises of a launch, checked on real MPIs."""

import shutil

import installer
import mpis
from jobs import Jobs, Skip

_RING = """
from mpi4py import MPI
world = MPI.COMM_WORLD
right, left = (world.rank + 1) % world.size, (world.rank - 1) % world.size
for step in range(100):
    sent = bytes([world.rank, step]) * step**2
    assert world.sendrecv(sent, right, source=left) == bytes([left, step]) * step**2
"""


_WITH_IPV6 = """
ip link set lo up
ip link add near type veth peer name far
ip address add fd00::1/64 dev near nodad
ip link set near up
ip link set far up
exec "$@"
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


def with_ipv6(name: str, jobs: Jobs) -> str:
    """Open MPI 5's TCP BTL cannot pair such an address with itself, and says so."""
    mpi = mpis.get(name)
    installer.debian("/bin/ip", "iproute2")
    inside = ["unshare", "--net", "--map-root-user", "sh", "-ec", _WITH_IPV6, "sh"]
    if (trial := jobs.run(*inside, "true")).status:
        raise Skip(f"cannot make a network namespace with IPv6: {trial.stderr.strip()}")
    variables = {name: it for name, it in mpi.environment.items() if "if_include" not in name}
    launch = [jobs.nearwire, "mpi", "--via", "btl", "--", *mpi.launcher, "-n", 2, *_ring(mpi)]
    return _quietly_carried(jobs.run(*inside, *launch, **variables))


def device_pointers(jobs: Jobs) -> str:
    """MPICH has agreed with the provider to pass them on."""
    mpi = mpis.get("mpich")
    ended = jobs.over_nearwire(mpi, "ofi", 2, *_ring(mpi), MPIR_CVAR_DEBUG_SUMMARY="2")
    ended.expect("MPIDI_OFI_ENABLE_HMEM: 1" in ended.stdout, "MPICH would copy them to the host")
    return ended.carried(2, 100)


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
    program = [installer.debian("/usr/bin/NPopenmpi", "netpipe-openmpi"), "-i", "-n", 20, "-u", 64]
    ended = jobs.run(jobs.nearwire, "mpi", "--", launcher, *program, **mpi.environment)
    return ended.carried(2, 100)


def broken_plugin(name, route, jobs):
    """The MPI must not go on over its own shared memory."""
    mpi, command = mpis.get(name), shutil.copy(jobs.nearwire, jobs.folder)
    for plugin in ("libnearwire_btl.so", "libnearwire_fi.so"):
        (jobs.folder / plugin).write_text("no library")
    shutil.copy(jobs.nearwire.with_name("libnearwire_mpi.so"), jobs.folder)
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
