"""The fused engine: patches, the trunk on Triton kernels, then the last block for the class token alone."""

from __future__ import annotations

from itertools import islice
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uota_fast.model.folded import Affine, FoldedViT
from uota_fast.model.fused.support import HEAD_WIDTH
from uota_fast.model.fused.trunk import Trunk

if TYPE_CHECKING:
    from uota_fast.model.clip import Clip


class FusedEngine:
    """Pixels in 0..1 to fp32 features. Gradients reach the adapters, and not the pixels."""

    def __init__(
        self, clip: Clip, adapters: nn.ModuleList | None, device: torch.device, dtype: torch.dtype, fp8: bool
    ) -> None:
        self.vit = vit = FoldedViT(clip)
        self.adapters, self.dtype = adapters, dtype
        self.mean = vit.mean.to(device)
        self.padding = -vit.patch.shape[1] % 16  # tensor cores want aligned rows, and 14 x 14 x 3 is not
        self.patch = F.pad(vit.patch, (0, self.padding)).to(device, dtype)
        self.position, self.gain, self.shift = (t.to(device, dtype) for t in (vit.position, vit.gain, vit.shift))
        blocks = vit.blocks()
        self.trunk = Trunk(vit, islice(blocks, vit.depth - 1), device, dtype, fp8, trainable=adapters is not None)
        self.qkv, self.out, self.expand, self.contract, self.project = (
            Affine(weight.to(device), bias.to(device)) for weight, bias in (*next(blocks), vit.project)
        )

    def __call__(self, pixels: Tensor, checkpointing: bool = False) -> Tensor:
        with torch.cuda.device_of(pixels), torch.autocast("cuda", enabled=False):
            adapters = None
            if self.adapters is not None:
                adapters = nn.utils.parameters_to_vector(self.adapters[:-1].parameters()).view(self.vit.depth - 1, -1)
            normed, class_tokens = self.trunk(self._embed_patches(pixels.detach()), adapters, checkpointing)
            x = self._last_block(normed.view(len(pixels), self.vit.tokens, -1), class_tokens)
            if self.adapters is not None:
                x = self.adapters[-1](x)
            return F.linear(self._normalise(x), *self.project)

    def _embed_patches(self, pixels: Tensor) -> Tensor:
        grid, side = self.vit.grid, self.vit.patch_size
        patches = pixels.unflatten(2, (grid, side)).unflatten(4, (grid, side)).permute(0, 2, 4, 3, 5, 1)
        centred = torch.sub(patches, self.mean, out=pixels.new_empty(patches.shape, dtype=self.dtype))
        # The class token is a patch of zeros; its embedding is part of `position`.
        x = F.linear(F.pad(centred.view(len(pixels), grid**2, -1), (0, self.padding, 1, 0)), self.patch)
        return F.layer_norm(x.add_(self.position), x.shape[2:], self.gain, self.shift, self.vit.eps).flatten(0, 1)

    def _last_block(self, normed: Tensor, x: Tensor) -> Tensor:
        """With a single query, the key and value matrices act on it instead of on every token."""
        width, heads = self.vit.width, (self.vit.heads, HEAD_WIDTH)
        query, key, value = (self.qkv.rows(start, start + width) for start in (0, width, 2 * width))
        q = F.linear(self._normalise(x), *query).unflatten(1, heads) / HEAD_WIDTH**0.5
        tokens = normed.float()
        scores = torch.einsum("bhd,hdw->bhw", q, key.weight.unflatten(0, heads)) @ tokens.mT
        attended = torch.einsum("bhw,hdw->bhd", scores.softmax(-1) @ tokens, value.weight.unflatten(0, heads))
        x = x + F.linear(attended.flatten(1) + value.bias, *self.out)
        hidden = F.linear(self._normalise(x), *self.expand)
        hidden = hidden * torch.sigmoid(1.702 * hidden) if self.vit.quick_gelu else F.gelu(hidden)
        return x + F.linear(hidden, *self.contract)

    def _normalise(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], eps=self.vit.eps)
