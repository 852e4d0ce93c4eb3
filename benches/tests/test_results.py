"""Ratios, verdicts and how they are shown."""

import json
import re
import unittest
from xml.etree import ElementTree

from comparison import chart, report
from comparison.results import Cell, Result
from comparison.rows import Case, Row


def result(mode: str, target: float, **medians: float) -> Result:
    cells = {name: Cell([median / 2, median, median * 9]) for name, median in medians.items()}
    return Result(Row(Case("host", mode), 8, target), cells)


class Verdicts(unittest.TestCase):
    def test_the_best_peer_has_the_least_latency(self) -> None:
        row = result("lat", 2, nearwire=1, ucx=2, mpich=3, floor=0.5)
        self.assertEqual((row.best_peer, row.ratio, row.verdict), ("ucx", 2, "reached"))

    def test_the_best_peer_has_the_most_bandwidth(self) -> None:
        row = result("bw", 3, nearwire=8, ucx=2, mpich=4)
        self.assertEqual((row.best_peer, row.ratio, row.verdict), ("mpich", 2, "missed"))

    def test_near_the_floor_counts(self) -> None:
        for ours, floor, verdict in [
            (0.107, 0.068, "reached (floor)"),
            (0.109, 0.068, "missed"),
            (109, 100, "reached (floor)"),
            (111, 100, "missed"),
        ]:
            self.assertEqual(
                result("lat", 2, nearwire=ours, ucx=ours, floor=floor).verdict, verdict
            )

    def test_near_the_floor_does_not_excuse_being_behind(self) -> None:
        self.assertEqual(result("lat", 2, nearwire=0.1, ucx=0.09, floor=0.07).verdict, "missed")

    def test_the_worst_ratio_is_first(self) -> None:
        rows = [result("lat", 1, nearwire=1, ucx=theirs) for theirs in (3, 0.5, 2)]
        table = report.markdown(rows, ["nearwire", "ucx"], "", [])
        self.assertEqual(re.findall(r"ucx \| ([\d.]+)×", table), ["0.50", "2.00", "3.00"])

    def test_a_failure_never_wins(self) -> None:
        row = result("lat", 1, nearwire=1, ucx=2)
        row.cells["ucx"].failure = "wrong data"
        self.assertEqual((row.best_peer, row.verdict), (None, "not judged"))
        row.cells["nearwire"].failure = "hung"
        self.assertEqual(row.verdict, "missed")

    def test_every_format_shows_the_row(self) -> None:
        rows, names = [result("lat", 2, nearwire=1, ucx=2, floor=0.5)], ["nearwire", "ucx", "floor"]
        self.assertIn(
            "| 1 (0.5–9) | 2 (1–18) | 0.5 (0.25–4.5) | ucx | 2.00× | 2× | reached |",
            report.markdown(rows, names, "a machine", []),
        )
        self.assertEqual(json.loads(report.as_json(rows, "", []))["rows"][0]["ratio"], 2)
        svg = ElementTree.fromstring(chart.charts(rows, names, "a <machine>")["latency.svg"])
        self.assertEqual(len(svg.findall(".//{*}polyline")), 2)
        self.assertEqual(len(svg.findall("{*}path[@class='floor']")), 2)
