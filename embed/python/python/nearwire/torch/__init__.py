"""A back end for `torch.distributed`, for the CPU and CUDA tensors of one machine.

import nearwire.torch
torch.distributed.init_process_group("nearwire")
"""

import torch.distributed as dist

from ._group import ProcessGroup

__all__ = ["ProcessGroup"]

dist.Backend.register_backend(
    "nearwire", lambda options, _: ProcessGroup(options), extended_api=True, devices=["cpu", "cuda"]
)
