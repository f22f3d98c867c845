"""The ops as torch.compile sees them.

The loss returns its fp32 gradients for an upstream gradient of 1, so the shapes of its results are the same whichever
engine runs, and a new batch size needs no new graph. Eager calls skip this layer and its overhead.
"""

from typing import Any

import torch
from torch import Tensor

from uota_fast.ops.backends import choose
from uota_fast.ops.task import CLASSIFY, NONE, OPEN_SET, Inputs, Rule, Task, dense

Results = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def _results(first: Tensor, second: Tensor | None, columns: Tensor | None, cross: int, wanted: list[bool]) -> Results:
    """Room for the losses, the counts, and each loss's gradient by the rows, second view, columns and scalar."""
    losses, classes = (2, columns.shape[0]) if cross == OPEN_SET and columns is not None else (1, 0)
    shapes = [() if value is None else value.shape for value in (first, second, columns, None)]
    rows, second_rows, other, scalar = (
        first.new_empty((losses, *shape) if want else 0, dtype=torch.float32)
        for shape, want in zip(shapes, wanted, strict=True)
    )
    counts = first.new_empty((2, classes), dtype=torch.int64)
    return first.new_empty(losses, dtype=torch.float32), counts, rows, second_rows, other, scalar


@torch.library.custom_op("uota_fast::loss", mutates_args=())
def loss(
    first: Tensor,
    second: Tensor | None,
    columns: Tensor | None,  # None for NT-Xent
    scalar: Tensor,  # the scale, or NT-Xent's temperature
    cross: int,
    wanted: list[bool],  # for each of those four tensors, whether its gradient is
    normalise: bool,
    offset: int,
    precision: torch.dtype | None,
    backend: str,
    threshold_in: Tensor | None = None,
    threshold_out: Tensor | None = None,
    delta_in: float = 0.0,
    delta_out: float = 0.0,
    anchors: Tensor | None = None,
) -> Results:
    losses, counts, *gradients = results = _results(first, second, columns, cross, wanted)
    contrast, rule = cross == NONE, None
    if threshold_in is not None and threshold_out is not None:
        anchors = None if anchors is None else anchors.contiguous()
        rule = Rule(threshold_in.contiguous(), threshold_out.contiguous(), delta_in, delta_out, anchors, counts)
    weights = None if rule else (0.0, 0.0, 1.0) if contrast else (1.0, 0.0, 0.0)
    task = Task(cross, contrast, normalise, offset, weights, rule, precision)
    second, columns = (None if value is None else dense(value) for value in (second, columns))
    inputs: Inputs = dense(first), second, columns, 1.0 if contrast else scalar, scalar if contrast else 1.0
    asked = *wanted[:3], wanted[3] and not contrast, wanted[3] and contrast
    rows, classes = first.shape[0] * (1 if second is None else 2), 0 if columns is None else columns.shape[0]
    engine = choose(backend, first, rows, classes, contrast)

    found, saved = engine.forward(task, inputs, asked)
    torch.stack(found, out=losses)
    if any(asked):
        for part, upstream in enumerate(torch.eye(len(found), dtype=torch.float32, device=first.device)):
            room = [room[part] if want else None for room, want in zip([*gradients, gradients[3]], asked, strict=True)]
            engine.backward(task, inputs, saved, upstream.unbind(), room)
    return results


@loss.register_fake
def _(first: Tensor, second: Any, columns: Any, scalar: Tensor, cross: int, wanted: list[bool], *_: Any) -> Results:
    return _results(first, second, columns, cross, wanted)


def _remember(ctx: Any, inputs: tuple, output: Results) -> None:
    ctx.dtypes = [value.dtype if want else None for value, want in zip(inputs[:4], inputs[5], strict=True)]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[2:])


def _backward(ctx: Any, upstream: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    gradients = [
        None if dtype is None else (unit * upstream.view(-1, *[1] * (unit.ndim - 1))).sum(dim=0).to(dtype)
        for unit, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
    ]
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


loss.register_autograd(_backward, setup_context=_remember)


@torch.library.custom_op("uota_fast::classify", mutates_args=())
def classify(
    image: Tensor, text: Tensor, scale: Tensor, precision: torch.dtype | None, backend: str
) -> tuple[Tensor, Tensor]:
    engine = choose(backend, image, image.shape[0], text.shape[0], False, True)
    return engine.classify(Task(CLASSIFY, precision=precision), dense(image), dense(text), scale)


@classify.register_fake
def _(image: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return image.new_empty(image.shape[0], dtype=torch.int64), image.new_empty(image.shape[0], dtype=torch.float32)
