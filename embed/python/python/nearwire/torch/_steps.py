"""PyTorch's collectives as calls of a group or a channel, which is `on`."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

Keywords = dict[str, Any]

_OPS = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "average",
    ReduceOp.PRODUCT: "product",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.BAND: "and",
    ReduceOp.BOR: "or",
    ReduceOp.BXOR: "xor",
}


def plain(tensor: Tensor) -> Tensor:
    """Its bytes as other back ends write them: unseen by autograd and its count of versions."""
    if type(tensor) is not Tensor and hasattr(tensor, "trigger_wait"):
        tensor = tensor.trigger_wait()
    return tensor.data


def _terms(tensor: Tensor, options: Any) -> tuple[Tensor, str]:
    """What this rank gives to a reduction, and the operation's name."""
    op = ReduceOp.SUM if options is None else getattr(options, "reduceOp", options)
    kind = getattr(op, "op", op)
    if name := _OPS.get(kind):
        return tensor, name
    if kind == ReduceOp.PREMUL_SUM:
        return (tensor * op.__getstate__()[1]).to(tensor.dtype), "sum"
    # The call refuses it, on every rank.
    return tensor, str(kind)


def _counts(tensors: list[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([plain(tensor).reshape(-1) for tensor in tensors])


def _room_for(tensors: list[Tensor]) -> Tensor:
    return plain(tensors[0]).new_empty(sum(_counts(tensors)))


def _spread(joined: Tensor, tensors: list[Tensor]) -> None:
    for tensor, part in zip(tensors, joined.split(_counts(tensors)), strict=True):
        plain(tensor).copy_(part.view(tensor.shape))


def allreduce(on: Any, how: Keywords, tensor: Tensor, options: Any) -> None:
    if tensor.is_sparse:
        dense = tensor.detach().to_dense()
        allreduce(on, how, dense, options)
        with torch.no_grad():
            tensor.copy_(dense.to_sparse(tensor.sparse_dim()))
        return
    terms, op = _terms(target := plain(tensor), options)
    on.allreduce(terms, op, out=None if terms is target else target, **how)


def reduce(on: Any, how: Keywords, tensor: Tensor, root: int, options: Any) -> None:
    terms, op = _terms(target := plain(tensor), options)
    on.reduce(terms, root, op, out=None if terms is target else target, **how)


def reduce_scatter(
    on: Any, how: Keywords, out: Tensor, source: Tensor | list[Tensor], options: Any
) -> None:
    counts = _counts(source) if isinstance(source, list) else None
    terms, op = _terms(_joined(source) if isinstance(source, list) else plain(source), options)
    on.reduce_scatter(terms, op, out=plain(out), counts=counts, **how)


def allgather(on: Any, how: Keywords, out: Tensor | list[Tensor], source: Tensor) -> None:
    if isinstance(out, list):
        on.allgather(plain(source), out=(joined := _room_for(out)), counts=_counts(out), **how)
        _spread(joined, out)
    else:
        on.allgather(plain(source), out=plain(out), **how)


def gather(on: Any, how: Keywords, outs: list[Tensor], source: Tensor, root: int) -> None:
    if outs:
        on.gather(plain(source), root, out=(joined := _room_for(outs)), counts=_counts(outs), **how)
        _spread(joined, outs)
    else:
        on.gather(plain(source), root, **how)


def scatter(on: Any, how: Keywords, out: Tensor, sources: list[Tensor], root: int) -> None:
    joined, counts = (_joined(sources), _counts(sources)) if sources else (None, None)
    on.scatter(joined, root, out=plain(out), counts=counts, **how)


def alltoall(on: Any, how: Keywords, outs: list[Tensor], sources: list[Tensor]) -> None:
    joined, counts = _room_for(outs), _counts(sources)
    on.alltoall(_joined(sources), out=joined, counts=counts, out_counts=_counts(outs), **how)
    _spread(joined, outs)


def alltoall_rows(
    on: Any, how: Keywords, out: Tensor, source: Tensor, out_rows: list[int], rows: list[int]
) -> None:
    counts, out_counts = (
        [count * math.prod(tensor.shape[1:]) for count in split] or None
        for tensor, split in ((source, rows), (out, out_rows))
    )
    on.alltoall(plain(source), out=plain(out), counts=counts, out_counts=out_counts, **how)
