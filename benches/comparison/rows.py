"""The cases that are measured, and the ratio that each should reach."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

KIB = 1 << 10
MIB = 1 << 20


_UNITS = {
    "bw": "MB/s",
    "memory": "KiB",
    "poll": "ns",
    "waiting": "%",
    "posted": "ns",
    "unexpected": "ns",
}


@dataclass(frozen=True)
class Case:
    """What one launch measures, at any number of sizes. `via` is our route inside an MPI."""

    kind: str
    mode: str
    ranks: int = 2
    via: str | None = None

    def __str__(self) -> str:
        ranks = f" ({self.ranks} ranks)" if self.ranks != 2 else ""
        return f"{self.kind} {self.mode}{ranks}" + (f" via {self.via}" if self.via else "")

    @property
    def unit(self) -> str:
        return _UNITS.get(self.mode, "us")


@dataclass(frozen=True)
class Row:
    """One size of a case. The target is the least for the best peer's time over ours.

    A scale row has no peer, and its size counts ranks or messages. Its target is the most for its
    value or, if it has a `base`, for its value over that at the base size.
    """

    case: Case
    size: int
    target: float | None
    base: int | None = None


def size_name(size: int) -> str:
    for unit, name in (MIB, "MiB"), (KIB, "KiB"):
        if size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"


def _rows(targets: Mapping[Case, Mapping[int, float | None]]) -> list[Row]:
    return [Row(case, *pair) for case, sizes in targets.items() for pair in sorted(sizes.items())]


_POWERS = {1 << power: 1.0 for power in range(25)}
_TOUCHED = dict.fromkeys([8, 4 * KIB, 64 * KIB, MIB, 16 * MIB])

# The launches of nearwire-scale: their arguments, and the modes that each prints.
SCALE_LAUNCHES = {
    ("peers", "2", "32", "256"): {"memory", "pair", "poll", "waiting"},
    ("matching", "10", "10000"): {"posted", "unexpected"},
}


def _scale(mode: str, sizes: Sequence[int], most: float | None, grows: bool) -> list[Row]:
    """The target is for the last size."""
    case, (first, *_, last) = Case("scale", mode), sizes
    return [
        Row(case, size, most if size == last else None, first if grows and size != first else None)
        for size in sizes
    ]


_SCALE = [
    *_scale("memory", [2, 32, 256], 2048, grows=False),
    *_scale("pair", [2, 32, 256], 1.1, grows=True),
    *_scale("poll", [2, 32, 256], None, grows=True),
    *_scale("waiting", [32, 256], 1, grows=False),
    *_scale("posted", [10, 10_000], 2, grows=True),
    *_scale("unexpected", [10, 10_000], 2, grows=True),
]

_HOST = _rows(
    {
        Case("host", "lat"): _POWERS
        | {8: 1.4, 4 * KIB: 1.25, 64 * KIB: 1.15, MIB: 1.45, 16 * MIB: 1.5},
        Case("host", "bw"): _POWERS | {8: 3, MIB: 1.5},
        Case("host", "work"): {MIB: 1.35},
        Case("heap", "lat"): {64 * KIB: 3, MIB: 3},
        Case("heap", "work"): {MIB: 2.2},
        Case("host", "halo", 8): {8: 1},
        Case("host", "column"): {4 * KIB: 1.2, 64 * KIB: 1.2, MIB: 1.2},
        Case("host", "touch"): _TOUCHED,
        Case("heap", "touch"): {size: None for size in _TOUCHED if size >= 64 * KIB},
    }
)

_MPI = _rows(
    {
        Case("host", "lat", via="btl"): {8: 1, 4 * KIB: 2, MIB: 1.4},
        Case("host", "lat", via="ofi"): _POWERS | {MIB: 1.4},
    }
)

_GPU = _rows(
    {
        Case("device", "lat"): {8: 8, 4 * KIB: 8, 64 * KIB: 8, MIB: 8, 16 * MIB: 5},
        Case("device", "bw"): {8: 8, 4 * KIB: 8, 64 * KIB: 16},
        Case("device", "work"): {8: 1, 4 * KIB: 1, 64 * KIB: 1, MIB: 1, 16 * MIB: 1},
        Case("device", "halo"): {64 * KIB: 1.6, MIB: 1.6},
        Case("device", "halo", 8): {64 * KIB: 1.5},
        Case("device", "column"): {4 * KIB: 500, 64 * KIB: 4000},
        Case("pool", "lat"): {8: 6, 4 * KIB: 6, 64 * KIB: 1.1, MIB: 1.1, 16 * MIB: 2.5},
        Case("vmm", "lat"): {4 * KIB: 6, MIB: 6, 16 * MIB: 6},
        Case("managed", "lat"): {4 * KIB: 1, MIB: 1},
        Case("device", "lat", via="ofi"): {8: 6, 4 * KIB: 6, 64 * KIB: 6, MIB: 6},
    }
)

SUITES = {"host": _HOST + _SCALE, "mpi": _MPI, "gpu": _GPU}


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
    if case.kind == "scale":
        return {case.kind, case.mode, str(row.size)}
    sizes = {str(row.size), size, size.removesuffix("ib")}
    return {case.kind, case.mode, f"n{case.ranks}", case.via or "direct", *sizes}
