"""The rules of MPI that rules.c checks."""

from dataclasses import replace
from pathlib import Path

import mpis
from jobs import Jobs

# The least that nearwire must carry for each: from rank 0 to rank 1, and back.
LEAST = {
    "cancel_arrived": (600, 1),
    "isend_is_local": (3000, 1),
    "many_isends": (400_000, 1),
    "many_cancels": (1, 1),
    "send_is_eager": (1, 1),
    "freed_send": (40, 1),
    "truncated": (64, 1),
    "accumulates": (100, 100),
    "swaps": (1, 1),
}


def check(name: str, route: str, rule: str, jobs: Jobs, **variables: str) -> str:
    """Most breaches are hangs, so the job has little time."""
    mpi, jobs = mpis.get(name), replace(jobs, seconds=min(jobs.seconds, 60))
    program = mpis.build(name, Path(__file__).with_suffix(".c"))
    ranks = 3 if rule == "swaps" else 2
    ended = jobs.over_nearwire(mpi, route, ranks, program, rule, **variables)
    forth, back = LEAST[rule]
    carried = ended.carried(2, back)
    ended.expect(ended.counts()[1][1] >= forth, f"rank 1 received under {forth} by nearwire")
    return carried
