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

from . import build, chart, contestants, machine, options, pack, report
from .contestants import Contestant
from .measure import OutOfTime, Race
from .mps import Mps
from .results import FLOOR, US, Result

_PLUG_INS = {"btl": "nearwire-openmpi", "ofi": "nearwire-libfabric"}
_HOSTS = {"btl": "openmpi", "ofi": "mpich"}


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
    runners, floor = _set_up(chosen, scratch)
    scales = any(row.case.kind == "scale" for row in chosen.rows)
    scale = build.scale() if scales and US in chosen.names and not chosen.peers else None
    if not chosen.gpu:
        # Every contestant gets the same two cores, also with eight ranks.
        os.sched_setaffinity(0, machine.cores()[:2])
    mps = Mps(Path(tempfile.mkdtemp(dir=scratch))) if chosen.gpu else None
    hardware = machine.describe(chosen.gpu)
    results = [Result(row) for row in chosen.rows]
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
    try:
        race = Race(results, runners, floor, chosen.deadline, ends_at, save, notes, scale, mps)
        race.run(chosen.repetitions)
    except OutOfTime:
        notes.append(f"The budget of {chosen.budget:g} s ran out, so rows have fewer samples.")
    except KeyboardInterrupt:
        notes.append("The run was interrupted, so rows have fewer samples.")
        status = 130
    save()
    print(report.markdown(results, chosen.names, hardware, notes), end="", flush=True)
    print(f"results are in {chosen.out}", file=sys.stderr)
    return status


def _set_up(chosen: argparse.Namespace, scratch: Path) -> tuple[list[Contestant], Path | None]:
    """The contestants that the rows call for, and the floor program if it is wanted."""
    names, cases = set(chosen.names), {row.case for row in chosen.rows}
    if all(case.kind == "scale" for case in cases):
        return [], None
    routes = sorted({case.via for case in cases if case.via and US in names})
    packed = pack.unpack(chosen.peers / pack.MPI, scratch) if chosen.peers else None

    @functools.cache
    def peer(name: str) -> Contestant:
        if name == "mpich":
            return contestants.mpich(build.mpich(), build.no_yield())
        prefix = packed or (build.open_mpi_for_gpu() if chosen.gpu else build.open_mpi())
        return (contestants.ucx if name == "ucx" else contestants.open_mpi)(prefix, chosen.gpu)

    @functools.cache
    def command() -> Path:
        plug_ins = [_PLUG_INS[via] for via in routes]
        program: Path = (chosen.nearwire or build.nearwire(*plug_ins)).resolve()
        if not (program.is_file() and os.access(program, os.X_OK)):
            raise SetupError(f"{program} is not a program; give --nearwire the nearwire command")
        return program

    runners = [contestants.nearwire(command())] if US in names else []
    for via in routes:
        mpi = peer("openmpi" if chosen.gpu else _HOSTS[via])
        runners.append(contestants.inside(mpi, command(), via))
    if any(case.mode == "touch" for case in cases) and not packed:
        for name in sorted(names & {US, "iceoryx2"}):
            runners.append(contestants.touchbench(name, build.touchbench(), command()))
    if chosen.suite == "mpi":
        # Each route is up against the shared memory of the MPI that it runs in.
        return runners + [
            peer(name).only_against(via) for via, name in _HOSTS.items() if name in names
        ], None
    runners += [peer(name) for name in ("openmpi", "ucx", "mpich") if name in names]
    if "nccl" in names and any(map(contestants.as_nccl, cases)):
        prefix = pack.unpack(chosen.peers / pack.NCCL, scratch / "nccl") if packed else build.nccl()
        runners.append(contestants.nccl(prefix))
    if FLOOR not in names:
        return runners, None
    return runners, packed / "bin/floor" if packed else build.floor()


if __name__ == "__main__":
    sys.exit(main())
