"""Races between shell scripts that misbehave."""

import contextlib
import io
import itertools
import tempfile
import time
import unittest
from pathlib import Path

from comparison import machine
from comparison.contestants import Contestant
from comparison.measure import OutOfTime, Race, settle
from comparison.process import Ended
from comparison.results import Cell, Result
from comparison.rows import FAR, NEAR, SUITES, Case, Row, in_each_state, select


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


class StateOfTheCores(unittest.TestCase):
    def test_a_sample_counts_only_for_the_state_on_both_sides_of_it(self) -> None:
        states = [NEAR, NEAR, NEAR, FAR, FAR, FAR, FAR, NEAR, None, None]
        results = [Result(row) for row in in_each_state([Row(Case("host", "lat"), 8, 3)])]
        launches = itertools.count(1)

        def launcher(ranks: int) -> list[str]:
            return ["sh", "-c", f"echo 'host lat (us): 8={next(launches)}.0'"]

        peer = Contestant("peer", launcher)
        race = Race(results, [peer], None, 60, cores=iter(states).__next__)
        with contextlib.redirect_stderr(io.StringIO()):
            race.run(3)
        self.assertEqual(
            [(r.row.cores, r.row.target, r.cells["peer"].samples) for r in results],
            [(NEAR, 3, [1]), (FAR, 1, [2])],
        )
        self.assertEqual(race.dropped, 3)

    def test_filling_waits_for_the_state_that_has_too_few_samples(self) -> None:
        states = itertools.chain([FAR] * 10, itertools.repeat(NEAR))
        results = [Result(row) for row in in_each_state([Row(Case("host", "lat"), 8, 3)])]
        peer = Contestant("peer", lambda ranks: ["sh", "-c", "echo 'host lat (us): 8=1.0'"])
        race = Race(results, [peer], None, 60, cores=states.__next__)
        with contextlib.redirect_stderr(io.StringIO()):
            race.run(4)
            race.fill(600)
        self.assertEqual([len(result.cells["peer"].samples) for result in results], [3, 4])

    def test_the_flag_tells_the_state(self) -> None:
        for crossing, state in ("0.068", NEAR), ("0.250", FAR), ("7.000", None), ("", None):
            with tempfile.TemporaryDirectory() as folder:
                floor = Path(folder, "floor")
                floor.write_text(f"#!/bin/sh\necho 'flag: 8={crossing}'\n")
                floor.chmod(0o755)
                self.assertEqual(machine.state_of_cores(floor), state)


class Routes(unittest.TestCase):
    def settled(self, *sent: int, status: int = 0) -> dict[int, float | str]:
        errors = "".join(f"nearwire: rank 0 sent {count} messages; received 0\n" for count in sent)
        ended = Ended(status, "host lat (us): 8=0.200 16=0.300", errors)
        return settle(ended, Case("host", "lat", via="btl"), [8, 16])

    def test_times_count_once_every_rank_has_sent_through_nearwire(self) -> None:
        self.assertEqual(self.settled(9000, 9000), {8: 0.2, 16: 0.3})

    def test_an_idle_or_absent_plug_in_is_found_out(self) -> None:
        for sent in [(), (9000,), (9000, 3)]:
            self.assertEqual(self.settled(*sent), {8: "not carried", 16: "not carried"})
        self.assertEqual(self.settled(status=1), {8: "failed", 16: "failed"})


class Scale(unittest.TestCase):
    def test_growth_is_judged_and_a_missing_line_fails(self) -> None:
        results = [Result(row) for row in select(SUITES["host"], ["10000", "scale:256"])]
        lines = """scale memory (KiB): 256=2049.0
scale pair (us): 2=0.300 256=0.320
scale posted (ns): 10=50.0 10000=101.0
scale unexpected (ns): 10=60.0 10000=119.0"""
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
            program = Path(folder, "scale")
            program.write_text(f"#!/bin/sh\necho '{lines}'\n")
            program.chmod(0o755)
            Race(results, [], None, 60, scale=program).run(1)
        self.assertEqual(
            {result.row.case.mode: result.verdict for result in results},
            {
                "memory": "missed",
                "pair": "reached",
                "poll": "missed",
                "waiting": "missed",
                "posted": "missed",
                "unexpected": "reached",
            },
        )
