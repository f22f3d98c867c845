"""The equations in plain PyTorch: the tests' oracle, the benchmarks' baseline, and the fallback on other devices."""

import torch
from torch import Tensor
from torch.nn import functional as F

Scalar = float | Tensor

# An anchor of 0 or more is the image's class.
ANCHOR_UNKNOWN = -1
ANCHOR_FREE = -2
ANCHOR_KNOWN = -3

SHORTEST = 1e-12  # A shorter embedding has no direction: it counts as zero and gets no gradient.


def _wide(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def unit(rows: Tensor) -> Tensor:
    """Rows scaled to length 1, in their own dtype."""
    wide = _wide(rows)
    length = torch.linalg.vector_norm(wide, dim=1, keepdim=True)
    return (wide * ((length >= SHORTEST) / length.clamp_min(SHORTEST))).to(rows.dtype)


def _logits(rows: Tensor, columns: Tensor, scale: Scalar) -> Tensor:
    return _wide(rows @ columns.to(rows.dtype).T) * scale


def _histogram(label: Tensor, chosen: Tensor, classes: int) -> Tensor:
    return label.new_zeros(classes).scatter_add(0, label, chosen.long())


def classify(image: Tensor, text: Tensor, scale: Scalar) -> tuple[Tensor, Tensor]:
    logits = _logits(unit(image), unit(text), scale).detach()
    top, label = logits.max(dim=1)
    return label, (top - logits.logsumexp(dim=1)).exp()


def open_set_loss(
    view1: Tensor,
    view2: Tensor,
    text: Tensor,
    scale: Scalar,
    threshold_in: Tensor,
    threshold_out: Tensor,
    delta_in: float = 0.95,
    delta_out: float = 0.5,
    anchors: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    batch, classes = view1.shape[0], text.shape[0]
    logits = _logits(unit(torch.cat([view1, view2])), unit(text), scale)  # [2B, K]
    total = logits.logsumexp(dim=1)

    top, label = logits.detach().max(dim=1)
    confidence = (top - total.detach()).exp()
    count_in = _histogram(label, confidence >= delta_in, classes)
    count_out = _histogram(label, 1 - confidence >= delta_out, classes)
    is_in = confidence >= threshold_in[label]
    is_out = 1 - confidence >= threshold_out[label]
    if anchors is not None:
        anchor = anchors.repeat(2)
        label = torch.where(anchor >= 0, anchor, label)
        is_in = (anchor >= 0) | (is_in & (anchor != ANCHOR_UNKNOWN))
        is_out = (anchor == ANCHOR_UNKNOWN) | (is_out & (anchor == ANCHOR_FREE))

    # Each row is taught by the other view of its image.
    target, is_in, is_out = label.roll(batch)[:, None], is_in.roll(batch), is_out.roll(batch)
    loss_in = ((total - logits.gather(1, target)[:, 0]) * is_in).mean()
    others = logits.scatter(1, target, -torch.inf).logsumexp(dim=1) if classes > 1 else total
    loss_out = ((total - others) * is_out).mean()
    return loss_in, loss_out, count_in, count_out


def nt_xent(view1: Tensor, view2: Tensor, temperature: Scalar) -> Tensor:
    rows = unit(torch.cat([view1, view2]))
    index = torch.arange(rows.shape[0], device=rows.device)
    logits = _logits(rows, rows, 1 / temperature).masked_fill(index[:, None] == index, -torch.inf)
    return F.cross_entropy(logits, index.roll(view1.shape[0]))


def paired_loss(rows: Tensor, columns: Tensor, scale: Scalar, normalise: bool, both_ways: bool, offset: int) -> Tensor:
    """Cross-entropy of row i against column i + offset, averaged with that of the columns if `both_ways`."""
    logits = _logits(unit(rows), unit(columns), scale) if normalise else _logits(rows, columns, scale)
    target = torch.arange(rows.shape[0], device=rows.device) + offset
    loss = F.cross_entropy(logits, target)
    return (loss + F.cross_entropy(logits.T, target)) / 2 if both_ways else loss


def clip_loss(image: Tensor, text: Tensor, scale: Scalar) -> Tensor:
    return paired_loss(image, text, scale, normalise=True, both_ways=True, offset=0)


def class_weights(counts: Tensor, gamma: float) -> Tensor:
    """The factor beta that lowers the thresholds of rarely chosen classes."""
    most = counts.max()
    return torch.where(most > 0, (counts / most + gamma) / (1 + gamma), 1.0)
