"""Runs other projects' MPI tests over nearwire, and installs the MPIs that they need."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import installer
from cases import every_case, quick_cases
from jobs import Failure, Jobs, Skip


def parse():
    parser = argparse.ArgumentParser(prog="scripts/test-mpi", description=__doc__)
    parser.add_argument(
        "filters",
        nargs="*",
        metavar="FILTER",
        help="`quick` for the part that scripts/test runs; otherwise words of a case's name "
        "joined by colons, such as lammps, mpich:n3 or openmpi5:btl:rma",
    )
    parser.add_argument("--list", action="store_true", help="name the cases, and run nothing")
    parser.add_argument("--nearwire", type=Path, help="test this command, and build nothing")
    parser.add_argument("--seconds", type=int, default=900, help="the limit of each job")
    options = parser.parse_args()

    quick = "quick" in options.filters
    filters = [set(it.split(":")) for it in options.filters if it != "quick"]
    cases = quick_cases() if quick else every_case()
    for words in filters:
        if not any(words <= set(name.split(":")) for name in cases):
            parser.error(f"no case has {' and '.join(sorted(words))}; --list names them")
    options.quick = quick
    options.cases = {
        name: case
        for name, case in cases.items()
        if not filters or any(words <= set(name.split(":")) for words in filters)
    }
    return options


def build(quick):
    """Builds the command, and the plug-ins beside it."""
    if quick:
        # With a test among the targets, these are the very units that scripts/test has built.
        what = ["--workspace", "--all-features", "--lib", "--bin=nearwire", "--test=mpi"]
    else:
        what = [
            "--release",
            *(f"--package=nearwire-{it}" for it in ("cli", "libfabric", "mpi", "openmpi")),
        ]
    return installer.cargo(*what) / "nearwire"


def main():
    options = parse()
    if options.list:
        print(*options.cases, sep="\n")
        return 0

    nearwire = (options.nearwire or build(options.quick)).resolve()
    failed, skipped = [], []
    for name, case in options.cases.items():
        start = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="nw-") as folder:
            try:
                verdict, detail = "ok", case(Jobs(nearwire, Path(folder), options.seconds))
            except Skip as why:
                verdict, detail = "SKIPPED", why
                skipped.append(name)
            except Failure as why:
                verdict, detail = "FAILED", why
                failed.append(name)
        print(f"{verdict} {name} ({time.monotonic() - start:.0f} s) {detail or ''}", flush=True)

    passed = len(options.cases) - len(failed) - len(skipped)
    print(f"{passed} passed, {len(skipped)} skipped, {len(failed)} failed", *failed, sep="\n  ")
    return 1 if failed else 0


try:
    sys.exit(main())
except installer.SetupError as error:
    sys.exit(f"scripts/test-mpi: {error}")
