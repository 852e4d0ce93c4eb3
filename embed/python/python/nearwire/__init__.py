"""Moves any host or GPU buffer between processes on one Linux machine.

with nearwire.join() as ep:
    if ep.rank == 0:
        ep.send(array, 1, tag=7)
    else:
        status = ep.recv(out, 0, tag=7, timeout=5.0)
"""

from . import _exit as _exit
from ._errors import Cancelled, Error, NameTaken, PeerLost, Truncated, Withdrawn
from ._native import (
    Channel,
    CollectiveRequest,
    Endpoint,
    Group,
    Messenger,
    Request,
    Status,
    __version__,
    join,
)
from ._native import open as open
from ._news import Counters, PeerEvent
from ._waiting import wait_all, wait_any

# `open` is left out, so that a star import does not hide the built-in one.
__all__ = [
    "Cancelled",
    "Channel",
    "CollectiveRequest",
    "Counters",
    "Endpoint",
    "Error",
    "Group",
    "Messenger",
    "NameTaken",
    "PeerEvent",
    "PeerLost",
    "Request",
    "Status",
    "Truncated",
    "Withdrawn",
    "__version__",
    "join",
    "wait_all",
    "wait_any",
]
