"""The public functions: arguments are checked, then a backend runs.

Embeddings go in unnormalised, in fp32, bf16 or fp16, and results come back in fp32. `scale` and `temperature` are
floats or one-element tensors. `backend` is "auto", "native", "triton" or "reference"; a named one that cannot run
raises an error.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from uota_fast.ops import checks, library, reference
from uota_fast.ops.backends import choose, is_fused
from uota_fast.ops.reference import Scalar
from uota_fast.ops.task import BOTH_WAYS, CLASSIFY, NONE, ONE_WAY, OPEN_SET, Fused, Rule, Task, dense


class OpenSetLoss(NamedTuple):
    loss_in: Tensor
    loss_out: Tensor
    count_in: Tensor  # [K] int64
    count_out: Tensor  # [K] int64


class Classified(NamedTuple):
    label: Tensor  # [B] int64
    confidence: Tensor  # [B]


def open_set_loss(
    view1: Tensor,  # [B, D]
    view2: Tensor,  # [B, D]
    text: Tensor,  # [K, D]
    scale: Scalar,
    threshold_in: Tensor,  # [K]
    threshold_out: Tensor,  # [K]
    *,
    delta_in: float = 0.95,
    delta_out: float = 0.5,
    anchors: Tensor | None = None,  # [B]
    backend: str = "auto",
) -> OpenSetLoss:
    """UOTA's two losses, in which each view teaches the other, and the class counts that steer the thresholds.

    A view that is confident, `threshold_in[label]` or more, pulls its partner towards its label. One whose doubt is
    `threshold_out[label]` or more pushes it away. An anchor overrides that for both views of an image: a class pulls,
    -1 (unknown) pushes, -2 (free) changes nothing, and -3 (known) never pushes. The counts use the fixed deltas.
    """
    checks.views(view1, view2)
    checks.embeddings("text", text, view1)
    scale = checks.scalar("scale", scale, view1)
    checks.thresholds("threshold_in", threshold_in, text)
    checks.thresholds("threshold_out", threshold_out, text)
    checks.share("delta_in", delta_in)
    checks.share("delta_out", delta_out)
    classes = text.shape[0]
    anchors = checks.anchors(anchors, view1, classes)
    if not is_fused(backend, view1, text):
        found = reference.open_set_loss(
            view1, view2, text, scale, threshold_in, threshold_out, delta_in, delta_out, anchors
        )
        return OpenSetLoss(*found)
    rule = threshold_in.float().contiguous(), threshold_out.float().contiguous(), delta_in, delta_out, anchors
    if torch.compiler.is_compiling():
        losses, counts = _traced(view1, view2, text, scale, OPEN_SET, True, 0, backend, *rule)
        return OpenSetLoss(losses[0].clone(), losses[1].clone(), counts[0], counts[1])
    counts = text.new_empty((2, classes), dtype=torch.int64)
    task = Task(OPEN_SET, False, True, 0, None, Rule(*rule, counts), _precision(view1))
    engine = choose(backend, view1, 2 * view1.shape[0], classes, False)
    return OpenSetLoss(*run(engine, task, dense(view1), dense(view2), dense(text), scale, 1.0), *counts.unbind())


def nt_xent(view1: Tensor, view2: Tensor, temperature: Scalar, *, backend: str = "auto") -> Tensor:
    """SimCLR's loss: each of the 2B rows must pick the other view of its image from among the rest."""
    checks.views(view1, view2)
    temperature = checks.scalar("temperature", temperature, view1)
    if not is_fused(backend, view1, view2):
        return reference.nt_xent(view1, view2, temperature)
    if torch.compiler.is_compiling():
        return _traced(view1, view2, None, temperature, NONE, True, 0, backend)[0].sum()
    task = Task(NONE, True, True, 0, (0.0, 0.0, 1.0), None, _precision(view1))
    engine = choose(backend, view1, 2 * view1.shape[0], 0, True)
    return run(engine, task, dense(view1), dense(view2), None, 1.0, temperature)[0]


def clip_loss(image: Tensor, text: Tensor, scale: Scalar, *, backend: str = "auto") -> Tensor:
    """CLIP's loss on [B, D] pairs: the mean of the images' and the texts' cross-entropies."""
    checks.embeddings("image", image)
    checks.embeddings("text", text, image)
    checks.same_rows("text", text, image)
    return paired_loss(image, text, checks.scalar("scale", scale, image), True, True, 0, backend)


def classify(image: Tensor, text: Tensor, scale: Scalar, *, backend: str = "auto") -> Classified:
    """Each image's most probable class, the first on a tie, and its probability. Neither has a gradient."""
    checks.embeddings("image", image)
    checks.embeddings("text", text, image)
    scale = checks.scalar("scale", scale, image)
    if not is_fused(backend, image, text):
        return Classified(*reference.classify(image, text, scale))
    if torch.compiler.is_compiling():
        scale = _as_tensor(scale, image).detach()
        return Classified(*library.classify(image.detach(), text.detach(), scale, _precision(image), backend))
    task = Task(CLASSIFY, False, True, 0, None, None, _precision(image))
    engine = choose(backend, image, image.shape[0], text.shape[0], False, True)
    return Classified(*engine.classify(task, dense(image), dense(text), scale))


def paired_loss(
    rows: Tensor, columns: Tensor, scale: Scalar, normalise: bool, both_ways: bool, offset: int, backend: str
) -> Tensor:
    """The fused form of reference.paired_loss, for arguments that are already checked."""
    if not is_fused(backend, rows, columns):
        return reference.paired_loss(rows, columns, scale, normalise, both_ways, offset)
    cross = BOTH_WAYS if both_ways else ONE_WAY
    if torch.compiler.is_compiling():
        return _traced(rows, None, columns, scale, cross, normalise, offset, backend)[0].sum()
    task = Task(cross, False, normalise, offset, (1.0, 0.0, 0.0), None, _precision(rows))
    engine = choose(backend, rows, rows.shape[0], columns.shape[0], False)
    return run(engine, task, dense(rows), None, dense(columns), scale, 1.0)[0]


def run(engine: Any, task: Task, *inputs: Any) -> tuple[Tensor, ...]:
    if torch.is_grad_enabled():
        return Fused.apply(engine, task, *inputs)
    return engine.forward(task, inputs, (False,) * len(inputs))[0]


def _precision(rows: Tensor) -> torch.dtype | None:
    return torch.get_autocast_dtype("cuda") if rows.is_cuda and torch.is_autocast_enabled("cuda") else None


def _as_tensor(scalar: Scalar, beside: Tensor) -> Tensor:
    return scalar if isinstance(scalar, Tensor) else beside.new_ones((), dtype=torch.float32) * scalar


def _traced(
    first: Tensor,
    second: Tensor | None,
    columns: Tensor | None,
    scalar: Scalar,
    cross: int,
    normalise: bool,
    offset: int,
    backend: str,
    *rule: Any,
) -> tuple[Tensor, Tensor]:
    tensors = first, second, columns, _as_tensor(scalar, first)
    wanted = [value is not None and value.requires_grad and torch.is_grad_enabled() for value in tensors]
    if second is not None:
        wanted[0] = wanted[1] = wanted[0] or wanted[1]
    return library.loss(*tensors, cross, wanted, normalise, offset, _precision(first), backend, *rule)[:2]
