"""The cases that are measured, and the ratio that each should reach."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

KIB = 1 << 10
MIB = 1 << 20

NEAR, FAR = "near", "far"


_UNITS = {
    "bw": "MB/s",
    "memory": "KiB",
    "poll": "ns",
    "waiting": "%",
    "posted": "ns",
    "unexpected": "ns",
}


# The modes that are enqueued on a stream, and the step that an MPI drives from the host for each.
ON_A_STREAM = {"stream-halo": "halo", "graph-halo": "halo", "stream-allreduce": "allreduce"}
COLLECTIVES = ["barrier", "bcast", "allreduce", "allgather", "alltoall"]
_FAMILIES = {"halo": "halos"} | dict.fromkeys(COLLECTIVES, "collectives")


@dataclass(frozen=True)
class Case:
    """What one launch measures, at any number of sizes. `via` is an interface or MPI route."""

    kind: str
    mode: str
    ranks: int = 2
    via: str | None = None
    mps: bool = False

    def __str__(self) -> str:
        ranks = f" ({self.ranks} ranks)" if self.ranks != 2 else ""
        via = f" via {self.via}" if self.via else ""
        return f"{self.kind} {self.mode}{ranks}{via}{' with MPS' if self.mps else ''}"

    @property
    def plain(self) -> "Case":
        """What an MPI runs for it, having no shared heap, no streams and no route of ours."""
        kind, mode = self.kind.replace("heap", "host"), ON_A_STREAM.get(self.mode, self.mode)
        return replace(self, kind=kind, mode=mode, via=None)

    @property
    def against_itself(self) -> bool:
        """Whether its peer is the same case without MPS."""
        return self.mps and self.mode == "column"

    @property
    def unit(self) -> str:
        return _UNITS.get(self.mode, "us")


@dataclass(frozen=True)
class Row:
    """One size of a case. The target is the least for the best peer's time over ours.

    A scale row has no peer, and its size counts ranks or messages. Its target is the most for its
    value or, if it has a `base`, for its value over that at the base size.

    A row with `cores` takes only the launches that began and ended with them in that state.
    """

    case: Case
    size: int
    target: float | None
    base: int | None = None
    cores: str | None = None


def in_each_state(rows: Sequence[Row]) -> list[Row]:
    """Targets are for near cores, and on far ones a row must only not be behind."""
    raced = [row for row in rows if row.case.kind != "scale"]
    return [
        *(replace(row, cores=NEAR) for row in raced),
        *(replace(row, cores=FAR, target=row.target and 1) for row in raced),
        *(row for row in rows if row.case.kind == "scale"),
    ]


def size_name(size: int) -> str:
    for unit, name in (MIB, "MiB"), (KIB, "KiB"):
        if size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"


def _rows(targets: Mapping[Case, Mapping[int, float | None]]) -> list[Row]:
    return [Row(case, *pair) for case, sizes in targets.items() for pair in sorted(sizes.items())]


_POWERS = {1 << power: 1.0 for power in range(25)}
# Tuning favours round sizes. These lie halfway between two, thinning out where copying is all.
_ODD = {(3 << power) - 1: 1.0 for power in [*range(1, 16), 17, 19, 21]}
_SWEEP = _POWERS | _ODD
_FOUR = [8, 4 * KIB, 64 * KIB, MIB]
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
        Case("host", "lat"): _SWEEP
        | {8: 1.3, 4 * KIB: 1.25, 12 * KIB: 1.15, 64 * KIB: 1.15, MIB: 2, 16 * MIB: 2},
        Case("host", "bw"): _SWEEP | {8: 3, 4 * KIB: 1.1, MIB: 1.8},
        Case("host", "work"): {MIB: 1.8},
        Case("heap", "lat"): {64 * KIB: 3, MIB: 4},
        Case("heap", "work"): {MIB: 2.7},
        Case("host", "halo", 8): {8: 1},
        Case("host", "column"): {4 * KIB: 1.2, 64 * KIB: 1.2, MIB: 1.2},
        **{
            Case("host", mode, ranks): dict.fromkeys([8] if mode == "barrier" else _FOUR, 1)
            for ranks in (2, 8)
            for mode in COLLECTIVES
        },
        Case("host", "allreduce"): {8: 1.4, 4 * KIB: 1.2, 64 * KIB: 1.2, MIB: 2},
        **{Case("heap", mode): {MIB: None} for mode in COLLECTIVES[1:]},
        Case("host", "touch"): _TOUCHED,
        Case("heap", "touch"): {size: None for size in _TOUCHED if size >= 64 * KIB},
    }
)

_MPI = _rows(
    {
        Case("host", mode, via=via): targets
        for mode, targets in [
            ("lat", _SWEEP | {MIB: 1.8}),
            ("allreduce", dict.fromkeys(_FOUR, 1.1)),
        ]
        for via in ("btl", "ofi")
    }
)


def _gpu(
    case: Case, sizes: Sequence[int], without: Sequence[float], with_mps: Sequence[float | None]
) -> list[Row]:
    """The targets go with the sizes in order, and the last one also with the sizes left over."""
    return [
        Row(replace(case, mps=mps), size, targets[min(index, len(targets) - 1)])
        for mps, targets in [(False, without), (True, with_mps)]
        for index, size in enumerate(sizes)
        if targets
    ]


_THREE = [8, 64 * KIB, MIB]
_FIVE = [*_FOUR, 16 * MIB]

_GPU = [
    *_gpu(Case("device", "lat"), _FIVE, [11, 11, 11, 11, 5], [2, 1.4, 1.4, 1.4, None]),
    *_gpu(Case("device", "bw"), _FIVE[:3], [8, 8, 12], [8, 8, 12]),
    *_gpu(Case("device", "work"), _FIVE, [1], [1.2]),
    *_gpu(Case("device", "halo"), _THREE, [2.3], [1.5]),
    *_gpu(Case("device", "halo", 8), _THREE, [1.5], [1.2]),
    *_gpu(Case("device", "stream-halo"), _THREE, [2.5], [1.8, 2.5]),
    *_gpu(Case("device", "graph-halo"), _THREE, [2.5], [1.8, 3]),
    *_gpu(Case("device", "stream-halo", 8), _THREE, [1.6], [2.5]),
    *_gpu(Case("device", "column"), [4 * KIB, 64 * KIB], [500, 4000], [1]),
    *_gpu(Case("device", "allreduce"), _THREE, [2.5, 3, 6], [1.2, 1.2, 1.5]),
    *_gpu(Case("device", "stream-allreduce"), _THREE, [2.5, 3, 6], [2]),
    *_gpu(Case("pool", "lat"), _FIVE, [6, 6, 1.1, 1.1, 2.5], [None, None, 1.1, 2, None]),
    *_gpu(Case("vmm", "lat"), [4 * KIB, MIB, 16 * MIB], [6], [None]),
    *_gpu(Case("managed", "lat"), [4 * KIB, MIB], [1], [None]),
    *_gpu(Case("device", "lat", via="ofi"), _FOUR, [8], [1.1]),
    *_gpu(Case("device", "allreduce", via="ofi"), [64 * KIB, MIB], [3, 6], [5, 25]),
    *_gpu(Case("device", "column", via="ofi"), [4 * KIB, 64 * KIB], [30, 300], []),
    *_gpu(Case("device", "lat", via="btl"), _FOUR, [], [1]),
]

# For each route inside an MPI: the plug-in's name in `nearwire mpi --via`, and the MPI.
MPI_ROUTES = {"btl": ("btl", "openmpi"), "ofi": ("ofi", "mpich"), "mtl": ("ofi", "openmpi")}
RUST_INTERFACES = ["posted", "submitted", "shared", "async", "link"]

_INTERFACES = _rows(
    {
        Case("host", mode, via=via): dict.fromkeys([8, 1000, 20_000, MIB])
        for mode in ("lat", "bw")
        for via in [*RUST_INTERFACES, "c", "python", *MPI_ROUTES]
    }
)

SUITES = {"host": _HOST + _SCALE, "mpi": _MPI, "gpu": _GPU, "interfaces": _INTERFACES}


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
    words = {case.kind, case.mode, f"n{case.ranks}", case.via or "direct", *sizes}
    if family := _FAMILIES.get(case.plain.mode):
        words.add(family)
    if row.size in _ODD:
        words.add("odd")
    if row.target and row.target > 1:
        words.add("headline")
    return words | {"mps" if case.mps else "nomps"}
