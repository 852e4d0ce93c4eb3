"""Races between shell scripts that misbehave."""

import contextlib
import io
import time
import unittest

from comparison.contestants import Contestant
from comparison.measure import OutOfTime, Race
from comparison.results import Cell, Result
from comparison.rows import Case, Row


def race(at_size_two: str, deadline: float = 60, budget: float = 600) -> list[Cell]:
    """Two repetitions of sizes 1 to 3, by a peer that runs a command before size 2."""
    script = f"""printf '%s %s (us):' $0 $1; shift
        for n; do if [ $n = 2 ]; then {at_size_two}; fi; printf ' %s=%s.0' $n $n; done"""
    peer = Contestant("peer", lambda ranks: ["sh", "-c", script])
    results = [Result(Row(Case("heap", "lat"), size, 1)) for size in (1, 2, 3)]
    with contextlib.redirect_stderr(io.StringIO()):
        Race(results, [peer], None, deadline, time.monotonic() + budget).run(2)
    return [result.cells["peer"] for result in results]


class Failures(unittest.TestCase):
    def test_a_crash_costs_one_row(self) -> None:
        self.assertEqual(race("exit 3"), [Cell([1, 1]), Cell([], "failed"), Cell([3, 3])])

    def test_wrong_data_is_named(self) -> None:
        self.assertEqual(race("echo WRONG DATA at 2 bytes >&2; exit 1")[1], Cell([], "wrong data"))

    def test_a_hang_is_ended(self) -> None:
        self.assertEqual(
            race("sleep 600", deadline=3), [Cell([1, 1]), Cell([], "hung"), Cell([3, 3])]
        )

    def test_the_budget_ends_the_race(self) -> None:
        with self.assertRaises(OutOfTime):
            race("sleep 600", budget=0.2)
