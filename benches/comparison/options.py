"""The command line."""

import argparse
import math
from pathlib import Path

from installer import ROOT, TARGET

from . import rows
from .results import CORE, FLOOR, US

_NAMES = {
    "host": [US, "openmpi", "ucx", "mpich", "iceoryx2", FLOOR],
    "mpi": [US, "openmpi", "mpich"],
    "gpu": [US, "openmpi", "ucx", "nccl"],
    "interfaces": [US, CORE],
}
_NOT_PACKED = {"mpich", "iceoryx2"}


def parse() -> argparse.Namespace:
    """The options, with `rows` and `names` resolved and every default filled in."""
    parser = argparse.ArgumentParser(
        prog="benches/compare", description="Compares nearwire with its peers and the floors."
    )
    add = parser.add_argument
    add("suite", choices=[*_NAMES, "pack"], help="pack: make the archive for --peers")
    add(
        "filters",
        nargs="*",
        default=[],
        metavar="FILTER",
        help="rows, such as lat, host:bw, lat:4k, halo:n8, odd, headline, scale, btl or halos:mps",
    )
    add("--only", metavar="NAMES", help=f"contestants, out of {','.join(_NAMES['host'])},nccl")
    add("--repetitions", "-r", type=int, metavar="N", help="default 5, or 3 for a whole host run")
    add("--fill", type=float, default=0, metavar="SECONDS", help="to wait for near and far cores")
    add("--nearwire", type=Path, metavar="PATH", help="the command to time; default: build it")
    add("--peers", type=Path, metavar="DIR", help="run offline, from what `pack` made")
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="default target/compare/SUITE, or dist/peers for pack",
    )
    add("--budget", type=float, default=math.inf, metavar="SECONDS", help="for the whole run")
    add("--deadline", type=float, metavar="SECONDS", help="for one launch; default 60, gpu 30")
    options = parser.parse_intermixed_args()

    if options.suite == "pack":
        options.out = options.out or ROOT / "dist/peers"
        return options

    options.gpu = options.suite == "gpu"
    options.out = options.out or TARGET / "compare" / options.suite
    if options.deadline is None:
        options.deadline = 30 if options.gpu else 60
    if options.repetitions is None:
        options.repetitions = 3 if options.suite == "host" and not options.filters else 5
    for name in "repetitions", "budget", "deadline":
        if not getattr(options, name) > 0:
            parser.error(f"--{name} must be above zero")
    try:
        options.rows = rows.select(rows.SUITES[options.suite], options.filters)
    except ValueError as error:
        parser.error(str(error))

    known = [name for name in _NAMES[options.suite] if not (options.peers and name in _NOT_PACKED)]
    wanted = options.only.split(",") if options.only else known
    if not set(wanted) <= set(known):
        parser.error(f"--only takes some of {','.join(known)} here, not {options.only!r}")
    options.names = [name for name in known if name in wanted]
    return options
