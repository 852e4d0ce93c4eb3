"""MPS, the rows on a stream, and the shrinking of NCCL, all with no GPU."""

import contextlib
import io
import os
import struct
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from comparison import contestants, fatbin
from comparison.contestants import Contestant
from comparison.measure import Race
from comparison.mps import Mps
from comparison.results import US, WITHOUT_MPS, Cell, Result
from comparison.rows import SUITES, select

CONTROL = """#!/bin/sh
cd "$CUDA_MPS_PIPE_DIRECTORY"; if [ "$1" = -d ]; then touch up; else rm up; fi
"""
# It takes 1 us under the daemon and 9 us otherwise.
CLIENT = """cd "$CUDA_MPS_PIPE_DIRECTORY"; time=9; echo $1 >>launches
    if [ -e up ]; then time=1; yes NEW CLIENT | head -n $CLIENTS >>control.log; fi
    printf '%s %s (us):' $0 $1; shift; for n; do printf ' %s=%s.0' $n $time; done"""


def race(name: str, rows: str, clients: int = 2) -> tuple[list[Result], list[str]]:
    """The results, and the mode of each launch."""
    results = [Result(row) for row in select(SUITES["gpu"], [rows])]
    runs = (contestants.nearwire(Path()) if name == US else contestants.ucx(Path(), True)).runs
    runner = Contestant(name, lambda ranks: ["sh", "-c", CLIENT], {"CLIENTS": str(clients)}, runs)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        control = Path(folder, "nvidia-cuda-mps-control")
        control.write_text(CONTROL)
        control.chmod(0o755)
        with mock.patch.dict(os.environ, PATH=f"{folder}:{os.environ['PATH']}"):
            Race(results, [runner], None, 60, mps=Mps(Path(folder))).run(2)
        return results, Path(folder, "launches").read_text().split()


class UnderMps(unittest.TestCase):
    def test_the_daemon_is_up_for_its_rows_alone(self) -> None:
        results, _ = race("ucx", "graph-halo:8")
        self.assertEqual([r.cells["ucx"] for r in results], [Cell([9, 9]), Cell([1, 1])])

    def test_a_rank_that_went_without_is_found_out(self) -> None:
        results, _ = race("ucx", "graph-halo:8", clients=1)
        self.assertEqual([r.cells["ucx"].failure for r in results], [None, "no MPS"])

    def test_one_launch_of_an_mpi_serves_every_halo(self) -> None:
        results, launches = race("ucx", "halos:mps:n2")
        self.assertEqual(([r.median("ucx") for r in results], launches), ([1] * 9, ["halo"] * 2))

    def test_a_column_is_held_to_its_own_time_without(self) -> None:
        (_, result), _ = race(US, "column:4k:direct")
        self.assertEqual((result.best_peer, result.ratio), (WITHOUT_MPS, 9))


class Shrinking(unittest.TestCase):
    def test_only_the_code_of_other_architectures_goes(self) -> None:
        def container(*images: tuple[int, bytes]) -> bytes:
            body = b"".join(struct.pack("<4xIQ12xI", 32, len(c), a) + c for a, c in images)
            return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body + bytes(8)

        whole = container((80, b"old"), (90, b"kept")) * 2
        shrunk = container((80, bytes(3)), (90, b"kept")) * 2
        self.assertEqual(fatbin.blank_others(bytearray(whole), 90), shrunk)
