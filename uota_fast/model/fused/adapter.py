"""A block's last residual sum and its adapter in one kernel, and their gradients.

An adapter's parameters are one vector, in BlockAdapter's order: down's weight and bias, then up's. The adapter's input
is not saved: the weight gradients recover it from the output, which the next block saves anyway.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from uota_fast.model import adapters
from uota_fast.model.fused.activation import gelu
from uota_fast.model.fused.stream import Stream, restore
from uota_fast.model.fused.tiles import TILES

NARROW = tl.constexpr(adapters.BOTTLENECK)
SPLITS = 16  # partial sums of the weight gradients, added in a fixed order


@triton.jit
def _down_at(column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.arange(0, NARROW)[:, None] * WIDTH + column[None, :]


@triton.jit
def _down_bias_at(WIDTH: tl.constexpr) -> tl.tensor:
    return NARROW * WIDTH + tl.arange(0, NARROW)


@triton.jit
def _up_at(column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return NARROW * (WIDTH + 1) + column[:, None] * NARROW + tl.arange(0, NARROW)[None, :]


@triton.jit
def _up_bias_at(column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return NARROW * (2 * WIDTH + 1) + column


@triton.jit
def _narrow_at(row: tl.tensor) -> tl.tensor:
    return row * NARROW + tl.arange(0, NARROW)[None, :]


@triton.jit
def _load(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, inside, other=0.0)


@triton.jit(do_not_specialize=["rows"])
def _adapt(
    branch: tl.tensor,
    normed: tl.tensor,
    moments: tl.tensor,
    adapter: tl.tensor,
    out: tl.tensor,
    narrows: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = row < rows
    mean, deviation = _load(moments + row, inside), _load(moments + rows + row, inside)

    narrow = tl.zeros((ROWS, NARROW), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        at = row * WIDTH + column[None, :]
        x = restore(_load(normed + at, inside), mean, deviation) + _load(branch + at, inside).to(tl.float32)
        narrow = tl.dot(x.to(dtype), tl.load(adapter + _down_at(column, WIDTH)).T, narrow)
    narrow = (narrow + tl.load(adapter + _down_bias_at(WIDTH)).to(tl.float32)[None, :]).to(dtype)
    tl.store(narrows + _narrow_at(row), narrow, inside)
    active = gelu(narrow.to(tl.float32), False)[0].to(dtype)

    # Backwards, since the columns read last are the likeliest to be still in L2.
    for start in range(0, WIDTH, COLUMNS):
        column = WIDTH - COLUMNS - start + tl.arange(0, COLUMNS)
        at = row * WIDTH + column[None, :]
        x = restore(_load(normed + at, inside), mean, deviation) + _load(branch + at, inside).to(tl.float32)
        x += tl.load(adapter + _up_bias_at(column, WIDTH)).to(tl.float32)[None, :]
        tl.store(out + at, tl.dot(active, tl.load(adapter + _up_at(column, WIDTH)).T, x), inside)


@triton.jit(do_not_specialize=["rows"])
def _adapt_backward(
    out_grad: tl.tensor,
    narrows: tl.tensor,
    adapter: tl.tensor,
    actives: tl.tensor,
    narrow_grads: tl.tensor,
    grad: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = row < rows
    active_grad = tl.zeros((ROWS, NARROW), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        g = _load(out_grad + row * WIDTH + column[None, :], inside)
        active_grad = tl.dot(g, tl.load(adapter + _up_at(column, WIDTH)), active_grad)
    active, slope = gelu(_load(narrows + _narrow_at(row), inside).to(tl.float32), False)
    narrow_grad = (active_grad * slope).to(grad.dtype.element_ty)
    tl.store(actives + _narrow_at(row), active, inside)
    tl.store(narrow_grads + _narrow_at(row), narrow_grad, inside)

    for start in range(0, WIDTH, COLUMNS):
        column = WIDTH - COLUMNS - start + tl.arange(0, COLUMNS)
        at = row * WIDTH + column[None, :]
        skipped = _load(out_grad + at, inside).to(tl.float32)
        tl.store(grad + at, tl.dot(narrow_grad, tl.load(adapter + _down_at(column, WIDTH)), skipped), inside)


@triton.jit(do_not_specialize=["rows"])
def _weight_gradients(
    out_grad: tl.tensor,
    out_normed: tl.tensor,
    out_moments: tl.tensor,
    actives: tl.tensor,
    narrow_grads: tl.tensor,
    adapter: tl.tensor,
    partial: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    up = tl.load(adapter + _up_at(column, WIDTH))
    up_bias = tl.load(adapter + _up_bias_at(column, WIDTH)).to(tl.float32)[None, :]
    down_grad, up_grad = tl.zeros((NARROW, COLUMNS), tl.float32), tl.zeros((COLUMNS, NARROW), tl.float32)
    # The biases' gradients are column sums. As products with ones, they need no exchange between warps.
    ones = tl.full((ROWS, 16), 1.0, tl.float32).to(up.dtype)
    down_bias_grad, up_bias_grad = tl.zeros((NARROW, 16), tl.float32), tl.zeros((COLUMNS, 16), tl.float32)

    for top in range(tl.program_id(1) * ROWS, rows, tl.num_programs(1) * ROWS):
        row = (top + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        inside, at = row < rows, row * WIDTH + column[None, :]
        g, active = _load(out_grad + at, inside), _load(actives + _narrow_at(row), inside)
        narrow_grad = _load(narrow_grads + _narrow_at(row), inside)
        mean, deviation = _load(out_moments + row, inside), _load(out_moments + rows + row, inside)
        change = tl.dot(active, up.T)
        x = restore(_load(out_normed + at, inside), mean, deviation) - up_bias - change
        x = x.to(up.dtype)
        up_grad = tl.dot(g.T, active, up_grad)
        down_bias_grad = tl.dot(narrow_grad.T, ones, down_bias_grad)
        up_bias_grad = tl.dot(g.T, ones, up_bias_grad)
        down_grad = tl.dot(narrow_grad.T, x, down_grad)

    partial += tl.program_id(1) * (NARROW * (2 * WIDTH + 1) + WIDTH)
    tl.store(partial + _down_at(column, WIDTH), down_grad)
    tl.store(partial + _up_at(column, WIDTH), up_grad)
    tl.store(partial + _up_bias_at(column, WIDTH), tl.sum(up_bias_grad, 1) / 16)
    if tl.program_id(0) == 0:
        tl.store(partial + _down_bias_at(WIDTH), tl.sum(down_bias_grad, 1) / 16)


def _launch(kernel: triton.JITFunction, first: Tensor, *arrays: Tensor, splits: int | None = None) -> None:
    tile = TILES["adapter_weights" if splits else "adapter"]
    rows, width = first.shape
    columns = tile.columns if width % tile.columns == 0 else 64  # a width is a whole number of heads
    grid = (width // columns, splits) if splits else (triton.cdiv(rows, tile.rows),)
    kernel[grid](first, *arrays, rows, width, tile.rows, columns, **tile.launch)


def adapt(branch: Tensor, stream: Stream, adapter: Tensor) -> tuple[Tensor, Tensor]:
    """The adapter's output for `stream + branch`, and its bottleneck before the activation."""
    out, narrows = torch.empty_like(branch), branch.new_empty(len(branch), NARROW.value)
    _launch(_adapt, branch, *stream, adapter, out, narrows)
    return out, narrows


def adapt_backward(out_grad: Tensor, out: Stream, narrows: Tensor, adapter: Tensor, adapter_grad: Tensor) -> Tensor:
    """The gradient of the adapter's input. That of its parameters is written to `adapter_grad`, in fp32."""
    actives, narrow_grads, grad = torch.empty_like(narrows), torch.empty_like(narrows), torch.empty_like(out_grad)
    _launch(_adapt_backward, out_grad, narrows, adapter, actives, narrow_grads, grad)
    splits = min(SPLITS, triton.cdiv(len(grad), TILES["adapter_weights"].rows))
    partial = adapter_grad.new_empty(splits, len(adapter))
    _launch(_weight_gradients, out_grad, *out, actives, narrow_grads, adapter, partial, splits=splits)
    torch.sum(partial, 0, out=adapter_grad)
    return grad
