"""The cores to run on, and a description of the hardware."""

import os
import platform
import re
from collections import Counter
from pathlib import Path

from . import parse, process
from .rows import FAR, NEAR, Case

# A flag crosses between near cores in about 0.07 us, and between far ones in about 0.25 us.
NEAR_US = 0.15
# Any longer, and something else had a core.
_BUSY_US = 1


def cores() -> list[int]:
    """The allowed CPUs in the order of `nearwire run --one-cpu`: cores before hyperthreads."""
    seen: Counter[str] = Counter()
    order = []
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        core = siblings.read_text() if siblings.exists() else str(cpu)
        order.append((seen[core], cpu))
        seen[core] += 1
    return [cpu for _, cpu in sorted(order)]


def state_of_cores(floor: Path) -> str | None:
    """Where the first two cores are just now. None if they are too busy to tell."""
    ended = process.run([str(floor), "flag"], {}, 2)
    crossing = parse.floors(ended.output, Case("host", "lat")).get(8)
    if crossing is None or crossing > _BUSY_US:
        return None
    return NEAR if crossing < NEAR_US else FAR


def describe(gpu: bool) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = [
        f"{len(cores())} cores of {model[1] if model else platform.machine()}",
        f"Linux {platform.release()}",
    ]
    if gpu:
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        card = process.run(query, {}, 20)
        parts.append(card.output.partition("\n")[0] if card.status == 0 else "no NVIDIA GPU found")
    return ", ".join(parts)
