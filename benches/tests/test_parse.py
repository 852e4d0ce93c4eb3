"""Reading the benchmarks' output, and choosing rows."""

import unittest

from comparison import parse, rows
from comparison.rows import Case

FLOORS = """flag: 8=0.068
two-copy ring: 4096=0.420 65536=5.000
kernel copy, both halves: 4096=2.000 65536=3.600
shared heap, both halves: 65536=0.930
work two-copy ring: 65536=6.000
"""


class Parsing(unittest.TestCase):
    def test_a_line_among_warnings(self) -> None:
        output = "warning 1=2.0\nhost lat (us): 8=0.150[ucx] warning\n 4096=0.640 65536="
        self.assertEqual(parse.values(output, Case("host", "lat")), {8: 0.15, 4096: 0.64})

    def test_another_case_is_not_taken(self) -> None:
        self.assertEqual(parse.values("host lat (us): 8=0.150", Case("host", "bw")), {})

    def test_the_floor_is_the_best_route_for_the_case(self) -> None:
        self.assertEqual(
            parse.floors(FLOORS, Case("host", "lat")), {8: 0.068, 4096: 0.42, 65536: 3.6}
        )
        self.assertEqual(parse.floors(FLOORS, Case("heap", "lat")), {65536: 0.93})
        self.assertEqual(parse.floors(FLOORS, Case("host", "work")), {65536: 6})
        self.assertEqual(parse.floors(FLOORS, Case("host", "bw")), {})

    def test_filters(self) -> None:
        chosen = rows.select(rows.SUITES["host"], ["host:lat:4k", "halo:n8"])
        self.assertEqual(
            [(row.case.mode, row.size) for row in chosen], [("lat", 4096), ("halo", 8)]
        )
        chosen = rows.select(rows.SUITES["gpu"], ["collectives:direct:mps:1m"])
        self.assertEqual(
            [(row.case.mode, row.target) for row in chosen],
            [("allreduce", 1.5), ("stream-allreduce", 2)],
        )
        with self.assertRaisesRegex(ValueError, "no row matches 'device'"):
            rows.select(rows.SUITES["host"], ["device"])
