"""The plain engine: any open_clip image tower through its own forward."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from uota_fast.model.adapters import AdaptedBlock, attach

if TYPE_CHECKING:
    from uota_fast.model.clip import Clip


class PlainEngine(nn.Module):
    """Pixels in 0..1 to features, under autocast where `dtype` is bf16."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        clip: Clip,
        adapters: nn.ModuleList | None = None,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self.dtype = dtype
        self.checkpointing = False
        self.register_buffer("mean", torch.tensor(clip.mean, device=device).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(clip.std, device=device).view(3, 1, 1))
        self.visual = _frozen_copy(clip.model.visual, device, dtype)
        if adapters is not None:
            attach(self.visual, adapters)
        self.eval()

    def forward(self, pixels: Tensor, checkpointing: bool = False) -> Tensor:
        if checkpointing != self.checkpointing:
            for module in self.modules():
                if isinstance(module, AdaptedBlock | PlainEngine):
                    module.checkpointing = checkpointing
        pixels = (pixels - self.mean) / self.std
        if self.dtype == torch.float32:
            return self._pooled(pixels)
        # Autocast's cache of cast weights does not survive capture in a CUDA graph.
        with torch.autocast(pixels.device.type, self.dtype, cache_enabled=False):
            return self._pooled(pixels).float()

    def _pooled(self, pixels: Tensor) -> Tensor:
        output = self.visual(pixels)
        if isinstance(output, dict):  # captioning models also return their tokens
            return output["pooled"]
        return output[0] if isinstance(output, tuple) else output


def _frozen_copy(visual: nn.Module, device: torch.device | str, dtype: torch.dtype) -> nn.Module:
    """New modules around the same memory where possible; matrices are cast once rather than on every step."""
    moved: dict[int, Tensor] = {id(buffer): buffer.to(device) for buffer in visual.buffers()}
    for name, weight in visual.named_parameters():
        is_matrix = weight.ndim in (2, 4) and name.endswith("weight")
        moved[id(weight)] = nn.Parameter(weight.detach().to(device, dtype if is_matrix else None), requires_grad=False)
    return copy.deepcopy(visual, moved)
