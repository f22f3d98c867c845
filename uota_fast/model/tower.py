"""CLIP's frozen image tower, with or without adapters, on the engine that suits the device."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uota_fast.errors import UotaError
from uota_fast.model.adapters import make_adapters
from uota_fast.model.plain import PlainEngine

if TYPE_CHECKING:
    from uota_fast.model.clip import Clip

ENGINES = ("auto", "plain", "fused")
PRECISIONS = ("auto", "fp32", "bf16", "fp8", "int8")


class Tower(nn.Module):
    """Its parameters, and so its state_dict, are the adapters alone."""

    def __init__(
        self,
        clip: Clip,
        *,
        adapters: bool = False,
        device: str | torch.device = "cpu",
        engine: str = "auto",
        precision: str = "auto",
    ) -> None:
        super().__init__()
        self.clip = clip
        self.device = torch.device(device)
        self.checkpointing = False
        if engine not in ("auto", "plain") or precision not in ("auto", "fp32", "bf16"):
            raise UotaError(f"The {engine} engine cannot run in {precision} on {self.device}.")
        if precision == "auto":
            has_bf16 = self.device.type == "cuda" and torch.cuda.get_device_capability(self.device) >= (8, 0)
            precision = "bf16" if has_bf16 else "fp32"
        self.engine, self.precision = "plain", precision
        self.adapters = make_adapters(clip.model.visual, clip.size).to(self.device) if adapters else None
        dtype = torch.float32 if precision == "fp32" else torch.bfloat16
        mean, std = torch.tensor(clip.mean), torch.tensor(clip.std)
        # A bound method is not registered as a submodule, which keeps frozen weights out of checkpoints and DDP.
        self._features = PlainEngine(clip.model.visual, mean, std, self.adapters, self.device, dtype).forward

    @property
    def key(self) -> str:
        """Names the embeddings of a tower without adapters, for caches."""
        return f"{self.clip.key}-{self.engine}-{self.precision}"

    def forward(self, pixels: Tensor) -> Tensor:
        """Unnormalised fp32 features [B, D] of pixels [B, 3, S, S] in 0..1."""
        return self._features(pixels, self.checkpointing)

    @torch.no_grad()
    def embed(self, images: Tensor) -> Tensor:
        """Unit fp32 embeddings [B, D] of uint8 images [B, S, S, 3], both on the CPU."""
        pixels = images.to(self.device).permute(0, 3, 1, 2) / 255
        return F.normalize(self(pixels), dim=-1).cpu()
