"""The samples of a row, and the verdict on them."""

import math
import statistics
from dataclasses import dataclass, field

from .rows import Row

US = "nearwire"
# The peer of an interface: `nearwire bench`, with blocking calls and a scope.
CORE = "core"
FLOOR = "floor"
WITHOUT_MPS = "nearwire without MPS"

# A row also counts as reached this close to the floor of the same run, if it is not behind.
FLOOR_FACTOR = 1.1
FLOOR_MARGIN_US = 0.040


@dataclass
class Cell:
    """One contestant on one row."""

    samples: list[float] = field(default_factory=list)
    failure: str | None = None

    @property
    def median(self) -> float | None:
        """None after any failure: a contestant that is sometimes wrong does not compete."""
        return statistics.median(self.samples) if self.samples and not self.failure else None


@dataclass
class Result:
    """All contestants on one row. `growth` is ours over ours at its base, launch by launch."""

    row: Row
    cells: dict[str, Cell] = field(default_factory=dict)
    growth: Cell = field(default_factory=Cell)

    def median(self, name: str) -> float | None:
        return self.cells.get(name, Cell()).median

    def time(self, name: str) -> float | None:
        """Microseconds per message, whatever the unit of the row."""
        median = self.median(name)
        if median is None or self.row.case.mode != "bw":
            return median
        return self.row.size / median if median else None

    @property
    def best_peer(self) -> str | None:
        peers = [name for name in self.cells if name not in (US, FLOOR) and self.time(name)]
        return min(peers, key=lambda name: self.time(name) or math.inf, default=None)

    @property
    def ratio(self) -> float | None:
        ours, theirs = self.time(US), self.time(self.best_peer or "")
        return theirs / ours if ours and theirs else None

    @property
    def verdict(self) -> str:
        if self.cells.get(US, Cell()).failure:
            return "missed"
        if self.row.target is None:
            return "no target"
        if self.row.case.kind == "scale":
            value = self.growth.median if self.row.base else self.median(US)
            if value is None:
                return "not judged"
            return "reached" if value <= self.row.target else "missed"
        ours, floor, ratio = self.time(US), self.time(FLOOR), self.ratio
        if ratio and ratio >= self.row.target:
            return "reached"
        if not (ours and ratio):
            return "not judged"
        if ratio >= 1 and floor and ours <= max(floor * FLOOR_FACTOR, floor + FLOOR_MARGIN_US):
            return "reached (floor)"
        return "missed"
