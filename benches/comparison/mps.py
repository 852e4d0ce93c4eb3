"""A private MPS daemon, which changes no setting of the card."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Mps:
    """A launch with this `environment` uses MPS while the daemon is `running`, and never else."""

    folder: Path

    @property
    def environment(self) -> dict[str, str]:
        names = "CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"
        return dict.fromkeys(names, str(self.folder))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._control("-d")
        try:
            yield
        finally:
            self._control(said=b"quit\n")

    def clients(self) -> int:
        """How many have come so far. One that finds no daemon goes without, and says nothing."""
        log = self.folder / "control.log"
        return log.read_bytes().count(b"NEW CLIENT") if log.exists() else 0

    def _control(self, *options: str, said: bytes = b"") -> None:
        # A failure shows in `clients`, and costs only the rows that need MPS.
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(
                ["nvidia-cuda-mps-control", *options],
                input=said,
                stdout=subprocess.DEVNULL,
                env=os.environ | self.environment,
                timeout=30,
            )
