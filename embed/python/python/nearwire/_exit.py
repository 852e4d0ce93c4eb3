"""Closing every endpoint as the process ends, once nothing else can want to send."""

import atexit
import functools
import os
import sys
from typing import Any

from ._native import _close_all


class _LastHandler:
    """`atexit` lets go of its handlers once it has run them all, even those older than this one."""

    has_run = False

    def __call__(self) -> None:
        self.has_run = True

    def __del__(self) -> None:
        if self.has_run:
            _close_all()


atexit.register(_LastHandler())


def close_as_child_ends() -> None:
    """A child that `multiprocessing` has forked leaves by `os._exit`, past `atexit`."""
    multiprocessing = sys.modules.get("multiprocessing")
    if (
        multiprocessing is not None
        and multiprocessing.parent_process() is not None
        and multiprocessing.get_start_method(allow_none=True) != "spawn"
    ):
        _finalize_once(os.getpid())


@functools.cache
def _finalize_once(_pid: int) -> None:
    sys.modules["multiprocessing.util"].Finalize(None, _end_child, exitpriority=-sys.maxsize)


def _end_child() -> None:
    # The child would next wait for its threads in this way, and they may still be sending.
    threading: Any = sys.modules["threading"]
    threading._shutdown()
    _close_all()
