"""What plain PyTorch offers: open_clip's modules under autocast, compiled, and with row-scaled e4m3 products."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uota_fast.model.adapters import make_adapters
from uota_fast.model.clip import Clip
from uota_fast.model.plain import PlainEngine


def _quantise_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / 448
    return (x / scale).to(torch.float8_e4m3fn), scale


def _product(x: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
    rows, scale = _quantise_rows(x.flatten(0, -2))
    y = torch._scaled_mm(rows, weight.T, scale, weight_scale.T, out_dtype=torch.bfloat16, use_fast_accum=True)
    return y.unflatten(0, x.shape[:-1])


class _Fp8Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Tensor, back: Tensor, back_scale: Tensor) -> Tensor:
        ctx.save_for_backward(back, back_scale)
        return _product(x, weight, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _product(grad, *ctx.saved_tensors), None, None, None, None


class Fp8Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weights = *_quantise_rows(weight), *_quantise_rows(weight.T.contiguous())
        self.bias = bias.bfloat16()

    def forward(self, x: Tensor) -> Tensor:
        return _Fp8Product.apply(x, *self.weights) + self.bias


class Fp8Block(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block = block
        self.qkv = Fp8Linear(block.attn.in_proj_weight, block.attn.in_proj_bias)
        self.out, self.expand, self.contract = (
            Fp8Linear(layer.weight, layer.bias) for layer in (block.attn.out_proj, block.mlp.c_fc, block.mlp.c_proj)
        )

    def forward(self, x: Tensor, attn_mask: None = None) -> Tensor:
        block = self.block
        q, k, v = self.qkv(block.ln_1(x)).unflatten(2, (3, block.attn.num_heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.contract(block.mlp.gelu(self.expand(block.ln_2(x))))


class PeerTower(nn.Module):
    """Has as much of Tower's interface as a step needs. Its frozen matrices are cast to bf16 once, as ours are."""

    def __init__(self, clip: Clip, adapters: bool, device: torch.device, fp8: bool) -> None:
        super().__init__()
        self.clip = clip
        self.adapters = make_adapters(clip.model.visual, clip.size).to(device) if adapters else None
        self.engine = PlainEngine(clip, self.adapters, device, torch.bfloat16)
        for name, module in list(self.engine.named_modules()):
            if fp8 and type(module).__name__ == "ResidualAttentionBlock":
                self.engine.set_submodule(name, Fp8Block(module))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.engine(pixels)
