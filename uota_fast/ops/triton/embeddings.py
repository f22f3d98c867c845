"""Into operands and back: the normalisation and its derivative. Axis 1 of the grid is the view."""

import triton
import triton.language as tl

from uota_fast.ops import reference
from uota_fast.ops.triton.core import GAIN

ROWS = tl.constexpr(4)
_LEAST_SQUARES = tl.constexpr(reference.SHORTEST**2)


@triton.jit(do_not_specialize=["count", "padded"])
def prepare_kernel(
    first: tl.tensor,
    second: tl.tensor,
    first_stride: tl.tensor,
    second_stride: tl.tensor,
    count: tl.tensor,  # of one view
    values: tl.tensor,
    lengths: tl.tensor,
    padded: tl.tensor,
    WIDTH: tl.constexpr,  # features as they come
    FEATURES: tl.constexpr,  # and padded
    BLOCK: tl.constexpr,
    NORMALISE: tl.constexpr,
) -> None:
    index = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    row = index * tl.num_programs(1) + tl.program_id(1)
    source = first + index[:, None] * first_stride
    if tl.program_id(1) == 1:
        source = second + index[:, None] * second_stride
    real = index[:, None] < count

    inverse = tl.full((ROWS,), 1.0, tl.float32)
    if NORMALISE:
        squares = tl.zeros((ROWS,), tl.float32)
        for at in range(0, WIDTH, BLOCK):
            feature = at + tl.arange(0, BLOCK)[None, :]
            block = tl.load(source + feature, real & (feature < WIDTH), 0.0).to(tl.float32)
            squares += tl.sum(block * block, 1)
        inverse = tl.where(squares < _LEAST_SQUARES, 0.0, 1.0 / tl.sqrt_rn(tl.maximum(squares, _LEAST_SQUARES)))
    bits = inverse.to(tl.int32, bitcast=True)
    power_of_two = (bits & 0x7F800000).to(tl.float32, bitcast=True)
    tl.store(lengths + row, inverse)
    tl.store(lengths + padded + row, (bits & 0x007FFFFF | 0x3F800000).to(tl.float32, bitcast=True))
    for at in range(0, FEATURES, BLOCK):
        feature = at + tl.arange(0, BLOCK)[None, :]
        block = tl.load(source + feature, real & (feature < WIDTH), 0.0).to(tl.float32) * power_of_two[:, None]
        tl.store(values + row[:, None] * FEATURES + feature, block, feature < FEATURES)


@triton.jit(do_not_specialize=["count", "padded"], do_not_specialize_on_alignment=["upstream_in", "upstream_out"])
def finish_kernel(
    values: tl.tensor,
    lengths: tl.tensor,
    sums: tl.tensor,
    pulls: tl.tensor,  # or None
    padded: tl.tensor,
    upstream_in: tl.tensor,
    upstream_out: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    count: tl.tensor,  # of one view
    WIDTH: tl.constexpr,
    FEATURES: tl.constexpr,
    BLOCK: tl.constexpr,
    NORMALISE: tl.constexpr,
) -> None:
    index = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    row = index * tl.num_programs(1) + tl.program_id(1)
    target = first + index[:, None] * WIDTH
    if tl.program_id(1) == 1:
        target = second + index[:, None] * WIDTH
    factor = tl.load(lengths + padded + row)
    strength = tl.load(upstream_in) + tl.zeros((ROWS,), tl.float32)
    if pulls is not None:
        strength = strength * tl.load(pulls + row) - tl.load(upstream_out) * tl.load(pulls + padded + row)
    strength = strength * weight / (factor * GAIN)

    along = tl.zeros((ROWS,), tl.float32)
    for at in range(0, FEATURES, BLOCK):
        feature = at + tl.arange(0, BLOCK)[None, :]
        place, inside = row[:, None] * FEATURES + feature, feature < FEATURES
        along += tl.sum(tl.load(values + place, inside, 0.0).to(tl.float32) * tl.load(sums + place, inside, 0.0), 1)

    # Multiplying by zero still lets an infinite input show in its gradient, which loss scalers rely on.
    along = along * factor * factor * (1.0 if NORMALISE else 0.0)
    strength = strength * tl.load(scale) * tl.load(lengths + row)
    for at in range(0, FEATURES, BLOCK):
        feature = at + tl.arange(0, BLOCK)[None, :]
        place, inside = row[:, None] * FEATURES + feature, feature < FEATURES
        block = tl.load(sums + place, inside, 0.0).to(tl.float32)
        block -= tl.load(values + place, inside, 0.0).to(tl.float32) * along[:, None]
        tl.store(target + feature, block * strength[:, None], (index[:, None] < count) & (feature < WIDTH))
