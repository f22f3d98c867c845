"""What the public ops ask of a fused backend, and the autograd node that they all share."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from uota_fast.ops.reference import Scalar

# What is done with the logits of the rows against the columns, as in kernels/job.h.
NONE, CLASSIFY, OPEN_SET, ONE_WAY, BOTH_WAYS = range(5)


class Update(NamedTuple):
    """UOTALoss's step after the loss: the running counts, and from them the thresholds, change in place."""

    running_in: Tensor | None  # None leaves that side alone
    running_out: Tensor | None
    keep: float
    gamma: float  # negative where the thresholds are fixed
    parts: Tensor  # [3], written


class Rule(NamedTuple):
    threshold_in: Tensor  # [K] fp32
    threshold_out: Tensor
    delta_in: float
    delta_out: float
    anchors: Tensor | None  # [B] int64
    counts: Tensor | None  # [2, K] int64, written
    update: Update | None = None


class Task(NamedTuple):
    cross: int
    contrast: bool = False  # NT-Xent among the rows
    normalise: bool = True
    offset: int = 0  # row i matches column i + offset
    # Of (in or paired, out, contrast) in a single loss. With None, loss_in and loss_out come back separately.
    weights: tuple[float, float, float] | None = None
    rule: Rule | None = None
    precision: torch.dtype | None = None  # of tensor-core products, where autocast lowers it


# The rows, their second view, the columns, the scale and the temperature. Rows of two views are interleaved.
Inputs = tuple[Tensor, Tensor | None, Tensor | None, Scalar, Scalar]
Tensors = Sequence[Tensor | None]


class Engine(Protocol):
    def classify(self, task: Task, image: Tensor, text: Tensor, scale: Scalar, /) -> tuple[Tensor, Tensor]: ...

    def forward(self, task: Task, inputs: Inputs, wanted: Sequence[bool], /) -> tuple[tuple[Tensor, ...], Tensors]:
        """The losses, and whatever `backward` needs for the inputs whose gradient is wanted."""

    def backward(self, task: Task, inputs: Inputs, saved: Tensors, upstream: Tensors, gradients: Tensors, /) -> None:
        """Fills `gradients`, a contiguous tensor or None for each input, and changes nothing else."""


def dense(rows: Tensor) -> Tensor:
    """The kernels take any distance between rows, but adjacent features."""
    return rows if rows.stride(1) == 1 else rows.contiguous()


def wanted_for(inputs: Inputs, asked: Sequence[bool]) -> tuple[bool, ...]:
    """The two views' gradients come together."""
    rows = asked[0] or asked[1]
    return rows, rows and inputs[1] is not None, asked[2], asked[3], asked[4]


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, engine: Engine, task: Task, *inputs: Any) -> tuple[Tensor, ...]:
        wanted = wanted_for(inputs, ctx.needs_input_grad[2:])
        losses, saved = engine.forward(task, inputs, wanted)
        first, second, columns, scale, temperature = inputs
        scale_number, temperature_number = type(scale) is float, type(temperature) is float
        ctx.save_for_backward(
            first, second, columns, None if scale_number else scale, None if temperature_number else temperature, *saved
        )
        ctx.job = engine, task, wanted, scale_number and scale, temperature_number and temperature
        return losses

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("The fused ops have no second derivative: with create_graph, pass backend='reference'.")
        engine, task, wanted, scale_number, temperature_number = ctx.job
        first, second, columns, scale, temperature, *saved = ctx.saved_tensors
        inputs = first, second, columns, scale_number or scale, temperature_number or temperature
        gradients = [
            torch.empty_like(value, memory_format=torch.contiguous_format) if want else None
            for value, want in zip(inputs, wanted, strict=True)
        ]
        engine.backward(task, inputs, saved, upstream, gradients)
        return None, None, *gradients
