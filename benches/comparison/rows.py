"""The cases that are measured, and the ratio that each should reach."""

from collections.abc import Sequence
from dataclasses import dataclass

KIB = 1 << 10
MIB = 1 << 20


@dataclass(frozen=True)
class Case:
    """What one launch measures, at any number of sizes."""

    kind: str
    mode: str
    ranks: int = 2

    def __str__(self) -> str:
        return f"{self.kind} {self.mode}" + (f" ({self.ranks} ranks)" if self.ranks != 2 else "")

    @property
    def unit(self) -> str:
        return "MB/s" if self.mode == "bw" else "us"


@dataclass(frozen=True)
class Row:
    """One size of a case. The target is the best peer's time over ours."""

    case: Case
    size: int
    target: float


def size_name(size: int) -> str:
    for unit, name in (MIB, "MiB"), (KIB, "KiB"):
        if size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"


def _rows(targets: dict[Case, dict[int, float]]) -> list[Row]:
    return [Row(case, *pair) for case, sizes in targets.items() for pair in sorted(sizes.items())]


_POWERS = {1 << power: 1.0 for power in range(25)}

HOST = _rows(
    {
        Case("host", "lat"): _POWERS
        | {8: 1.4, 4 * KIB: 1.25, 64 * KIB: 1.15, MIB: 1.45, 16 * MIB: 1.5},
        Case("host", "bw"): _POWERS | {8: 3, MIB: 1.5},
        Case("host", "work"): {MIB: 1.35},
        Case("host", "halo", 8): {8: 1},
    }
)

GPU = _rows(
    {
        Case("device", "lat"): {8: 8, 4 * KIB: 8, 64 * KIB: 8, MIB: 8, 16 * MIB: 5},
        Case("device", "bw"): {8: 8, 4 * KIB: 8, 64 * KIB: 16},
        Case("device", "work"): {8: 1, 4 * KIB: 1, 64 * KIB: 1, MIB: 1, 16 * MIB: 1},
        Case("device", "halo"): {64 * KIB: 1.6, MIB: 1.6},
        Case("device", "halo", 8): {64 * KIB: 1.5},
        Case("pool", "lat"): {8: 6, 4 * KIB: 6, 64 * KIB: 1.1, MIB: 1.1, 16 * MIB: 2.5},
        Case("vmm", "lat"): {4 * KIB: 6, MIB: 6, 16 * MIB: 6},
        Case("managed", "lat"): {4 * KIB: 1, MIB: 1},
    }
)


def select(rows: Sequence[Row], filters: Sequence[str]) -> list[Row]:
    """The rows that match any filter. A filter is words joined by colons, which must all match."""
    chosen: set[Row] = set()
    for text in filters:
        matching = {row for row in rows if set(text.lower().split(":")) <= _words(row)}
        if not matching:
            raise ValueError(f"no row matches {text!r}; write, say, lat, host:bw or lat:4k")
        chosen |= matching
    return [row for row in rows if row in chosen or not filters]


def _words(row: Row) -> set[str]:
    size = size_name(row.size).replace(" ", "").lower()
    case = row.case
    return {case.kind, case.mode, f"n{case.ranks}", str(row.size), size, size.removesuffix("ib")}
