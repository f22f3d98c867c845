"""Gathering every rank's embeddings, with the three meanings that its gradient can have."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch import distributed as dist

# own: this rank's slice. summed: that slice, summed over ranks.
# repeated: the same sum with no exchange, for a loss that every rank computes alike.
Gradient = Literal["own", "summed", "repeated"]


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, gradient: Gradient) -> Tensor:
        ctx.gradient = gradient
        everyone = rows.new_empty((dist.get_world_size() * rows.shape[0], *rows.shape[1:]))
        dist.all_gather(list(everyone.chunk(dist.get_world_size())), rows.contiguous())
        return everyone

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        slices = upstream.contiguous().chunk(dist.get_world_size())
        own = slices[dist.get_rank()]
        if ctx.gradient == "summed":
            own = torch.empty_like(own)
            dist.reduce_scatter(own, list(slices))
        return own * len(slices) if ctx.gradient == "repeated" else own, None


def gather(rows: Tensor, gradient: Gradient) -> Tensor:
    """Every rank's rows, in rank order. All ranks must bring equally many."""
    return _Gather.apply(rows, gradient)
