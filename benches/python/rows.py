"""Times the Python module against its peers, interleaved, and prints a table."""

import argparse
import re
import sys
from pathlib import Path

from comparison import machine, process
from comparison.results import US, Cell

MIB = 1 << 20
SECONDS = 180
# Bytes, or a case of values.py.
Size = int | str
VALUES: dict[Size, float] = {
    "array-dict-of-2": 3,
    "array-list-of-2000": 3,
    "object-small-dict": 2,
    "object-16MiB": 10,
}
# For each suite, its sizes, and its peers with the ratio to beat at each size that has one.
SUITES: dict[str, tuple[list[Size], dict[str, dict[Size, float]]]] = {
    "host": ([8, MIB], {"mpi4py": {8: 1, MIB: 1}, "pipe": {MIB: 10}, "pipe-bytes": {MIB: 10}}),
    "values": ([*VALUES], {"pipe": VALUES}),
    "cuda": ([8, MIB, 16 * MIB], {"queue": {8: 1, MIB: 1, 16 * MIB: 1}}),
    "loader": ([4 * MIB], {"queue": {4 * MIB: 2}}),
    "echo": ([64], {"pipe": {64: 0.5}}),
}
# The suites of `servers.py`, with what their times are.
SERVERS = {"loader": "µs waited for a batch", "echo": "µs of CPU for a request"}
# nearwire again, between arrays from `alloc`.
HEAP = "nearwire-alloc"
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]
MPIRUN += ["--mca", "pml", "ob1", "--mca", "btl", "self,vader", "--mca", "mpi_yield_when_idle", "0"]


def launch(suite: str, name: str, cells: dict[Size, Cell]) -> None:
    scripts = {"values": "values.py"} | dict.fromkeys(SERVERS, "servers.py")
    script = scripts.get(suite, "pingpong.py")
    program = [sys.executable, str(Path(__file__).with_name(script)), suite, name]
    command = [*(MPIRUN if name == "mpi4py" else []), *program, *map(str, cells)]
    ended = process.run(command, {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}, SECONDS)
    lines = [line.split() for line in ended.output.splitlines() if line.startswith("time ")]
    times = {size: float(time) for _, size, time in lines}
    for size, cell in cells.items():
        if ended.status == 0 and str(size) in times:
            cell.samples.append(times[str(size)])
        else:
            cell.failure = "hung" if ended.status is None else "failed"
    if ended.status != 0:
        print(f"{name}: {ended.errors}", file=sys.stderr)


def row(name: str, size: Size, cell: Cell, ours: Cell, target: float | None) -> str:
    if cell.median is None:
        return f"| {size} | {name} | {cell.failure} | | |"
    time = f"{cell.median:.2f} ({min(cell.samples):.2f}–{max(cell.samples):.2f})"
    if ours.median is None or name in (US, HEAP):
        return f"| {size} | {name} | {time} | | |"
    ratio = cell.median / ours.median
    verdict = f"{target}: {'reached' if ratio > target else 'missed'}" if target else ""
    return f"| {size} | {name} | {time} | {ratio:.2f} | {verdict} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--launches", type=int, default=5, choices=range(1, 100), metavar="N")
    parser.add_argument("--only", default="", metavar="PATTERN", help="the messages that match")
    options = parser.parse_args()
    sizes, peers = SUITES[options.suite]
    sizes = [size for size in sizes if re.search(options.only, str(size))]
    if not sizes:
        parser.error(f"no message matches {options.only}")
    names = [US, *([HEAP] if options.suite == "host" else []), *peers]
    cells = {name: {size: Cell() for size in sizes} for name in names}
    for turn in range(options.launches):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            launch(options.suite, name, cells[name])

    print(f"{machine.describe(options.suite == 'cuda')}, Python {sys.version.split()[0]}\n")
    unit = SERVERS.get(options.suite, "µs one way")
    print(f"| message | contestant | {unit} | over nearwire | target |\n|--:|---|--:|--:|---|")
    for size in sizes:
        for name in names:
            target = peers.get(name, {}).get(size)
            print(row(name, size, cells[name][size], cells[US][size], target))
    return int(any(cell.failure for column in cells.values() for cell in column.values()))


if __name__ == "__main__":
    sys.exit(main())
