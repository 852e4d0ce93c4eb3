"""Waiting for several requests, of any kinds and endpoints."""

import contextlib
import os
import select
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import overload

from ._native import CollectiveRequest, Request, Status, _LoopWaker, _run_errands

_Any = Request | CollectiveRequest
# Between sleeps it notices signals, and serves the array receives that it was not given.
_SHORTEST_SLEEP, _LONGEST_SLEEP = 0.001, 0.1
# Pending requests keep the waker that they last saw, so a new one for each wait could use up the
# process's descriptors.
_spare_wakers: list[_LoopWaker] = []
os.register_at_fork(after_in_child=_spare_wakers.clear)


@contextlib.contextmanager
def _waker() -> Iterator[_LoopWaker]:
    try:
        waker = _spare_wakers.pop()
    except IndexError:
        waker = _LoopWaker()
    try:
        yield waker
    finally:
        _spare_wakers.append(waker)


def _as_they_end(
    requests: Sequence[_Any], timeout: float | None, waker: _LoopWaker
) -> Iterator[int]:
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"a timeout is None or a number of seconds from 0 up, not {timeout}")
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    waker.take()
    poller = select.poll()
    poller.register(waker, select.POLLIN)
    # A request that is given twice has one waker, so it needs one key.
    pending: dict[int, int] = {}
    for at, request in enumerate(requests):
        pending.setdefault(id(request), at)
    keys, sleep = [*pending], _SHORTEST_SLEEP
    while True:
        for key in filter(pending.__contains__, keys):
            # A request keeps its error for its own `wait`.
            with contextlib.suppress(Exception):
                if requests[pending[key]]._poll(waker, key) is None:
                    continue
            yield pending.pop(key)
        if not pending:
            return
        while not (keys := waker.take()):
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(
                    f"{len(pending)} of the requests are still pending, but the wait's timeout "
                    "ran out"
                )
            if not poller.poll(min(left, sleep) * 1000):
                sleep = min(2 * sleep, _LONGEST_SLEEP) if _run_errands() else _LONGEST_SLEEP
        if 0 in keys:
            keys = [*pending]


def _listed(requests: Iterable[_Any]) -> list[_Any]:
    listed = list(requests)
    for at, request in enumerate(listed):
        if not isinstance(request, _Any):
            raise TypeError(
                f"requests[{at}] is of type {type(request).__name__}, not a Request; the calls "
                "whose names start with isend or irecv give one"
            )
    return listed


def wait_any(requests: Sequence[_Any], timeout: float | None = None) -> int:
    """Waits until one of the requests has ended, and gives its index. Its `wait` then gives its
    result or raises its error. After a `TimeoutError` or Ctrl-C all are still pending."""
    requests = _listed(requests)
    if not requests:
        raise ValueError("wait_any would wait for ever: there are no requests")
    with _waker() as waker:
        return next(_as_they_end(requests, timeout, waker))


@overload
def wait_all(requests: Iterable[Request], timeout: float | None = None) -> list[Status]: ...
@overload
def wait_all(requests: Iterable[_Any], timeout: float | None = None) -> Sequence[Status | None]: ...
def wait_all(requests: Iterable[_Any], timeout: float | None = None) -> Sequence[Status | None]:
    """Waits until all of the requests have ended, and gives their statuses, or raises the error of
    the first that has one. A collective's is None. After a `TimeoutError` or Ctrl-C they go on."""
    requests = _listed(requests)
    with _waker() as waker:
        for _ in _as_they_end(requests, timeout, waker):
            pass
    return [request.wait() for request in requests]
