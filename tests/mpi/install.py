"""Installs each thing on first use, into target/mpi unless it is one of Debian's packages."""

import os
import shutil
import subprocess
import sys
import tarfile
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR") or ROOT / "target").resolve()
FOLDER = (TARGET / "mpi").resolve()
MPI4PY = "mpi4py==4.1.2"


class SetupError(Exception):
    pass


def check(*command):
    try:
        ended = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    except OSError as error:
        raise SetupError(f"cannot run {command[0]}: {error}") from None
    if ended.returncode:
        raise SetupError(f"{' '.join(map(str, command))} failed:\n{ended.stdout}{ended.stderr}")
    return ended.stdout


def nearwire(dev):
    """Builds the command, and the plug-ins beside it."""
    print("building nearwire", file=sys.stderr)
    if dev:
        # With a test among the targets, these are the very units that scripts/test has built.
        what = ["--workspace", "--all-features"]
        what += ["--lib", "--bin=nearwire", "--test=mpi"]
    else:
        what = [
            "--release",
            *(f"--package=nearwire-{it}" for it in ("cli", "libfabric", "openmpi")),
        ]
    check("cargo", "build", f"--manifest-path={ROOT}/Cargo.toml", f"--target-dir={TARGET}", *what)
    return TARGET / ("debug" if dev else "release") / "nearwire"


def debian(file, *packages):
    """A file, and the packages that bring it."""
    if not Path(file).exists():
        print(f"installing {' '.join(packages)}", file=sys.stderr)
        apt = [] if os.geteuid() == 0 else ["sudo"]
        apt += ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        apt += ["-o", "DPkg::Lock::Timeout=300"]
        check(*apt, "update")
        check(*apt, "install", "-y", "--no-install-recommends", *packages)
    return Path(file)


def conda_open_mpi():
    """The one that benches/compare uses."""
    sys.path.append(str(ROOT / "benches"))
    from comparison import install, process

    try:
        return install.open_mpi().resolve()
    except process.SetupError as error:
        raise SetupError(error) from None


def environment(name, *wheels):
    """A virtual environment with mpi4py and these wheels."""

    def fill(prefix):
        check(sys.executable, "-m", "venv", "--without-pip", prefix)
        python = f"--python={prefix}/bin/python"
        check(*_pip(), python, "install", "--no-compile", "--only-binary=:all:", MPI4PY, *wheels)

    return _once(name, " ".join([MPI4PY, *wheels]), fill)


def mpi4py_tests():
    """They are only in the source package."""

    def fill(folder):
        check(*_pip(), "download", "--no-deps", "--no-binary=mpi4py", "--dest", folder, MPI4PY)
        with tarfile.open(next(folder.glob("*.tar.gz"))) as source:
            for member in source:
                path = Path(member.name)
                if member.isfile() and path.parts[1:-1] == ("test",):
                    (folder / path.name).write_bytes(source.extractfile(member).read())

    return _once("mpi4py-tests", f"the tests of {MPI4PY}", fill)


@cache
def _pip():
    """Debian's Python has no pip of its own, but a virtual environment does."""
    tools = TARGET / "python-tools"
    if not (tools / "bin/pip").exists():
        tools = _once("pip", "pip", lambda prefix: check(sys.executable, "-m", "venv", prefix))
    return [tools / "bin/python", "-m", "pip", "--quiet", "--disable-pip-version-check"]


def _once(name, wanted, fill):
    folder = FOLDER / name
    stamp = folder / "installed.txt"
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"installing {wanted}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        fill(folder)
        stamp.write_text(wanted)
    return folder
