"""Reads what the benchmarks print."""

import re

from .rows import Case

_FLOOR_ROUTES = {
    "host": ["flag", "two-copy ring", "kernel copy", "kernel copy, both halves"],
    "heap": ["shared heap, both halves"],
}


def values(output: str, case: Case) -> dict[int, float]:
    """The values by size in a line such as `host lat (us): 8=0.150`, even if it was cut short."""
    # A peer's warnings may land in the middle of the line.
    _, _, rest = output.partition(f"{case.kind} {case.mode} ({case.unit}):")
    return _pairs(re.split(r"^\w+ \S+ \(\S+\):", rest, flags=re.MULTILINE)[0])


def floors(output: str, case: Case) -> dict[int, float]:
    """The fastest time by size among the routes of floor.c that could serve a case."""
    prefix = {"lat": "", "work": "work "}.get(case.mode)
    if prefix is None:
        return {}
    routes = [prefix + route for route in _FLOOR_ROUTES.get(case.kind, [])]
    best: dict[int, float] = {}
    for line in output.splitlines():
        route, _, rest = line.partition(":")
        if route in routes:
            for size, time in _pairs(rest).items():
                best[size] = min(time, best.get(size, time))
    return best


def wrong_size(errors: str) -> int | None:
    """The size in a complaint such as `WRONG DATA at 4096 bytes`."""
    found = re.search(r"wrong data at (\d+) bytes", errors, re.IGNORECASE)
    return int(found[1]) if found else None


def collectives_run(errors: str) -> list[int]:
    """The count in each line that NEARWIRE_STATS printed for the MPI layer."""
    return [int(count) for count in re.findall(r"collectives in-groups=(\d+)", errors)]


def messages_sent(errors: str) -> list[int]:
    """The count in each line that NEARWIRE_STATS printed for a plug-in."""
    return [int(count) for count in re.findall(r"nearwire: rank \d+ sent (\d+) messages", errors)]


def _pairs(text: str) -> dict[int, float]:
    return {int(size): float(value) for size, value in re.findall(r" (\d+)=(\d+\.\d+)", text)}
