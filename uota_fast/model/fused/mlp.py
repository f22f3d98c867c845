"""The two products that end in the MLP's wide layer, with the activation or its backward in the epilogue.

The backward needs only the activation's slope, so that is what is saved, in one byte.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from uota_fast.model.fused.activation import gelu
from uota_fast.model.fused.tiles import TILES, architecture
from uota_fast.model.fused.weights import Product

# Slopes lie in -0.13..1.13. Steps of 1/200 are as fine as bf16's near 1, and hold 0 and 1 exactly.
SLOPE_STEPS = tl.constexpr(200.0)
SLOPE_ZERO = tl.constexpr(26.0)
STEP_BYTES = 128  # of each operand's rows, in one step along the inner dimension


@triton.jit
def _product_tile(
    left: tl.tensor,
    right: tl.tensor,
    rows: tl.tensor,
    INNER: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tuple:
    """This program's tile, its columns, its offsets in a [rows, WIDE] array, and the mask of those that exist."""
    # Neighbouring programs share their rows; the whole weight matrix stays in L2.
    across: tl.constexpr = (WIDE + COLUMNS - 1) // COLUMNS
    top, start = tl.program_id(0) // across * ROWS, tl.program_id(0) % across * COLUMNS
    row, column = top + tl.arange(0, ROWS)[:, None], start + tl.arange(0, COLUMNS)[None, :]
    tile = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, INNER, STEP):
        if TMA:
            x = left.load([top, k])
            weights = right.load([k, start]) if TRANSPOSED else right.load([start, k]).T
        else:
            inner = k + tl.arange(0, STEP)
            x = tl.load(left + row.to(tl.int64) * INNER + inner[None, :], row < rows, other=0.0)
            at = inner[:, None] * WIDE + column if TRANSPOSED else inner[:, None] + column * INNER
            weights = tl.load(right + at, column < WIDE, other=0.0)
        tile = tl.dot(x, weights, tile)
    return tile, column, row.to(tl.int64) * WIDE + column, (row < rows) & (column < WIDE)


@triton.jit(do_not_specialize=["rows"])
def _expand(
    left: tl.tensor,
    right: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    hidden_scale: tl.tensor,
    hidden: tl.tensor,
    slopes: tl.tensor,
    QUICK: tl.constexpr,
    rows: tl.tensor,
    INNER: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    x, column, at, inside = _product_tile(left, right, rows, INNER, WIDE, ROWS, COLUMNS, STEP, TRANSPOSED, TMA)
    if scale is not None:
        x *= tl.load(scale)
    value, slope = gelu(x + tl.load(bias + column, column < WIDE, other=0.0).to(tl.float32), QUICK)
    if slopes is not None:
        # Adding 2^23 leaves the rounded integer in the low bits, far faster than a conversion.
        code = (slope * SLOPE_STEPS + (SLOPE_ZERO + 8388608.0)).to(tl.int32, bitcast=True)
        tl.store(slopes + at, code.to(tl.uint8), inside)
    if hidden_scale is not None:
        value *= tl.load(hidden_scale + column, column < WIDE, other=0.0)
    tl.store(hidden + at, value, inside)


@triton.jit(do_not_specialize=["rows"])
def _contract_backward(
    left: tl.tensor,
    right: tl.tensor,
    scale: tl.tensor,
    slopes: tl.tensor,
    hidden_grad: tl.tensor,
    rows: tl.tensor,
    INNER: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    g, _, at, inside = _product_tile(left, right, rows, INNER, WIDE, ROWS, COLUMNS, STEP, TRANSPOSED, TMA)
    step = 1 / SLOPE_STEPS if scale is None else tl.load(scale) / SLOPE_STEPS
    tl.store(hidden_grad + at, g * (tl.load(slopes + at, inside).to(tl.float32) - SLOPE_ZERO) * step, inside)


def _launch(kernel: triton.JITFunction, x: Tensor, product: Product, *arguments: object) -> None:
    wide, inner = product.weight.shape
    tile, step = TILES["mlp"], math.gcd(inner, STEP_BYTES // x.element_size())
    transposed = not product.weight.is_contiguous()
    left, right = x, product.weight.T if transposed else product.weight
    tma = architecture() >= 90  # before Hopper, descriptors compile to scalar loads
    if tma:
        left = TensorDescriptor.from_tensor(left, [tile.rows, step])
        right = TensorDescriptor.from_tensor(right, [step, tile.columns] if transposed else [tile.columns, step])
    grid = (triton.cdiv(len(x), tile.rows) * triton.cdiv(wide, tile.columns),)
    shape = len(x), inner, wide, tile.rows, tile.columns, step, transposed, tma
    kernel[grid](left, right, product.scale, *arguments, *shape, **tile.launch)


def expand(
    x: Tensor, product: Product, hidden_scale: Tensor | None, quick_gelu: bool, save: bool
) -> tuple[Tensor, Tensor | None]:
    """`gelu(product(x)) * hidden_scale` in x's dtype, and the coded slopes if they are to be saved."""
    hidden = x.new_empty(len(x), len(product.weight))
    slopes = torch.empty_like(hidden, dtype=torch.uint8) if save else None
    _launch(_expand, x, product, product.bias, hidden_scale, hidden, slopes, quick_gelu)
    return hidden, slopes


def contract_backward(grad: Tensor, product: Product, slopes: Tensor) -> Tensor:
    """`product(grad) * slopes` in grad's dtype: the gradient just before the activation."""
    hidden_grad = torch.empty_like(slopes, dtype=grad.dtype)
    _launch(_contract_backward, grad, product, slopes, hidden_grad)
    return hidden_grad
