"""The public functions: arguments are checked, then a backend runs."""

from typing import NamedTuple

from torch import Tensor

from uota_fast.ops import checks, reference
from uota_fast.ops.reference import Scalar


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
    checks.views(view1, view2)
    checks.embeddings("text", text, view1)
    scale = checks.scalar("scale", scale, view1)
    anchors = checks.anchors(anchors, view1, text.shape[0])
    return OpenSetLoss(
        *reference.open_set_loss(view1, view2, text, scale, threshold_in, threshold_out, delta_in, delta_out, anchors)
    )


def nt_xent(view1: Tensor, view2: Tensor, temperature: Scalar, *, backend: str = "auto") -> Tensor:
    return reference.nt_xent(view1, view2, temperature)


def paired_loss(
    rows: Tensor, columns: Tensor, scale: Scalar, normalise: bool, both_ways: bool, offset: int, backend: str
) -> Tensor:
    return reference.paired_loss(rows, columns, scale, normalise, both_ways, offset)


def clip_loss(image: Tensor, text: Tensor, scale: Scalar, *, backend: str = "auto") -> Tensor:
    return reference.clip_loss(image, text, scale)


def classify(image: Tensor, text: Tensor, scale: Scalar, *, backend: str = "auto") -> Classified:
    return Classified(*reference.classify(image, text, scale))
