"""The cores to run on, and a description of the hardware."""

import os
import platform
import re
from collections import Counter
from pathlib import Path

from . import process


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
