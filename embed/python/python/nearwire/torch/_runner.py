"""Where a collective runs: on the caller's thread, on one of the group's, or on a GPU's stream."""

import concurrent.futures
import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._native import Channel, Group
from ._work import FAILURES, HostWork, SlicedWork, StreamWork, Work, failure

# It is given a group or a channel, and the keywords for each call of that.
Steps = Callable[[Any, dict[str, Any]], None]

_ENDED = Work([])


class Runner:
    def __init__(self, group: Group, timeout: float) -> None:
        self.group, self.timeout = group, timeout
        # By GPU, a channel and the stream of its asynchronous calls.
        self._channels: dict[int, tuple[Channel, Any]] = {}
        self._thread: int | None = None
        self._executor = concurrent.futures.ThreadPoolExecutor(1, "nearwire", self._note_thread)
        self._last: concurrent.futures.Future[None] | None = None

    def _note_thread(self) -> None:
        self._thread = threading.get_ident()

    def run(self, steps: Steps, options: Any, outputs: list[Tensor], inputs: list[Tensor]) -> Work:
        is_async, tensors = getattr(options, "asyncOp", True), outputs + inputs
        try:
            if tensors and tensors[0].is_cuda:
                return self._run_on_gpu(steps, is_async, outputs, tensors)
            keywords = {"timeout": self.timeout, "ready": True}
            # A future's callback runs on the thread, and may wait for a call of its own.
            if is_async and threading.get_ident() != self._thread:
                work = HostWork(outputs)
                self._last = self._executor.submit(work.run, lambda: steps(self.group, keywords))
                return work
            if self._last is not None:
                self._drain()
            steps(self.group, keywords)
            return Work(outputs) if is_async else _ENDED
        except FAILURES as cause:
            raise failure(cause) from cause

    def _run_on_gpu(
        self, steps: Steps, is_async: bool, outputs: list[Tensor], tensors: list[Tensor]
    ) -> Work:
        gpu = tensors[0].get_device()
        channel, stream = self._channel(gpu)
        host_waits = channel.takes_turns and not torch.cuda.is_current_stream_capturing()
        if not is_async:
            steps(channel, {})
            # Another stream will wait for it, as in FSDP; see `SlicedWork`.
            if host_waits and (own := torch.cuda.current_stream(gpu)) != torch.cuda.default_stream(
                gpu
            ):
                own.synchronize()
            return _ENDED
        self._enqueue_aside(steps, channel, stream, tensors)
        if host_waits and threading.get_ident() != self._thread:
            return SlicedWork(outputs, channel, stream, self._executor)
        return StreamWork(outputs, channel, stream)

    def _drain(self) -> None:
        """Waits for the thread's calls, each of which has its own timeout."""
        if self._last is not None and threading.get_ident() != self._thread:
            try:
                self._last.result()
            except BaseException:
                self.abort()
                raise
            self._last = None

    def _channel(self, gpu: int) -> tuple[Channel, Any]:
        if gpu not in self._channels:
            self._drain()
            channel = self.group.channel(gpu=gpu, call_timeout=self.timeout, timeout=self.timeout)
            self._channels[gpu] = channel, torch.cuda.Stream(gpu, priority=-1)
        return self._channels[gpu]

    @staticmethod
    def _enqueue_aside(steps: Steps, channel: Channel, stream: Any, tensors: list[Tensor]) -> None:
        stream.wait_stream(torch.cuda.current_stream(stream.device))
        with torch.cuda.stream(stream):
            steps(channel, {})
        # The channel keeps only what it was given, which may be a copy.
        for tensor in tensors:
            if tensor.is_cuda and not tensor.is_sparse:
                tensor.record_stream(stream)

    def synchronize(self, timeout: float) -> None:
        """Waits for the calls on GPUs, and for the current streams there."""
        for gpu, (channel, _) in [*self._channels.items()]:
            channel.synchronize(timeout, stream=torch.cuda.current_stream(gpu))

    def abort(self) -> None:
        self.group.abort()
        for channel, _ in [*self._channels.values()]:
            channel.abort()

    def close(self) -> None:
        """Waits for all calls, and raises a failure of a channel that no call has reported."""
        self._drain()
        self._executor.shutdown(wait=False)
        with contextlib.ExitStack() as stack:
            while self._channels:
                gpu, (channel, _) = self._channels.popitem()
                stack.enter_context(channel)
                # Closing waits only briefly, and the channel's timeout bounds this.
                torch.cuda.synchronize(gpu)
