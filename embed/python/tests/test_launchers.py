"""Every way of starting ranks, and the examples of the manual."""

import contextlib
import importlib.util
import itertools
import multiprocessing
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from launchers import MPIS, installed, launch, launcher, output, start
from ranks import DEADLINE, LONG, die, pattern, run, same
from views import STENCIL

import nearwire

MANUAL = Path(__file__).parents[3] / "docs" / "python.md"
EXAMPLES = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
RING = """
import os, nearwire
with nearwire.join() as ep:
    ep.send(bytes([ep.rank]), (ep.rank + 1) % ep.size)
    status = ep.recv(out := bytearray(1))
    os.write(1, f"{ep.rank} of {ep.size} got {out[0]} from {status.source}\\n".encode())
"""
LAUNCHERS = ["nearwire", "openmpi", "hydra", "torchrun"]
# Open MPI refuses to run inside itself.
NESTED = [pair for pair in itertools.product(LAUNCHERS, repeat=2) if pair != ("openmpi",) * 2]
IN_PID_NAMESPACE = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child"]
# Each job must have joined while all the others have, and only hears from its own ranks.
SIDE_BY_SIDE = """
import glob, os, sys, time, uuid, nearwire
def take_part(label, processes):
    with nearwire.join() as ep:
        ep.send(label.encode(), (ep.rank + 1) % ep.size)
        status = ep.recv(out := bytearray(20))
        open(f"joined-{uuid.uuid4()}", "x").close()
        end = time.monotonic() + 20
        while len(glob.glob("joined-*")) < processes:
            assert time.monotonic() < end, "the other jobs have not joined"
            time.sleep(0.01)
        os.write(1, f"{label}{ep.rank}/{ep.size} got {out[:status.nbytes].decode()}\\n".encode())
"""


def rings(size, jobs=1):
    lines = [f"{at} of {size} got {(at - 1) % size} from {(at - 1) % size}" for at in range(size)]
    return sorted(lines * jobs)


def pairs(labels):
    return [f"{label}{rank}/2 got {label}" for label in labels for rank in (0, 1)]


def lines_of(*outputs):
    return sorted("".join(outputs).splitlines())


@pytest.mark.parametrize("name", LAUNCHERS)
def test_a_launcher_gives_each_rank_its_place(name, tmp_path):
    assert lines_of(launch([*launcher(name, 3), sys.executable], RING, tmp_path)) == rings(3)


@pytest.mark.parametrize(("outer", "inner"), NESTED)
def test_the_innermost_launcher_gives_the_ranks(outer, inner, tmp_path):
    wrapper = ["sh", "-c", '"$@"; exit', "sh"]
    command = [*launcher(outer, 2), *launcher(inner, 3), *wrapper, sys.executable]
    assert lines_of(launch(command, RING, tmp_path)) == rings(3, jobs=2)


def test_a_launcher_inside_another_inside_its_own_kind(tmp_path):
    command = [*launcher("hydra", 1), *launcher("nearwire", 2), *launcher("hydra", 1)]
    assert lines_of(launch([*command, sys.executable], RING, tmp_path)) == rings(1, jobs=2)


@pytest.mark.parametrize("logs", [[], ["--log-dir=/dev/null"]])
def test_torchrun_with_a_virtual_local_rank(logs, tmp_path):
    command = launcher("torchrun", 3, "--virtual-local-rank", *logs)
    assert lines_of(launch([*command, sys.executable], RING, tmp_path)) == rings(3)


@pytest.mark.parametrize("proc", [[], ["--mount-proc"]])
def test_hydra_jobs_in_pid_namespaces_never_meet(proc, tmp_path):
    (tmp_path / "program.py").write_text(f"{SIDE_BY_SIDE}take_part(sys.argv[1], 4)")
    command = [*launcher("hydra", 2), *IN_PID_NAMESPACE, *proc, sys.executable]
    jobs = [start(command, tmp_path, label) for label in "ab"]
    assert lines_of(*map(output, jobs)) == pairs("ab")


SPAWNING = """
from mpi4py import MPI
if len(sys.argv) > 1:
    take_part(sys.argv[1], 6)
    MPI.Comm.Get_parent().Disconnect()
else:
    spawns = [MPI.COMM_WORLD.Spawn(sys.executable, [__file__, label], 2) for label in "bc"]
    take_part("a", 6)
    for spawn in spawns:
        spawn.Disconnect()
"""


def test_each_spawn_under_hydra_is_a_job_of_its_own(tmp_path):
    python = installed(MPIS / "mpich/bin/python")
    command = [*launcher("hydra", 2), "env", "UCX_TLS=self,sm", python]
    assert lines_of(launch(command, SIDE_BY_SIDE + SPAWNING, tmp_path)) == pairs("abc")


