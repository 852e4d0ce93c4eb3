"""Awaiting. The library's thread writes to a descriptor, and never needs the GIL."""

import asyncio
from typing import Protocol, TypeVar
from weakref import WeakValueDictionary

from ._native import _LoopWaker

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Pending(Protocol[T_co]):
    def _poll(self, waker: _LoopWaker, key: int, /) -> T_co | None: ...
    def cancel(self) -> object: ...


class _Sleepers:
    """The tasks of one loop that wait, by the id of what they wait for."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.waker = _LoopWaker()
        self.futures: dict[int, set[asyncio.Future[None]]] = {}
        loop.add_reader(self.waker.fileno(), self._answer)

    def _answer(self) -> None:
        keys = self.waker.take()
        for key in list(self.futures) if 0 in keys else keys:
            self.wake(key)

    def wake(self, key: int) -> None:
        for future in self.futures.get(key, ()):
            if not future.done():
                future.set_result(None)

    async def sleep(self, key: int) -> None:
        future = self.loop.create_future()
        futures = self.futures.setdefault(key, set())
        futures.add(future)
        try:
            await future
        finally:
            futures.remove(future)
            if not futures:
                del self.futures[key]


# The loop's reader is what keeps each alive, so it goes when its loop is closed.
_sleepers: WeakValueDictionary[int, _Sleepers] = WeakValueDictionary()


async def finish(pending: Pending[T]) -> T:
    """Polls from the task itself, so that an answer and a cancel cannot both win."""
    loop = asyncio.get_running_loop()
    sleepers = _sleepers.get(id(loop))
    if sleepers is None:
        sleepers = _sleepers[id(loop)] = _Sleepers(loop)
    try:
        while (answer := pending._poll(sleepers.waker, id(pending))) is None:
            await sleepers.sleep(id(pending))
    except asyncio.CancelledError:
        pending.cancel()
        raise
    return answer


async def barrier(call: Pending[object]) -> None:
    await finish(call)
