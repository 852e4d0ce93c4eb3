"""Every way of starting ranks, and the examples of the manual."""

import importlib.util
import multiprocessing
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ranks import DEADLINE, LONG, die, pattern, run, same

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


def launch(command, program, folder):
    if shutil.which(command[0]) is None:
        pytest.skip(f"{command[0]} is not installed")
    (folder / "program.py").write_text(program)
    # `timeout` asks the launcher to end its ranks, which killing it would leave behind.
    command = ["timeout", "-k5", str(3 * DEADLINE), *command, folder / "program.py"]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    return done.stdout


LAUNCHERS = {
    "nearwire run": ["nearwire", "run", "-n", "3", sys.executable],
    "mpirun": ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", "3"]
    + ["--mca", "oob_tcp_if_include", "lo", sys.executable],
    "torchrun": [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    + ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"],
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_launcher_gives_each_rank_its_place(launcher, tmp_path):
    if launcher == "torchrun" and importlib.util.find_spec("torch") is None:
        pytest.skip("PyTorch is not installed")
    lines = launch(LAUNCHERS[launcher], RING, tmp_path).splitlines()
    assert sorted(lines) == [f"{at} of 3 got {(at - 1) % 3} from {(at - 1) % 3}" for at in range(3)]


def swap(ep):
    request = ep.isend_array(pattern(LONG, ep.rank), 1 - ep.rank)
    same(ep.recv_array(), pattern(LONG, 1 - ep.rank))
    request.wait()


@pytest.mark.parametrize("start", ["fork", "spawn", "forkserver"])
def test_multiprocessing(start):
    run(swap, swap, start=start)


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
    for seed, start in enumerate(["fork", "spawn", "fork"]):
        process = multiprocessing.get_context(start).Process(target=worker, args=(ep.address, seed))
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


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_manual(example, tmp_path):
    if "import torch" in example and importlib.util.find_spec("torch") is None:
        pytest.skip("PyTorch is not installed")
    ranks = ["nearwire", "run", "-n", "2"] if "nearwire.join()" in example else []
    printed = launch([*ranks, sys.executable], example, tmp_path)
    assert printed.splitlines() == re.findall(r"print\(.*  # (.*)", example) != []
