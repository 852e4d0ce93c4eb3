"""How the members of a process group find each other."""

import socket
from pathlib import Path

import torch.distributed as dist

from .._native import Endpoint, Group


def _machine() -> str:
    """Containers on one machine differ in their host's name, and machines may share one."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def meet(endpoint: Endpoint, store: dist.Store, rank: int, size: int, timeout: float) -> Group:
    # A store can outlive a process group, whose successor then has the same keys.
    meeting = (store.add("nearwire/arrivals", 1) - 1) // size
    keys = [f"nearwire/{meeting}/{member}" for member in range(size)]
    store.set(keys[rank], "\n".join([_machine(), socket.gethostname(), endpoint.address]))
    machines, hosts, addresses = zip(
        *(store.get(key).decode().split("\n") for key in keys), strict=True
    )
    for member in range(size):
        if machines[member] != machines[0]:
            raise dist.DistBackendError(
                f"nearwire joins the processes of one machine, but rank 0 of this group is on "
                f"{hosts[0]} and rank {member} on {hosts[member]}; use gloo or NCCL for it, and "
                'new_group(ranks, backend="nearwire") within each machine'
            )
    peers = [endpoint.rank if it == endpoint.address else endpoint.connect(it) for it in addresses]
    return endpoint.group(peers, timeout=timeout)
