"""Every block but the last, forward and backward. Only the adapters get weight gradients."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from uota_fast.model.folded import FoldedBlock, FoldedViT
from uota_fast.model.fused.adapter import adapt, adapt_backward
from uota_fast.model.fused.attention import attend, attend_backward
from uota_fast.model.fused.mlp import contract_backward, expand
from uota_fast.model.fused.stream import FP8, NORMED_SCALE, Stream, add_norm, norm_backward, quantise_rows
from uota_fast.model.fused.weights import prepare


class Saved(NamedTuple):
    """What a block's backward needs besides its input: six times the stream's size."""

    qkv: Tensor
    lses: Tensor
    middle_normed: Tensor
    middle_moments: Tensor
    slopes: Tensor


class Trunk:
    def __init__(
        self,
        vit: FoldedViT,
        blocks: Iterable[FoldedBlock],
        device: torch.device,
        dtype: torch.dtype,
        fp8: bool,
        trainable: bool,
    ) -> None:
        self.tokens, self.eps, self.quick_gelu, self.fp8 = vit.tokens, vit.eps, vit.quick_gelu, fp8
        # No adapter comes before the first block, so no gradient passes through it.
        self.weights = [prepare(block, device, dtype, fp8, trainable and i > 0) for i, block in enumerate(blocks)]

    def __call__(self, x: Tensor, adapters: Tensor | None, checkpointing: bool) -> tuple[Tensor, Tensor]:
        """All tokens normalised [rows, width], and the class tokens as they are, in fp32. `adapters` is a row each."""
        if adapters is not None and adapters.requires_grad:
            return _Differentiable.apply(self, x, adapters, checkpointing)
        return self.forward(x, None if adapters is None else adapters.to(x.dtype), None, False)

    def forward(
        self, x: Tensor, adapters: Tensor | None, tape: list[Tensor] | None, checkpointing: bool
    ) -> tuple[Tensor, Tensor]:
        stream, operand = add_norm(x, None, self.eps, self.fp8)
        for index in range(len(self.weights)):
            save = tape is not None and index > 0 and not checkpointing
            stream, hidden, saved = self._widen(index, stream, operand, save)
            x = self.weights[index][0].contract(hidden)
            del hidden
            if adapters is None:
                stream, operand = add_norm(x, stream, self.eps, self.fp8)
                continue
            x, narrows = adapt(x, stream, adapters[index])
            stream, operand = add_norm(x, None, self.eps, self.fp8)
            if tape is not None:
                tape.extend([*(saved or ()), narrows, *stream])
        mean, deviation = stream.moments[:, :: self.tokens, None]
        return stream.normed, stream.normed[:: self.tokens] * deviation + mean

    def _widen(self, index: int, stream: Stream, operand: Tensor, save: bool) -> tuple[Stream, Tensor, Saved | None]:
        """A block up to its activation."""
        weights = self.weights[index][0]
        qkv = weights.qkv(operand)
        attended, lses = attend(qkv, self.tokens, weights.attended_scale)
        middle, operand = add_norm(weights.out(attended), stream, self.eps, self.fp8)
        hidden, slopes = expand(operand, weights.expand, weights.hidden_scale, self.quick_gelu, save)
        return middle, hidden, None if slopes is None else Saved(qkv, lses, *middle, slopes)

    def backward(
        self, normed_grad: Tensor, class_grad: Tensor, adapters: Tensor, tape: list[Tensor], checkpointing: bool
    ) -> Tensor:
        def take(count: int) -> list[Tensor]:
            return [tape.pop() for _ in range(count)][::-1]

        adapters_grad = torch.empty_like(adapters, dtype=torch.float32)
        grad = torch.zeros_like(normed_grad)
        grad[:: self.tokens] = class_grad
        for index in reversed(range(len(self.weights))):
            narrows, normed, moments = take(3)
            stream = Stream(normed, moments)
            grad = norm_backward(grad, normed_grad, stream)
            grad = adapt_backward(grad, stream, narrows, adapters[index], adapters_grad[index])
            if index > 0:
                saved = (
                    self._recompute(index, Stream(*tape[-2:])) if checkpointing else Saved(*take(len(Saved._fields)))
                )
                grad, normed_grad = self._block_backward(index, grad, saved)
        return adapters_grad

    def _recompute(self, index: int, stream: Stream) -> Saved:
        operand = (stream.normed * NORMED_SCALE.value).to(FP8) if self.fp8 else stream.normed
        saved = self._widen(index, stream, operand, save=True)[2]
        assert saved is not None
        return saved

    def _block_backward(self, index: int, grad: Tensor, saved: Saved) -> tuple[Tensor, Tensor]:
        """The gradients that reach the block's input around attention, and through it up to the LayerNorm."""
        weights = self.weights[index][1]
        assert weights is not None
        # The MLP's backward is linear in each row, so a row's scale is put back only after both products.
        operand, row_scale = quantise_rows(grad) if self.fp8 else (grad, None)
        normed_grad = weights.expand(contract_backward(operand, weights.contract, saved.slopes))
        grad = norm_backward(grad, normed_grad, Stream(saved.middle_normed, saved.middle_moments), row_scale)
        del operand, normed_grad
        return grad, weights.qkv(attend_backward(weights.out(grad), saved.qkv, saved.lses))


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trunk: Trunk, x: Tensor, adapters: Tensor, checkpointing: bool) -> tuple[Tensor, Tensor]:
        tape: list[Tensor] = []
        adapters = adapters.to(x.dtype)
        outputs = trunk.forward(x, adapters, tape, checkpointing)
        ctx.trunk, ctx.checkpointing = trunk, checkpointing
        ctx.save_for_backward(adapters, *tape)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, normed_grad: Tensor, class_grad: Tensor) -> tuple[None, None, Tensor, None]:
        adapters, *tape = ctx.saved_tensors
        with torch.autocast("cuda", enabled=False):
            grad = ctx.trunk.backward(normed_grad.contiguous(), class_grad, adapters, tape, ctx.checkpointing)
        return None, None, grad, None
