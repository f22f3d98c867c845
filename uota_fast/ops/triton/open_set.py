"""Rows whose label depends on their logits: the open-set loss and classify. The rule is kernels/row_rule.h's.

One product leaves each tile's own softmax in the strip, and three numbers a row. Once the labels are known, scaling
each tile turns it into its part of the row's direction, so the product is not needed a second time.
"""

import triton
import triton.language as tl

from uota_fast.ops import reference
from uota_fast.ops.triton.core import (
    ABSENT,
    GAIN,
    NATS_PER_BIT,
    NO_LABEL,
    TILE,
    log_add,
    log_sum,
    split_at_peak,
    tile_in_strip,
    tile_logits,
    tile_place,
)

JUDGED_ROWS = tl.constexpr(8)
SCALED_ROWS = tl.constexpr(32)
_MERGED_TILES = tl.constexpr(32)
_DOT_BLOCK = tl.constexpr(256)
_UNKNOWN = tl.constexpr(reference.ANCHOR_UNKNOWN)
_FREE = tl.constexpr(reference.ANCHOR_FREE)
_KNOWN = tl.constexpr(reference.ANCHOR_KNOWN)


@triton.jit(do_not_specialize=["start", "down", "across", "classes"])
def peaks_kernel(
    rows: tl.tensor,
    row_factors: tl.tensor,
    columns: tl.tensor,
    column_factors: tl.tensor,
    scale: tl.tensor,
    start: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    classes: tl.tensor,
    tops: tl.tensor,  # these three are [the strip's rows, across]
    labels: tl.tensor,
    rests: tl.tensor,
    means: tl.tensor,  # the same, or None: the rest's mean logit under its softmax
    strip: tl.tensor,  # or None
    FEATURES: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    i, j = tile_place(down, across)
    logits = tile_logits(
        rows, row_factors, start + i * TILE, columns, column_factors, j * TILE, scale, FEATURES, STEP, PRECISION
    )
    lane = tl.arange(0, TILE)
    if j == across - 1:
        logits = tl.where(lane[None, :] < classes - j * TILE, logits, ABSENT)
    top, label, others = split_at_peak(logits, lane[None, :])
    second = tl.max(others, 1)
    weights = tl.exp2(others - second[:, None])
    total = tl.sum(weights, 1)
    place = (i * TILE + lane) * across + j
    tl.store(tops + place, top)
    tl.store(labels + place, tl.minimum(j * TILE + tl.minimum(label, TILE - 1), classes - 1))  # NaN has no peak
    tl.store(rests + place, second + tl.log2(total))
    if means is not None:
        tl.store(means + place, second + tl.sum(weights * (others - second[:, None]), 1) / total)
    if strip is not None:
        weights = weights * (1.0 / total * GAIN)[:, None] * tl.load(column_factors + j * TILE + lane)[None, :]
        tl.store(tile_in_strip(strip, i, j, across), weights)


@triton.jit
def _merged_peak(
    tops: tl.tensor, labels: tl.tensor, rests: tl.tensor, row: tl.tensor, across: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's largest logit, its label, and the log-sum-exp of the others."""
    best = tl.full((JUDGED_ROWS,), ABSENT, tl.float32)
    best_label = tl.zeros((JUDGED_ROWS,), tl.int32)
    rest = tl.full((JUDGED_ROWS,), ABSENT, tl.float32)
    for first in range(0, across, _MERGED_TILES):
        tile = first + tl.arange(0, _MERGED_TILES)[None, :]
        place, inside = row[:, None] * across + tile, tile < across
        top, label, others = split_at_peak(
            tl.load(tops + place, inside, ABSENT), tl.load(labels + place, inside, NO_LABEL)
        )
        rest = log_add(rest, log_sum(log_add(others, tl.load(rests + place, inside, ABSENT)), 1))
        wins = top > best
        rest = log_add(rest, tl.where(wins, best, top))
        best_label = tl.where(wins, label, best_label)
        best = tl.where(wins, top, best)
    return best, best_label, rest


@triton.jit
def _mean_above(
    tops: tl.tensor,
    labels: tl.tensor,
    rests: tl.tensor,
    means: tl.tensor,
    row: tl.tensor,
    across: tl.tensor,
    label: tl.tensor,
    rest: tl.tensor,
    level: tl.tensor,
) -> tl.tensor:
    """The mean of logit - `level` under the softmax of all but `label`, whose log-sum-exp is `rest`."""
    mean = tl.zeros((JUDGED_ROWS,), tl.float32)
    for first in range(0, across, _MERGED_TILES):
        tile = first + tl.arange(0, _MERGED_TILES)[None, :]
        place, inside = row[:, None] * across + tile, tile < across
        top = tl.load(tops + place, inside, 0.0)
        of_rest = tl.exp2(tl.load(rests + place, inside, 0.0) - rest[:, None]) * (
            tl.load(means + place, inside, 0.0) - level[:, None]
        )
        of_top = tl.where(
            tl.load(labels + place, inside, 0) == label[:, None],
            0.0,
            tl.exp2(top - rest[:, None]) * (top - level[:, None]),
        )
        mean += tl.sum(tl.where(inside, of_rest + of_top, 0.0), 1)
    return mean


@triton.jit(do_not_specialize=["across", "count"])
def classify_kernel(
    tops: tl.tensor,
    labels: tl.tensor,
    rests: tl.tensor,
    across: tl.tensor,
    count: tl.tensor,
    found: tl.tensor,
    confidence: tl.tensor,
) -> None:
    row = tl.program_id(0) * JUDGED_ROWS + tl.arange(0, JUDGED_ROWS)
    top, label, rest = _merged_peak(tops, labels, rests, row, across)
    tl.store(found + row, label, row < count)
    tl.store(confidence + row, 1.0 / (1.0 + tl.exp2(rest - top)), row < count)


@triton.jit(
    do_not_specialize=["start", "across", "count", "padded", "classes"],
    do_not_specialize_on_alignment=["threshold_in", "threshold_out", "anchors"],
)
def judge_kernel(
    rows: tl.tensor,
    row_factors: tl.tensor,
    columns: tl.tensor,
    column_factors: tl.tensor,
    scale: tl.tensor,
    start: tl.tensor,
    across: tl.tensor,
    count: tl.tensor,
    padded: tl.tensor,
    classes: tl.tensor,
    tops: tl.tensor,
    labels: tl.tensor,
    rests: tl.tensor,
    means: tl.tensor,  # or None
    threshold_in: tl.tensor,
    threshold_out: tl.tensor,
    delta_in: tl.tensor,
    delta_out: tl.tensor,
    anchors: tl.tensor,  # or None
    counts: tl.tensor,
    lessons: tl.tensor,
    targets: tl.tensor,  # for each of the strip's rows, the label it is taught, or -1
    target_rests: tl.tensor,
    FEATURES: tl.constexpr,
) -> None:
    local = tl.program_id(0) * JUDGED_ROWS + tl.arange(0, JUDGED_ROWS)
    row = start + local
    real = row < count
    top, label, rest = _merged_peak(tops, labels, rests, local, across)
    confidence = 1.0 / (1.0 + tl.exp2(rest - top))
    one = tl.full((JUDGED_ROWS,), 1, tl.int64)
    tl.atomic_add(counts + label, one, real & (confidence >= delta_in), sem="relaxed")
    tl.atomic_add(counts + classes + label, one, real & (1.0 - confidence >= delta_out), sem="relaxed")

    partner_top, target, partner_rest = _merged_peak(tops, labels, rests, local ^ 1, across)
    told = 1.0 / (1.0 + tl.exp2(partner_rest - partner_top))
    is_in = told >= tl.load(threshold_in + target)
    is_out = 1.0 - told >= tl.load(threshold_out + target)
    on = tl.where(real, 1.0, 0.0)
    if anchors is not None:
        anchor = tl.load(anchors + row // 2, real, _FREE)
        sound = (anchor >= _KNOWN) & (anchor < classes)
        target = tl.where(sound & (anchor >= 0), anchor.to(tl.int32), target)
        is_in = (anchor >= 0) | (is_in & (anchor != _UNKNOWN))
        is_out = (anchor == _UNKNOWN) | (is_out & (anchor == _FREE))
        on = tl.where(sound, on, float("nan"))
    is_out = is_out & (classes > 1)
    taught = real & (is_in | is_out)

    # A label other than the row's own holds at most half the probability, so taking it out loses no precision.
    moved = taught & (target != label)
    dots = tl.zeros((JUDGED_ROWS, _DOT_BLOCK), tl.float32)
    for at in tl.static_range(0, FEATURES, _DOT_BLOCK):
        feature = at + tl.arange(0, _DOT_BLOCK)[None, :]
        needed = moved[:, None] & (feature < FEATURES)
        own = tl.load(rows + row[:, None].to(tl.int64) * FEATURES + feature, needed, 0.0).to(tl.float32)
        dots += own * tl.load(columns + target[:, None].to(tl.int64) * FEATURES + feature, needed, 0.0).to(tl.float32)
    row_scale = tl.load(row_factors + row) * (tl.load(scale) / NATS_PER_BIT)
    logit = tl.sum(dots, 1) * row_scale * tl.load(column_factors + target)
    logit = tl.where(moved, logit, top)
    own_rest = rest
    rest = tl.where(moved, top + tl.log2(1.0 + tl.maximum(tl.exp2(rest - top) - tl.exp2(logit - top), 0.0)), rest)

    margin = rest - logit
    small = tl.exp2(-tl.abs(margin))
    tail, large = tl.log2(1.0 + small), 1.0 / (1.0 + small)
    on_in, on_out = on * is_in.to(tl.float32), on * is_out.to(tl.float32)
    tl.store(lessons + row, on_in * (tl.maximum(margin, 0.0) + tail) * NATS_PER_BIT)
    tl.store(lessons + padded + row, on_out * (tl.maximum(-margin, 0.0) + tail) * NATS_PER_BIT)
    pull_in = tl.where(real, on_in * tl.where(margin > 0, large, small * large), 0.0)
    pull_out = tl.where(real, on_out * tl.where(margin > 0, small * large, large), 0.0)
    tl.store(lessons + 2 * padded + row, pull_in)
    tl.store(lessons + 3 * padded + row, pull_out)
    if means is not None:
        slope = _mean_above(tops, labels, rests, means, local, across, label, own_rest, logit)
        slope = tl.where(moved, tl.exp2(own_rest - rest) * slope + tl.exp2(top - rest) * (top - logit), slope)
        tl.store(lessons + 4 * padded + row, pull_in * slope * NATS_PER_BIT)
        tl.store(lessons + 5 * padded + row, -pull_out * slope * NATS_PER_BIT)
    tl.store(targets + local, tl.where(taught, target, -1))
    tl.store(target_rests + local, rest)


@triton.jit(do_not_specialize=["start", "across"])
def direct_kernel(
    row_factors: tl.tensor,
    column_factors: tl.tensor,
    start: tl.tensor,
    across: tl.tensor,
    tops: tl.tensor,
    labels: tl.tensor,
    rests: tl.tensor,
    targets: tl.tensor,
    target_rests: tl.tensor,
    strip: tl.tensor,
) -> None:
    """Rows that are not taught keep what they hold: it is finite, and their pulls are zero."""
    tile = tl.program_id(0) % across
    local = tl.program_id(0) // across * SCALED_ROWS + tl.arange(0, SCALED_ROWS)
    target, rest, place = tl.load(targets + local), tl.load(target_rests + local), local * across + tile
    taught, factor = target >= 0, tl.load(row_factors + start + local)
    row = strip + local.to(tl.int64) * (across * TILE)
    block = row[:, None] + (tile * TILE + tl.arange(0, TILE))[None, :]
    share = tl.exp2(tl.load(rests + place) - rest) * factor
    tl.store(block, tl.load(block, taught[:, None], 0.0).to(tl.float32) * share[:, None], taught[:, None])
    tl.debug_barrier()  # The tile's peak and the row's target overwrite what was just stored.
    label = tl.load(labels + place)
    peak = tl.exp2(tl.load(tops + place) - rest) * factor * tl.load(column_factors + label) * GAIN
    tl.store(row + label, peak, taught & (label != target))
    here = taught & (target // TILE == tile)
    tl.store(row + target, -factor * tl.load(column_factors + target, here, 0.0) * GAIN, here)
