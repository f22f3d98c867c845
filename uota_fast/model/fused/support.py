"""What the fused engine needs of the machine and the model."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch

from uota_fast.model.folded import FoldedViT, can_fold

if TYPE_CHECKING:
    from uota_fast.model.clip import Clip

HEAD_WIDTH = 64
MAX_WIDTH = 3136


def obstacle(clip: Clip, device: torch.device, precision: str) -> str | None:
    """Why the fused engine cannot run, as the end of a sentence; None if it can."""
    if precision not in ("auto", "bf16", "fp8"):
        return f"runs in bf16 or fp8, not in {precision}"
    on_nvidia = device.type == "cuda" and torch.version.hip is None
    capability = torch.cuda.get_device_capability(device) if on_nvidia else (0, 0)
    if precision == "fp8" and capability < (8, 9):
        return "needs an NVIDIA GPU of the Ada or Hopper generation or later for fp8"
    if capability < (8, 0):
        return "needs an NVIDIA GPU of the Ampere generation or later"
    if find_spec("triton") is None:
        return "needs Triton, which is not installed"
    if not can_fold(clip.model.visual) or not _fits_the_tiles(FoldedViT(clip)):
        return f"runs only CLIP ViTs whose heads are {HEAD_WIDTH} wide, such as ViT-B-32, ViT-B-16 and ViT-L-14"
    return None


def _fits_the_tiles(vit: FoldedViT) -> bool:
    return vit.width == vit.heads * HEAD_WIDTH and vit.width <= MAX_WIDTH and vit.hidden % 16 == 0 and vit.depth > 1
