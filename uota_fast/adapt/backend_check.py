"""A check, before hours of training rest on it, that the fused objective is right on this GPU."""

import torch
from torch import Tensor

from uota_fast import progress
from uota_fast.ops import ANCHOR_KNOWN, UOTALoss

_TOLERANCE = 1e-2  # a wrong kernel is off by far more; the tests hold the tight bounds


def checked_backend(backend: str, device: torch.device, batch_size: int, text: Tensor) -> str:
    """`backend`, unless it is "auto" and that disagrees with the reference at this shape."""
    if backend != "auto":
        return backend
    plain = _loss_and_gradient("reference", batch_size, text.to(device))
    try:
        pairs = zip(_loss_and_gradient("auto", batch_size, text.to(device)), plain, strict=True)
        if all((ours - right).norm() <= _TOLERANCE * right.norm() + 1e-6 for ours, right in pairs):
            return backend
        fault = "it disagrees with the reference"
    except Exception as error:  # a failed launch, or any of Triton's compile errors
        fault = str(error).strip().partition("\n")[0]
    progress.notice(f"The fused loss fails on {device} ({fault}), so training uses the reference. Please report this.")
    return "reference"


def _loss_and_gradient(backend: str, batch_size: int, text: Tensor) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    views = torch.randn(2, batch_size, text.shape[1], generator=generator).to(text.device).requires_grad_()
    criterion = UOTALoss(len(text), batch_size, backend=backend, distributed=False).to(text.device)
    anchors = torch.randint(ANCHOR_KNOWN, min(3, len(text)), (batch_size,), generator=generator).to(text.device)
    loss = criterion(views[0], views[1], text, 100.0, anchors)
    return loss.detach(), torch.autograd.grad(loss, views)[0]
