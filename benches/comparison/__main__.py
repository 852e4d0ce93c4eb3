"""Sets up the chosen contestants, races them, and writes the results."""

import argparse
import functools
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from installer import SetupError

from . import build, chart, contestants, machine, options, pack, report, rows
from .contestants import Contestant
from .measure import OutOfTime, Race
from .mps import Mps
from .results import CORE, FLOOR, US, Result

_PLUG_INS = {"btl": "nearwire-openmpi", "ofi": "nearwire-libfabric"}


def main() -> int:
    chosen = options.parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if chosen.suite == "pack":
            print(f"{chosen.out}: {pack.pack(chosen.out) / 1e6:.1f} MB")
            return 0
        with tempfile.TemporaryDirectory(prefix="nearwire-peers-") as scratch:
            return _compare(chosen, Path(scratch))
    except (SetupError, OSError) as error:
        print(f"compare: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _compare(chosen: argparse.Namespace, scratch: Path) -> int:
    ends_at = time.monotonic() + chosen.budget
    chosen.out.mkdir(parents=True, exist_ok=True)
    # This run may not meet the state of the cores that an old chart shows.
    for old in *chosen.out.glob("latency*.svg"), *chosen.out.glob("bandwidth*.svg"):
        old.unlink()
    packed = pack.unpack(chosen.peers / pack.MPI, scratch) if chosen.peers else None
    runners = _contestants(chosen, packed)
    probe = None if chosen.gpu else packed / "bin/floor" if packed else build.floor()
    floor = probe if FLOOR in chosen.names else None
    cores = None
    if probe and len(machine.cores()) > 1:
        cores = functools.partial(machine.state_of_cores, probe)
    scales = any(row.case.kind == "scale" for row in chosen.rows)
    scale = build.scale() if scales and US in chosen.names and not chosen.peers else None
    if not chosen.gpu:
        # Every contestant gets the same two cores, also with eight ranks.
        os.sched_setaffinity(0, machine.cores()[:2])
    mps = Mps(Path(tempfile.mkdtemp(dir=scratch))) if chosen.gpu else None
    hardware = machine.describe(chosen.gpu)
    results = [Result(row) for row in (rows.in_each_state(chosen.rows) if cores else chosen.rows)]
    notes: list[str] = []

    def save() -> None:
        files = chart.charts(results, chosen.names, hardware)
        files["results.md"] = report.markdown(results, chosen.names, hardware, notes)
        files["results.json"] = report.as_json(results, hardware, notes)
        for name, text in files.items():
            partial = chosen.out / f".{name}"
            partial.write_text(text, encoding="utf-8")
            partial.replace(chosen.out / name)

    status = 0
    race = Race(results, runners, floor, chosen.deadline, ends_at, save, notes, scale, mps, cores)
    try:
        race.run(chosen.repetitions)
        race.fill(chosen.fill)
    except OutOfTime:
        notes.append(f"The budget of {chosen.budget:g} s ran out, so rows have fewer samples.")
    except KeyboardInterrupt:
        notes.append("The run was interrupted, so rows have fewer samples.")
        status = 130
    if race.dropped:
        notes.append(f"Launches left out, since the cores moved or were busy: {race.dropped}.")
    save()
    print(report.markdown(results, chosen.names, hardware, notes), end="", flush=True)
    print(f"results are in {chosen.out}", file=sys.stderr)
    return status


def _contestants(chosen: argparse.Namespace, packed: Path | None) -> list[Contestant]:
    """Those that the rows call for."""
    names, cases = set(chosen.names), {row.case for row in chosen.rows}
    if all(case.kind == "scale" for case in cases):
        return []
    ways = sorted({case.via for case in cases if case.via and US in names})
    routes = [via for via in ways if via in rows.MPI_ROUTES]

    @functools.cache
    def peer(name: str) -> Contestant:
        if name == "mpich":
            return contestants.mpich(build.mpich(), build.no_yield())
        prefix = packed or (build.open_mpi_for_gpu() if chosen.gpu else build.open_mpi())
        return (contestants.ucx if name == "ucx" else contestants.open_mpi)(prefix, chosen.gpu)

    @functools.cache
    def command() -> Path:
        plug_ins = [_PLUG_INS[rows.MPI_ROUTES[via][0]] for via in routes]
        plug_ins += ["nearwire-mpi"] * bool(routes)
        program: Path = (chosen.nearwire or build.nearwire(*plug_ins)).resolve()
        if not (program.is_file() and os.access(program, os.X_OK)):
            raise SetupError(f"{program} is not a program; give --nearwire the nearwire command")
        return program

    runners = [contestants.nearwire(command())] if US in names else []
    for via in routes:
        mpi = peer("openmpi" if chosen.gpu else rows.MPI_ROUTES[via][1])
        runners.append(contestants.inside(mpi, command(), via))
    for via in sorted(set(ways) - set(routes)):
        runners.append(contestants.interface(via, command(), *build.interface(via)))
    if CORE in names:
        runners.append(contestants.core(command()))
    if any(case.mode == "touch" for case in cases) and not packed:
        for name in sorted(names & {US, "iceoryx2"}):
            runners.append(contestants.touchbench(name, build.touchbench(), command()))
    if chosen.suite == "mpi":
        # Each route is up against the shared memory of the MPI that it runs in.
        return runners + [
            peer(name).only_against(via)
            for via, (_, name) in rows.MPI_ROUTES.items()
            if name in names
        ]
    runners += [peer(name) for name in ("openmpi", "ucx", "mpich") if name in names]
    if "nccl" in names and any(map(contestants.as_nccl, cases)):
        prefix = pack.unpack(chosen.peers / pack.NCCL, packed / "nccl") if packed else build.nccl()
        runners.append(contestants.nccl(prefix))
    return runners


if __name__ == "__main__":
    sys.exit(main())
