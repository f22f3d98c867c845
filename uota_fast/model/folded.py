"""A frozen open_clip ViT as bare affine maps, with LayerNorm's affine and LayerScale folded into them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from uota_fast.model.clip import Clip


class Affine(NamedTuple):
    weight: Tensor  # [out, in]
    bias: Tensor  # [out]

    def after_norm(self, norm: nn.LayerNorm) -> Affine:
        """The same map for inputs that are normalised but not yet scaled and shifted."""
        # A sum along rows, unlike a BLAS product, has the same bits for any number of threads.
        return Affine(self.weight * norm.weight, self.bias + (self.weight * norm.bias).sum(1))

    def scaled(self, layer_scale: nn.Module) -> Affine:
        gamma = getattr(layer_scale, "gamma", None)
        return self if gamma is None else Affine(self.weight * gamma[:, None], self.bias * gamma)

    def rows(self, start: int, stop: int) -> Affine:
        return Affine(self.weight[start:stop], self.bias[start:stop])


class FoldedBlock(NamedTuple):
    qkv: Affine
    out: Affine
    expand: Affine
    contract: Affine


def can_fold(visual: Any) -> bool:
    """Whether this is the classic CLIP ViT: pre-norm blocks, GELU or QuickGELU, and a class token as output."""
    if type(visual).__name__ != "VisionTransformer" or visual.attn_pool is not None or visual.pool_type != "tok":
        return False
    if visual.image_size[0] != visual.image_size[1] or visual.image_size[0] % visual.patch_size[0]:
        return False
    return isinstance(visual.ln_pre, nn.LayerNorm) and all(
        type(block).__name__ == "ResidualAttentionBlock"
        and type(block.mlp.gelu).__name__ in ("GELU", "QuickGELU")
        and getattr(block.mlp.gelu, "approximate", "none") == "none"
        for block in visual.transformer.resblocks
    )


class FoldedViT:
    """Takes pixels in 0..1, cut into patches whose values run by row, column and channel."""

    def __init__(self, clip: Clip) -> None:
        visual: Any = clip.model.visual
        self._blocks = visual.transformer.resblocks
        first = self._blocks[0]
        self.depth = len(self._blocks)
        self.tokens, self.width = visual.positional_embedding.shape
        self.hidden: int = first.mlp.c_fc.out_features
        self.heads: int = first.attn.num_heads
        self.eps: float = first.ln_1.eps
        self.quick_gelu = type(first.mlp.gelu).__name__ == "QuickGELU"
        self.patch_size: int = visual.patch_size[0]
        self.grid: int = visual.grid_size[0]

        # The mean is subtracted from the pixels instead of being folded in: low precision would cancel badly.
        self.mean = torch.tensor(clip.mean)
        self.patch: Tensor = (visual.conv1.weight.permute(0, 2, 3, 1) / torch.tensor(clip.std)).flatten(1)
        self.position: Tensor = visual.positional_embedding.detach().clone()
        self.position[0] += visual.class_embedding
        self.gain: Tensor = visual.ln_pre.weight
        self.shift: Tensor = visual.ln_pre.bias
        self.project = Affine(visual.proj.T, torch.zeros(visual.proj.shape[1])).after_norm(visual.ln_post)

    def blocks(self) -> Iterator[FoldedBlock]:
        """One at a time, so that no second fp32 copy of the tower is held."""
        for block in self._blocks:
            attention, mlp = block.attn, block.mlp
            yield FoldedBlock(
                Affine(attention.in_proj_weight, attention.in_proj_bias).after_norm(block.ln_1),
                Affine(attention.out_proj.weight, attention.out_proj.bias).scaled(block.ls_1),
                Affine(mlp.c_fc.weight, mlp.c_fc.bias).after_norm(block.ln_2),
                Affine(mlp.c_proj.weight, mlp.c_proj.bias).scaled(block.ls_2),
            )
