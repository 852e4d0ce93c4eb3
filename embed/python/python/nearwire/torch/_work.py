"""What a call gives PyTorch to wait for."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor
from datetime import timedelta
from typing import Any, ParamSpec

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import Error
from .._native import Channel, Request

# PyTorch's users expect a RuntimeError of all of these.
FAILURES = (Error, TimeoutError, TypeError, ValueError)

_P = ParamSpec("_P")


def failure(cause: BaseException) -> Exception:
    error: Exception = dist.DistBackendError(f"nearwire: {cause}")
    return error


def checked(call: Callable[_P, Any], *arguments: _P.args, **options: _P.kwargs) -> Any:
    try:
        return call(*arguments, **options)
    except FAILURES as cause:
        raise failure(cause) from cause


def seconds(timeout: timedelta | None) -> float | None:
    """PyTorch says "none" with zero or less."""
    return timeout.total_seconds() if timeout and timeout > timedelta() else None


class Work(dist.Work):
    """A call that has ended."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self.wait()
        except RuntimeError as error:
            return error
        return None

    def result(self) -> list[Tensor]:
        return self._tensors

    def synchronize(self) -> None:
        self.wait()

    def get_future(self) -> Any:
        future = torch.futures.Future()
        future.set_result(self._tensors)
        return future


class HostWork(Work):
    """A collective on the CPU, which another thread runs."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__(tensors)
        self._ended, self._future = threading.Event(), torch.futures.Future()
        self._error: BaseException | None = None

    def run(self, call: Callable[[], None]) -> None:
        try:
            # Only this mode may write to every tensor, whichever mode has made it.
            with torch.inference_mode():
                checked(call)
        except Exception as error:
            self._error = error
        self._ended.set()
        self._future.set_result(None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._ended.wait(seconds(timeout)):
            raise failure(TimeoutError("the call is still pending, but the wait's timeout ran out"))
        if self._error:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self._ended.is_set()

    def get_future(self) -> Any:
        # C++, and so DDP, sees an error that a callback raises, but none from `set_exception`.
        return self._future.then(lambda _: self.wait() and self._tensors)


class StreamWork(Work):
    """A collective that has just been enqueued on `stream`."""

    def __init__(self, tensors: list[Tensor], channel: Channel, stream: Any) -> None:
        super().__init__(tensors)
        self._channel, self._stream, self._event = channel, stream, stream.record_event()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Has the current stream wait. As with NCCL, the host waits only if given a timeout."""
        torch.cuda.current_stream(self._stream.device).wait_event(self._event)
        if (limit := seconds(timeout)) is not None:
            checked(self._channel.synchronize, limit, stream=self._stream)
        checked(self._channel.check)
        return True

    def is_completed(self) -> bool:
        return bool(self._event.query())

    def get_future(self) -> Any:
        future = torch.futures.Future(devices=[self._stream.device])
        with torch.cuda.stream(self._stream):
            future.set_result(self._tensors)
        return future


class SlicedWork(StreamWork):
    """The same where ranks take turns on the GPU, so that the host waits and no stream does.

    A stream that waits for an event keeps the GPU from the other ranks for a whole time slice.
    """

    def __init__(
        self, tensors: list[Tensor], channel: Channel, stream: Any, executor: Executor
    ) -> None:
        super().__init__(tensors, channel, stream)
        self._executor = executor

    def wait(self, timeout: timedelta | None = None) -> bool:
        if (limit := seconds(timeout)) is not None:
            checked(self._channel.synchronize, limit, stream=self._stream)
        self._event.synchronize()
        checked(self._channel.check)
        return True

    def get_future(self) -> Any:
        ended = torch.futures.Future(devices=[self._stream.device])

        def watch() -> None:
            try:
                self._event.synchronize()
            finally:
                ended.set_result(None)

        self._executor.submit(watch)
        return ended.then(lambda _: self.wait() and self._tensors)


class MessageWork(Work):
    """A send or a receive. Its `envelope` is a verb, the rank and the tag."""

    def __init__(
        self,
        tensor: Tensor,
        request: Request,
        timeout: float,
        envelope: tuple[str, int | None, int],
    ) -> None:
        super().__init__([tensor])
        self._request, self._timeout, self._envelope = request, timeout, envelope

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            self._request.wait(seconds(timeout) or self._timeout)
        except TimeoutError:
            # A receive that was left posted would take the message that is meant for the next one.
            if self._request.cancel():
                verb, rank, tag = self._envelope
                peer = "any rank" if rank is None else f"rank {rank} of the group"
                text = f"{verb} {peer} (tag {tag}) was cancelled, since the wait's timeout ran out"
                raise failure(late := TimeoutError(text)) from late
            checked(self._request.wait)
        except FAILURES as cause:
            raise failure(cause) from cause
        return True

    def is_completed(self) -> bool:
        try:
            return self._request.test() is not None
        except FAILURES:
            return True

    def _source_rank(self) -> int:
        return int(checked(self._request.wait, 0).source)

    source_rank = _source_rank

    def get_future(self) -> Any:
        raise failure(TypeError("a send or a receive has no future; call its wait()"))


class BatchWork(Work):
    """Several calls."""

    def __init__(self, works: list[Work]) -> None:
        super().__init__([tensor for work in works for tensor in work.result()])
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def get_future(self) -> Any:
        futures = torch.futures.collect_all([work.get_future() for work in self._works])
        return futures.then(lambda _: self.wait() and self._tensors)
