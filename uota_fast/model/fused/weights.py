"""A block's frozen matrices, cast, scaled and transposed once.

fp8 needs no measured range and no pass to find one. A product's input rows have a known length (LayerNorm fixes it
going forward, and one kernel does going back), so Cauchy-Schwarz bounds each output column. Attention averages its
values and GELU only shrinks, so the bounds survive both, and the scales that they give fold into the next weights.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from uota_fast.model.folded import Affine, FoldedBlock
from uota_fast.model.fused.stream import FP8, FP8_BOUND, NORMED_SCALE
from uota_fast.model.fused.support import HEAD_WIDTH

MAX_SLOPE = 1.13


class Product:
    """`x @ weight.T + bias` by cuBLASLt, in `dtype`. With `fp8`, x must be e4m3."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, fp8: bool = False) -> None:
        self.dtype = dtype
        self.bias = None if bias is None else bias.to(dtype)
        self.scale: Tensor | None = None
        if fp8:
            # One scale for the matrix is enough for a floating-point format, and gets cuBLASLt's fastest kernels.
            self.scale = weight.abs().max().clamp(min=1e-20) / FP8_BOUND.value
            self._one = torch.ones_like(self.scale)
            self.weight = (weight / self.scale).contiguous().to(FP8)
        else:
            self.weight = weight.to(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        if self.scale is None:
            return F.linear(x, self.weight, self.bias)
        return torch._scaled_mm(x, self.weight.T, self._one, self.scale, self.bias, None, self.dtype, True)


@dataclass
class ForwardWeights:
    qkv: Product
    out: Product
    expand: Product
    contract: Product
    attended_scale: Tensor | None = None
    hidden_scale: Tensor | None = None


@dataclass
class BackwardWeights:
    qkv: Product
    out: Product
    expand: Product
    contract: Product


def prepare(
    block: FoldedBlock, device: torch.device, dtype: torch.dtype, fp8: bool, backward: bool
) -> tuple[ForwardWeights, BackwardWeights | None]:
    qkv, out, expand, contract = (Affine(weight.to(device), bias.to(device)) for weight, bias in block)
    # Scores come out of the product ready for exp2.
    factor = torch.ones_like(qkv.bias)
    factor[: len(out.bias)] = math.log2(math.e) / math.sqrt(HEAD_WIDTH)
    block = FoldedBlock(Affine(qkv.weight * factor[:, None], qkv.bias * factor), out, expand, contract)

    products = [Product(weight, bias, dtype) for weight, bias in block]
    forward = _forward_fp8(block, dtype) if fp8 else ForwardWeights(*products)  # type: ignore[arg-type]
    if not backward:
        return forward, None
    back = BackwardWeights(*(Product(product.weight.T, None, dtype) for product in products))
    if fp8:
        # Attention's gradients have no such bound, and a pass to scale them would cost what fp8 saves.
        scale = _scale_for(MAX_SLOPE * FP8_BOUND.value * contract.weight.norm(dim=0))
        back.contract = Product((contract.weight * scale).T, None, dtype, fp8)
        back.expand = Product(expand.weight.T / scale, None, dtype, fp8)
    return forward, back


def _forward_fp8(block: FoldedBlock, dtype: torch.dtype) -> ForwardWeights:
    width = len(block.out.bias)
    attended_scale, hidden_scale = (
        _scale_for(math.sqrt(width) * weight.norm(dim=1) + bias.abs())
        for weight, bias in (block.qkv.rows(2 * width, 3 * width), block.expand)
    )
    input_scales = NORMED_SCALE.value, attended_scale, NORMED_SCALE.value, hidden_scale
    qkv, out, expand, contract = (
        Product(weight / scale, bias, dtype, fp8=True)
        for (weight, bias), scale in zip(block, input_scales, strict=True)
    )
    return ForwardWeights(qkv, out, expand, contract, attended_scale, hidden_scale)


def _scale_for(bound: Tensor) -> Tensor:
    return FP8_BOUND.value / bound.clamp(min=1e-12)
