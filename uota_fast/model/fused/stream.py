"""The residual stream, and the kernels that work along its rows.

The stream is only ever stored normalised, with each row's mean and deviation beside it. That one tensor is the next
product's input, the next residual sum's operand, and all that LayerNorm's backward needs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

FP8 = torch.float8_e4m3fn
# A normalised value is below sqrt(width), so this cannot overflow e4m3 for any width up to MAX_WIDTH.
NORMED_SCALE = tl.constexpr(8.0)
# Scales aim a known bound here. e4m3 ends at 448; the rest is room for the operands' own rounding.
FP8_BOUND = tl.constexpr(256.0)


class Stream(NamedTuple):
    normed: Tensor  # [rows, width]
    moments: Tensor  # [2, rows]: mean and deviation, in fp32


@triton.jit
def restore(normed: tl.tensor, mean: tl.tensor, deviation: tl.tensor) -> tl.tensor:
    return normed.to(tl.float32) * deviation + mean


@triton.jit
def _own_row(WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tuple:
    columns = tl.arange(0, PADDED)
    return tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH


@triton.jit
def _add_norm(
    branch: tl.tensor,
    old_normed: tl.tensor,
    old_moments: tl.tensor,
    normed: tl.tensor,
    moments: tl.tensor,
    quantised: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, rows = tl.program_id(0), tl.num_programs(0)
    at, inside = _own_row(WIDTH, PADDED)
    x = tl.load(branch + at, inside).to(tl.float32)
    if old_normed is not None:
        x += restore(tl.load(old_normed + at, inside), tl.load(old_moments + row), tl.load(old_moments + rows + row))
    mean = tl.sum(tl.where(inside, x, 0.0)) / WIDTH
    x = tl.where(inside, x - mean, 0.0)
    deviation = tl.sqrt(tl.sum(x * x) / WIDTH + EPS)
    x = (x * (1 / deviation)).to(normed.dtype.element_ty)
    tl.store(moments + row, mean)
    tl.store(moments + rows + row, deviation)
    tl.store(normed + at, x, inside)
    if quantised is not None:
        tl.store(quantised + at, x.to(tl.float32) * NORMED_SCALE, inside)


@triton.jit
def _norm_backward(
    residual_grad: tl.tensor,
    normed_grad: tl.tensor,
    row_scale: tl.tensor,
    normed: tl.tensor,
    moments: tl.tensor,
    grad: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, rows = tl.program_id(0), tl.num_programs(0)
    at, inside = _own_row(WIDTH, PADDED)
    residual = tl.load(residual_grad + at, inside).to(tl.float32)
    g = tl.load(normed_grad + at, inside, other=0.0).to(tl.float32)
    x = tl.load(normed + at, inside, other=0.0).to(tl.float32)
    scale = 1 / tl.load(moments + rows + row)
    if row_scale is not None:
        scale *= tl.load(row_scale + row)
    tl.store(grad + at, residual + scale * (g - tl.sum(g) / WIDTH - x * (tl.sum(g * x) / WIDTH)), inside)


@triton.jit
def _quantise_rows(
    source: tl.tensor, quantised: tl.tensor, row_scale: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> None:
    at, inside = _own_row(WIDTH, PADDED)
    x = tl.load(source + at, inside, other=0.0).to(tl.float32)
    # The floor covers rows whose squares underflow, as well as rows of zeros.
    scale = tl.maximum(tl.sqrt(tl.sum(x * x)), 1e-17) / FP8_BOUND
    tl.store(row_scale + tl.program_id(0), scale)
    tl.store(quantised + at, x * (1 / scale), inside)


def _row_launch(x: Tensor) -> dict[str, int]:
    padded = triton.next_power_of_2(x.shape[1])
    return {"WIDTH": x.shape[1], "PADDED": padded, "num_warps": max(1, padded // 512)}


def add_norm(branch: Tensor, stream: Stream | None, eps: float, fp8: bool) -> tuple[Stream, Tensor]:
    """The stream plus `branch`, and its normalised rows as the next product takes them."""
    result = Stream(torch.empty_like(branch), branch.new_empty(2, len(branch), dtype=torch.float32))
    quantised = torch.empty_like(branch, dtype=FP8) if fp8 else None
    _add_norm[(len(branch),)](branch, *(stream or (None, None)), *result, quantised, eps, **_row_launch(branch))
    return result, result.normed if quantised is None else quantised


def norm_backward(
    residual_grad: Tensor, normed_grad: Tensor, stream: Stream, row_scale: Tensor | None = None
) -> Tensor:
    """The stream's gradient: what skips the branch, plus what comes back through its LayerNorm."""
    grad = torch.empty_like(residual_grad)
    _norm_backward[(len(grad),)](residual_grad, normed_grad, row_scale, *stream, grad, **_row_launch(grad))
    return grad


def quantise_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Rows of length FP8_BOUND in e4m3, and the factors that restore them."""
    quantised, row_scale = torch.empty_like(x, dtype=FP8), x.new_empty(len(x), dtype=torch.float32)
    _quantise_rows[(len(x),)](x, quantised, row_scale, **_row_launch(x))
    return quantised, row_scale
