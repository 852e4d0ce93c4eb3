"""Runs contestants, which may do anything."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

_TERM_GRACE_SECONDS = 2


@dataclass(frozen=True)
class Ended:
    """How a contestant ended. The status is None if it passed its deadline."""

    status: int | None
    output: str
    errors: str


def run(command: Sequence[str], environment: Mapping[str, str], seconds: float) -> Ended:
    """Runs a contestant, and ends it and its descendants at the deadline."""
    # Files, since a stray rank could hold a pipe open for ever.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                env={**os.environ, **environment},
                start_new_session=True,
            )
        except OSError as error:
            return Ended(127, "", str(error))
        try:
            status = child.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            _end(child)
        output.seek(0)
        errors.seek(0)
        return Ended(status, *(file.read().decode(errors="replace") for file in (output, errors)))


def _end(child: "subprocess.Popen[bytes]") -> None:
    family = _family(child.pid)
    child.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(_TERM_GRACE_SECONDS)
    for pid in family | _family(child.pid):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(_TERM_GRACE_SECONDS)


def _family(leader: int) -> set[int]:
    """A session and its descendants, since MPI launchers move ranks out of their group."""
    parents: dict[int, int] = {}
    family: set[int] = set()
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError):
            stat = Path("/proc", name, "stat").read_bytes()
            _, parent, _, session, *_ = stat.rpartition(b")")[2].split()
            parents[int(name)] = int(parent)
            if int(session) == leader:
                family.add(int(name))
    while children := {pid for pid, parent in parents.items() if parent in family} - family:
        family |= children
    return family