def test_with_no_launcher_it_is_a_job_of_one(tmp_path):
    assert lines_of(launch([sys.executable], RING, tmp_path)) == rings(1)


def test_a_lone_process_is_a_job_of_one_after_mpi_init_too(tmp_path):
    command = ["env", "MPI4PY_LIBMPI=libmpi.so.40", "OMPI_MCA_pml=ob1", "OMPI_MCA_btl=self"]
    command += ["OMPI_MCA_oob_tcp_if_include=lo", "OMPI_MCA_plm_rsh_agent=false"]
    command += [installed(MPIS / "mpi4py/bin/python")]
    assert lines_of(launch(command, f"from mpi4py import MPI{RING}", tmp_path)) == rings(1)


ABORTING = """
import os, resource, time, nearwire
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
ep = nearwire.join()
print("from", ep.rank)
ep.barrier()
os.abort() if ep.rank == 0 else time.sleep(60)
"""


@pytest.mark.parametrize("ends", [os.openpty, os.pipe])
def test_what_ranks_printed_shows_when_one_aborts(ends, tmp_path):
    (tmp_path / "program.py").write_text(ABORTING)
    ours, theirs = ends()
    job = start([*launcher("nearwire", 2), sys.executable], tmp_path, stdout=theirs)
    os.close(theirs)
    assert "rank 0 was killed by SIGABRT" in job.communicate()[1]
    shown = b""
    # A terminal ends with an error.
    with open(ours, "rb", buffering=0) as screen, contextlib.suppress(OSError):
        while more := screen.read(100):
            shown += more
    assert lines_of(shown.decode()) == ["from 0", "from 1"]


def test_computed_numbers_are_settings():
    with nearwire.open(join_timeout=10 / 3, spin=1e-5, unexpected_limit="1.3G") as ep:
        ep.send(b"x", 0)
        assert ep.recv(bytearray(1)).nbytes == 1
    with pytest.raises(ValueError, match='SPIN="-1e-05" is not a time'):
        nearwire.open(spin=-1e-5)


def swap(ep):
    request = ep.isend_array(pattern(LONG, ep.rank), 1 - ep.rank)
    same(ep.recv_array(), pattern(LONG, 1 - ep.rank))
    request.wait()


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing(method):
    run(swap, swap, start=method)


def worker(address, seed):
    ep = nearwire.open()
    server = ep.connect(address)
    ep.send_array(pattern(LONG, seed), server, tag=seed)
    same(ep.recv_array(server), np.array(seed))
    ep.send(b"", server)
    die()


def test_workers_come_die_and_return(ep):
    assert re.fullmatch("[0-9a-f]+", ep.address)
    peers = set()
    for seed, how in enumerate(["fork", "spawn", "fork"]):
        process = multiprocessing.get_context(how).Process(target=worker, args=(ep.address, seed))
        process.start()
        try:
            got, status = ep.recv_array(timeout=DEADLINE, with_status=True)
            same(got, pattern(LONG, seed))
            assert ep.peers() == [status.source]
            ep.send_array(np.array(seed), status.source)
            ep.recv(bytearray(), status.source, timeout=DEADLINE)
            with pytest.raises(nearwire.PeerLost):
                ep.recv(bytearray(), status.source, timeout=DEADLINE)
            peers.add(status.source)
        finally:
            process.kill()
            process.join()
    assert len(peers) == 3


def test_disconnecting_fails_both_sides(ep):
    with nearwire.open() as other:
        peer = ep.connect(other.address)
        request = other.irecv(bytearray(), other.connect(ep.address))
        ep.disconnect(peer)
        with pytest.raises(nearwire.PeerLost):
            request.wait(DEADLINE)
    with pytest.raises(nearwire.PeerLost):
        nearwire.open().connect(other.address)


@pytest.mark.parametrize(("ranks", "blocks"), [(3, "1 x 1 x 3"), (8, "2 x 2 x 2")])
def test_the_stencil(ranks, blocks, tmp_path):
    printed = launch([*launcher("nearwire", ranks), sys.executable], STENCIL.read_text(), tmp_path)
    assert printed.startswith(f"{blocks} blocks agree")


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_manual(example, tmp_path):
    if "import torch" in example and importlib.util.find_spec("torch") is None:
        pytest.skip("PyTorch is not installed")
    if "import cupy" in example and not os.path.exists("/dev/nvidiactl"):
        pytest.skip("needs an NVIDIA GPU")
    ranks = ["nearwire", "run", "-n", "2"] if "nearwire.join()" in example else []
    printed = launch([*ranks, sys.executable], example, tmp_path)
    assert printed.splitlines() == re.findall(r"print\(.*  # (.*)", example) != []
