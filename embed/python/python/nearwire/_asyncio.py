"""Awaiting. The library's thread writes to a descriptor, and never needs the GIL."""

import asyncio
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

from ._errors import Truncated
from ._native import Endpoint, _LoopWaker

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Pending(Protocol[T_co]):
    def _poll(self, waker: _LoopWaker, key: int, /) -> T_co | None: ...
    def cancel(self) -> bool | None:
        """False if it was too late."""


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
    while (answer := pending._poll(sleepers.waker, id(pending))) is None:
        task = asyncio.current_task()
        earlier = task.cancelling() if task else 0
        try:
            await sleepers.sleep(id(pending))
        except asyncio.CancelledError as cancel:
            if pending.cancel() is not False or not _has_met_message(pending, sleepers.waker):
                raise
            if task:
                loop.call_soon(
                    _cancel_again, task, min(earlier, task.cancelling() - 1), cancel.args
                )
    return answer


def _has_met_message(ended: Pending[object], waker: _LoopWaker) -> bool:
    """Whether a cancel in place of its result would hide that a message has gone."""
    try:
        ended._poll(waker, id(ended))
    except Exception as error:
        return isinstance(error, Truncated)
    return True


def _cancel_again(task: "asyncio.Task[Any]", earlier: int, message: tuple[Any, ...]) -> None:
    """Runs once the task awaits again. A timeout that it has left has taken its cancel back."""
    if task.cancelling() > earlier and task.cancel(*message[:1]):
        task.uncancel()


async def unwrap(pending: Pending[tuple[T]]) -> T:
    return (await finish(pending))[0]


async def complete(call: Pending[object]) -> None:
    await finish(call)


async def enter(endpoint: Endpoint) -> Endpoint:
    return endpoint


async def leave(endpoint: Endpoint, exception: tuple[object, ...]) -> None:
    try:
        await asyncio.to_thread(endpoint.__exit__, *exception)
    except asyncio.CancelledError as cancel:
        endpoint.__exit__(type(cancel), cancel, None)
        raise
