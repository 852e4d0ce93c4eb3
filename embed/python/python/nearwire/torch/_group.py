"""The methods that PyTorch calls on a process group."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from .._errors import Error
from . import _steps
from ._meeting import meet
from ._runner import Runner, Steps
from ._steps import Keywords, plain
from ._work import BatchWork, MessageWork, Work, checked, seconds

Tensors = list[Tensor]


def _listed(tensors: Tensor | Tensors) -> Tensors:
    """A rank's one tensor, as PyTorch's overloads give it."""
    if isinstance(tensors, Tensor):
        return [tensors]
    if len(tensors) != 1:
        raise ValueError(f"nearwire takes one tensor from each rank, not {len(tensors)}")
    return [*tensors]


def _root(options: Any) -> int:
    return int(getattr(options, "rootRank", options or 0))


class ProcessGroup(dist.ProcessGroup):
    """It has an endpoint of its own, so its end affects no other."""

    # It stands in for its own `Backend` too.
    supports_splitting = supports_coalescing = supports_time_estimate = False
    options = None

    def __init__(self, options: Any) -> None:
        rank, size = options.group_rank, options.group_size
        super().__init__(rank, size)
        self._store, self._name, self._description = options.store, options.group_id, ""
        self._batch: list[Work] | None = None
        self._endpoint = checked(_native.open)
        timeout = options.timeout.total_seconds()
        self._runner = Runner(
            checked(meet, self._endpoint, self._store, rank, size, timeout), timeout
        )

    def _run(self, steps: Steps, options: Any, outputs: Tensors, inputs: Tensors) -> Work:
        return self._noted(self._runner.run(steps, options, outputs, inputs))

    def _noted(self, work: Work) -> Work:
        if self._batch is not None:
            self._batch.append(work)
        return work

    def barrier(self, opts: Any = None) -> Work:
        limit = seconds(getattr(opts, "timeout", opts)) or self._runner.timeout

        def steps(on: Any, _: Keywords) -> None:
            self._runner.synchronize(limit)
            on.barrier(timeout=limit)

        return self._run(steps, opts, [], [])

    def broadcast(self, tensors: Tensor | Tensors, opts: Any = None) -> Work:
        own, root = _listed(tensors), _root(opts)
        return self._run(lambda on, how: on.broadcast(plain(own[0]), root, **how), opts, own, [])

    def allreduce(self, tensors: Tensor | Tensors, opts: Any = None) -> Work:
        own = _listed(tensors)
        return self._run(lambda on, how: _steps.allreduce(on, how, own[0], opts), opts, own, [])

    def reduce(self, tensors: Tensor | Tensors, opts: Any = None) -> Work:
        own, root = _listed(tensors), _root(opts)
        return self._run(lambda on, how: _steps.reduce(on, how, own[0], root, opts), opts, own, [])

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        [outs], own = outputs, _listed(inputs)
        return self._run(lambda on, how: _steps.allgather(on, how, outs, own[0]), opts, outs, own)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        outs, own, root = outputs[0] if outputs else [], _listed(inputs), _root(opts)
        return self._run(
            lambda on, how: _steps.gather(on, how, outs, own[0], root), opts, outs, own
        )

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        def steps(on: Any, how: Keywords) -> None:
            on.gather(plain(input), _root(opts), out=plain(output), **how)

        return self._run(steps, opts, [output], [input])

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        own, parts, root = _listed(outputs), inputs[0] if inputs else [], _root(opts)
        return self._run(
            lambda on, how: _steps.scatter(on, how, own[0], parts, root), opts, own, parts
        )

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        own, [parts] = _listed(outputs), inputs
        return self._run(
            lambda on, how: _steps.reduce_scatter(on, how, own[0], parts, opts), opts, own, parts
        )

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._run(
            lambda on, how: _steps.alltoall(on, how, outputs, inputs), opts, outputs, inputs
        )

    def all_to_all_single(
        self, output: Tensor, input: Tensor, out_rows: list[int], rows: list[int], opts: Any = None
    ) -> Work:
        def steps(on: Any, how: Keywords) -> None:
            _steps.alltoall_rows(on, how, output, input, out_rows, rows)

        return self._run(steps, opts, [output], [input])

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        return self._run(_each(_steps.allreduce, [tensors], opts), opts, tensors, [])

    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        by_input = [[*outs] for outs in zip(*outputs, strict=True)]
        written = [out for outs in outputs for out in outs]
        return self._run(_each(_steps.allgather, [by_input, inputs]), opts, written, inputs)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._run(_each(_steps.allgather, [outputs, inputs]), opts, outputs, inputs)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._run(
            _each(_steps.reduce_scatter, [outputs, inputs], opts), opts, outputs, inputs
        )

    # Their names before PyTorch 2.13.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    # A channel has no tags, and opening one would need the whole group. So CUDA tensors too go as
    # messages, which wait for the current stream.
    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._message("send to", self._runner.group.isend, tensors, peer, tag)

    def recv(self, tensors: Tensors, peer: int | None, tag: int = 0) -> Work:
        return self._message("receive from", self._runner.group.irecv, tensors, peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    def _message(self, verb: str, start: Any, tensors: Tensors, peer: int | None, tag: int) -> Work:
        [tensor] = _listed(tensors)
        request = checked(start, plain(tensor), peer, tag % 2**64)
        return self._noted(MessageWork(tensor, request, self._runner.timeout, (verb, peer, tag)))

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._batch = self._batch, None
        return BatchWork(works or [])

    def abort(self) -> None:
        self._runner.abort()
        self._endpoint.abort()

    def shutdown(self) -> None:
        try:
            checked(self._runner.close)
        finally:
            checked(self._close_endpoint)

    def _close_endpoint(self) -> None:
        try:
            self._endpoint.close()
        except Error as lost:
            if lost.peer is not None:
                # The endpoint numbers its peers in its own way, which PyTorch's users never see.
                lost.peer = rank = self._runner.group.members.index(lost.peer)
                reason = str(lost).rpartition("failed: ")[2]
                lost.args = (f"a send to rank {rank} of the group was not delivered: {reason}",)
            raise

    def set_timeout(self, timeout: timedelta) -> None:
        self._runner.timeout = timeout.total_seconds()

    # The base class would ask a `Backend` for each of these.
    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    def get_group_store(self) -> dist.Store:
        return self._store

    def getBackendName(self) -> str:
        return "nearwire"

    def getGroupName(self) -> str:
        return str(self._name)

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupName(self, name: str) -> None:
        self._name = name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    name = _get_backend_name = getBackendName
    _set_group_name, _set_group_desc = setGroupName, setGroupDesc
    group_name, group_desc = property(getGroupName), property(getGroupDesc)


def _each(step: Callable[..., None], lists: list[list[Any]], *options: Any) -> Steps:
    """The step for each row of these lists."""

    def steps(on: Any, how: Keywords) -> None:
        for row in zip(*lists, strict=True):
            step(on, how, *row, *options)

    return steps
