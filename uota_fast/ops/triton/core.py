"""The streaming core that every loss shares: a tile of logits, and log-sum-exps that merge.

Operands are padded to whole tiles, so loads need no masks. Each row of one was scaled by a power of two, which rounds
nothing, and keeps a factor from 1 to 2 that takes it to unit length: half-precision logits are as exact as fp32 ones.
Strips hold weights times both factors times GAIN. Logits are in bits, so that an exponential is one instruction.
"""

import math

import triton
import triton.language as tl

from uota_fast.ops import tiles

TILE = tl.constexpr(128)
ABSENT = tl.constexpr(tiles.ABSENT)
NATS_PER_BIT = tl.constexpr(math.log(2))
NO_LABEL = tl.constexpr(2**31 - 1)
GAIN = tl.constexpr(2048.0)  # lifts small weights out of fp16's subnormal range; the largest is 8 * GAIN
_GROUP = tl.constexpr(16)  # tiles one below the other that run together, and share their columns in L2


@triton.jit
def tile_place(down: tl.tensor, across: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's tile, counted down and across."""
    program = tl.program_id(0)
    first = program // (across * _GROUP) * _GROUP
    height = tl.minimum(down - first, _GROUP)
    within = program % (across * _GROUP)
    return first + within % height, within // height


@triton.jit
def tile_logits(
    rows: tl.tensor,
    row_factors: tl.tensor,
    top: tl.tensor,
    columns: tl.tensor,
    column_factors: tl.tensor,
    left: tl.tensor,
    scale: tl.tensor,
    FEATURES: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    lane, feature = tl.arange(0, TILE), tl.arange(0, STEP)
    row_block = rows + top.to(tl.int64) * FEATURES + (lane[:, None] * FEATURES + feature[None, :])
    column_block = columns + left.to(tl.int64) * FEATURES + (lane[None, :] * FEATURES + feature[:, None])
    dots = tl.zeros((TILE, TILE), tl.float32)
    for at in range(0, FEATURES, STEP):
        dots = tl.dot(tl.load(row_block + at), tl.load(column_block + at), dots, input_precision=PRECISION)
    row_scale = tl.load(row_factors + top + lane) * (tl.load(scale) / NATS_PER_BIT)
    return dots * row_scale[:, None] * tl.load(column_factors + left + lane)[None, :]


@triton.jit
def tile_in_strip(strip: tl.tensor, down: tl.tensor, along: tl.tensor, across: tl.tensor) -> tl.tensor:
    lane = tl.arange(0, TILE)
    return strip + (down * TILE + lane[:, None]).to(tl.int64) * (across * TILE) + (along * TILE + lane[None, :])


@triton.jit
def log_sum(logits: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    top = tl.max(logits, AXIS)
    return top + tl.log2(tl.sum(tl.exp2(logits - tl.expand_dims(top, AXIS)), AXIS))


@triton.jit
def log_add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b) + tl.log2(1.0 + tl.exp2(-tl.abs(a - b)))


@triton.jit
def split_at_peak(logits: tl.tensor, labels: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's largest logit, its first label, and the row without it."""
    top = tl.max(logits, 1)
    label = tl.min(tl.where(logits == top[:, None], labels, NO_LABEL), 1)
    return top, label, tl.where(labels == label[:, None], ABSENT, logits)
