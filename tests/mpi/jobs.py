"""Starts jobs under a time limit, and checks that nearwire carried their traffic."""

import os
import re
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

_STATS = re.compile(r"nearwire: rank (\d+) sent (\d+) messages[^;\n]*; received (\d+).*\n")
_LAYER = re.compile(r"nearwire: rank (\d+) MPI layer: (.*)\n")
_SETTINGS = ("NEARWIRE_", "OMPI_MCA_", "PMIX_MCA_", "FI_", "I_MPI_", "MPIR_CVAR_")


class Failure(Exception):
    pass


class Skip(Exception):
    pass


@dataclass(frozen=True)
class Ended:
    status: int
    stdout: str
    stderr: str

    def expect(self, condition, otherwise):
        if not condition:
            raise Failure(f"{otherwise}\n{self.stdout[-1500:]}\n{self.stderr[-3000:]}")
        return self

    def succeeded(self):
        timed_out = ", at its time limit" if self.status in (124, 137, -9) else ""
        return self.expect(self.status == 0, f"it ended with status {self.status}{timed_out}")

    def counts(self) -> tuple[Counter[int], Counter[int]]:
        """By rank, the messages that nearwire sent and those that it received."""
        sent, received = Counter(), Counter()
        for rank, out, back in _STATS.findall(self.stderr):
            sent[int(rank)] += int(out)
            received[int(rank)] += int(back)
        return sent, received

    def layer(self, rank: int) -> Counter[str]:
        """What the MPI layer counted on a rank."""
        lines = " ".join(line for it, line in _LAYER.findall(self.stderr) if int(it) == rank)
        return Counter({name: int(it) for name, it in re.findall(r"(\S+)=(\d+)", lines)})

    def layered(self, ranks: int, least: dict[str, int]) -> str:
        for rank in range(ranks):
            counted = self.succeeded().layer(rank)
            self.expect(counted >= Counter(least), f"rank {rank} counted {counted}, of {least}")
        return " ".join(f"{name}={count}" for name, count in (+self.layer(0)).items())

    def carried(self, ranks, at_least):
        """Starting and ending a job takes a few messages, so the least is well above that."""
        sent, received = self.succeeded().counts()
        for rank in range(ranks):
            counts = f"rank {rank} sent {sent[rank]} and received {received[rank]} by nearwire"
            least = at_least - self.layer(rank)["in-groups"]
            self.expect(min(sent[rank], received[rank]) >= max(least, 1), f"{counts}, of {least}")
        return f"{sent.total()} messages, {self.layer(0)['in-groups']} collectives"

    def warnings(self):
        return _LAYER.sub("", _STATS.sub("", self.stderr))


@dataclass(frozen=True)
class Jobs:
    """`folder` is the working directory, and empty at the start of each case."""

    nearwire: Path
    folder: Path
    seconds: int

    def over_nearwire(self, mpi, route, ranks, *words, **variables):
        via = ["--via", route] if route else []
        launch = [*mpi.launcher, "-n", ranks, *words]
        return self.run(self.nearwire, "mpi", *via, "--", *launch, **mpi.environment | variables)

    def stock(self, mpi, ranks, *words):
        return self.run(*mpi.launcher, "-n", ranks, *words, **mpi.environment | mpi.stock)

    def run(self, *command, **variables):
        kept = {name: it for name, it in os.environ.items() if not name.startswith(_SETTINGS)}
        environment = kept | {"NEARWIRE_STATS": "1", "TMPDIR": str(self.folder)} | variables
        # Files, since a rank that outlives its launcher would hold a pipe open.
        paths = self.folder / "stdout", self.folder / "stderr"
        with paths[0].open("w") as stdout, paths[1].open("w") as stderr:
            status = subprocess.call(
                ["timeout", "-k", "5", str(self.seconds), *map(str, command)],
                cwd=self.folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )
        return Ended(status, *(path.read_text(errors="replace") for path in paths))
