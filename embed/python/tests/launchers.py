"""Starts programs under real launchers, with no traffic beyond loopback."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import DEADLINE

ROOT = Path(__file__).parents[3]
# `scripts/prepare peers` installs these.
MPIS = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "mpi"
# Two of Open MPI's launchers that start at once race to make one folder.
OWN_TMPDIR = ["sh", "-c", 'TMPDIR=$(mktemp -d) exec "$@"', "sh"]


def installed(program):
    return shutil.which(program) or pytest.skip(f"{program} is not installed")


def launcher(name, ranks, *options):
    """The words before a program."""
    match name:
        case "nearwire":
            words = ["nearwire", "run", "-n", ranks]
        case "openmpi":
            words = [*OWN_TMPDIR, installed("mpirun.openmpi"), "--allow-run-as-root"]
            words += ["--oversubscribe", "--mca", "oob_tcp_if_include", "lo"]
            words += ["--mca", "plm_rsh_agent", "false", "-n", ranks]
        case "hydra":
            words = [installed(MPIS / "mpich/bin/mpiexec"), "-launcher", "fork"]
            words += ["-hosts", "127.0.0.1", "-localhost", "127.0.0.1", "-n", ranks]
        case "torchrun":
            if importlib.util.find_spec("torch") is None:
                pytest.skip("PyTorch is not installed")
            words = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
            words += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
            words += ["--local-addr=127.0.0.1", "--no-python"]
    return [*map(str, words), *options]


def start(command, folder, *arguments, **streams):
    """Starts `program.py` of that folder."""
    # `timeout` asks the launcher to end its ranks, which killing it would leave behind.
    command = ["timeout", "-k5", str(3 * DEADLINE), *command, folder / "program.py", *arguments]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
    environment = os.environ | {"TMPDIR": str(folder), "NEARWIRE_JOIN_TIMEOUT": str(DEADLINE)}
    environment.pop("PYTHONUNBUFFERED", None)
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, text=True, cwd=folder, env=environment, **streams
    )


def output(process):
    out, err = process.communicate()
    assert process.returncode == 0, out + err
    return out


def launch(command, program, folder):
    (folder / "program.py").write_text(program)
    return output(start(command, folder))
