"""Rows whose label is known in advance: the CLIP loss and NT-Xent. One product serves a tile's rows and its columns."""

import triton
import triton.language as tl

from uota_fast.ops.triton.core import ABSENT, GAIN, TILE, log_add, log_sum, tile_in_strip, tile_logits, tile_place

MERGED = tl.constexpr(32)
_MERGED_TILES = tl.constexpr(64)
_LEAST_SUM = tl.constexpr(2.0**-90)  # What underflows below 2^-126 is then too little to matter.
_SIZES = ["start", "first_column", "down", "across", "row_count", "column_count", "offset"]


@triton.jit
def _is_special(
    top: tl.tensor, left: tl.tensor, row_count: tl.tensor, column_count: tl.tensor, offset: tl.tensor
) -> tl.tensor:
    """Whether a tile holds a label or padding. Few do, and the others skip the masks."""
    return (tl.abs(top + offset - left) < TILE) | (top + TILE > row_count) | (left + TILE > column_count)


@triton.jit
def _masks(
    top: tl.tensor,
    left: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    offset: tl.tensor,
    CONTRAST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The logits that take part, and those among them that are at their row's label."""
    row, column = top + tl.arange(0, TILE)[:, None], left + tl.arange(0, TILE)[None, :]
    present = (row < row_count) & (column < column_count)
    label = row + offset
    if CONTRAST:
        present = present & (row != column)
        label = row ^ 1
    return present, present & (column == label)


@triton.jit
def _store_part(part: tl.tensor, top: tl.tensor, total: tl.tensor) -> None:
    """A log-sum-exp as top + log2(total). Here every thread holds 32 columns, so the logarithm waits for the merge."""
    tl.store(part + tl.arange(0, TILE), top)
    tl.store(part + TILE + tl.arange(0, TILE), total)


@triton.jit
def _store_exact_part(part: tl.tensor, logits: tl.tensor, AXIS: tl.constexpr) -> None:
    top = tl.max(logits, AXIS)
    _store_part(part, top, tl.sum(tl.exp2(logits - tl.expand_dims(top, AXIS)), AXIS))


@triton.jit(do_not_specialize=_SIZES)
def rests_kernel(
    rows: tl.tensor,
    row_factors: tl.tensor,
    columns: tl.tensor,
    column_factors: tl.tensor,
    scale: tl.tensor,
    start: tl.tensor,
    first_column: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    offset: tl.tensor,
    matched: tl.tensor,
    row_parts: tl.tensor,  # [down, across, 2, TILE]
    column_parts: tl.tensor,  # [across, down, 2, TILE], or None
    FEATURES: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    CONTRAST: tl.constexpr,
) -> None:
    i, j = tile_place(down, across)
    top, left, lane = start + i * TILE, first_column + j * TILE, tl.arange(0, TILE)
    logits = tile_logits(rows, row_factors, top, columns, column_factors, left, scale, FEATURES, STEP, PRECISION)
    if _is_special(top, left, row_count, column_count, offset):
        present, at_label = _masks(top, left, row_count, column_count, offset, CONTRAST)
        here = (top + lane + offset >= left) & (top + lane + offset < left + TILE)
        tl.store(matched + top + lane, tl.sum(tl.where(at_label, logits, 0.0), 1), here)
        logits = tl.where(present & ~at_label, logits, ABSENT)
    row_part = row_parts + (i * across + j) * (2 * TILE)
    if column_parts is None:
        _store_exact_part(row_part, logits, 1)
    else:
        # One exponential serves both sides, unless some row or column lies far below the tile's largest logit.
        column_part = column_parts + (j * down + i) * (2 * TILE)
        largest = tl.max(tl.max(logits, 1), 0)
        weights = tl.exp2(logits - largest)
        row_totals, column_totals = tl.sum(weights, 1), tl.sum(weights, 0)
        if tl.minimum(tl.min(row_totals, 0), tl.min(column_totals, 0)) >= _LEAST_SUM:
            _store_part(row_part, largest, row_totals)
            _store_part(column_part, largest, column_totals)
        else:
            _store_exact_part(row_part, logits, 1)
            _store_exact_part(column_part, logits, 0)


@triton.jit(do_not_specialize=["tiles", "skipped", "start"])
def merge_kernel(parts: tl.tensor, tiles: tl.tensor, skipped: tl.tensor, rests: tl.tensor, start: tl.tensor) -> None:
    """Adds the `tiles` parts of each row or column i to rests[start + i], for i from `skipped` on."""
    index = skipped + tl.program_id(0) * MERGED + tl.arange(0, MERGED)
    rest = tl.load(rests + start + index)
    for first in range(0, tiles, _MERGED_TILES):
        tile = first + tl.arange(0, _MERGED_TILES)[:, None]
        part = parts + (index[None, :] // TILE * tiles + tile) * (2 * TILE) + index[None, :] % TILE
        found = tl.load(part, tile < tiles, ABSENT) + tl.log2(tl.load(part + TILE, tile < tiles, 1.0))
        rest = log_add(rest, log_sum(found, 0))
    tl.debug_barrier()  # Several warps read each rest, and one writes it.
    tl.store(rests + start + index, rest)


@triton.jit
def _softmaxes(
    logits: tl.tensor,
    row_totals: tl.tensor,
    column_totals: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    slopes: tl.tensor,
    new_columns: tl.tensor,
) -> tl.tensor:
    """The rows' softmax plus the columns'."""
    lane = tl.arange(0, TILE)
    below = logits - tl.load(row_totals + top + lane)[:, None]
    weights = tl.exp2(below)
    slope = tl.sum(weights * below, 1)
    if column_totals is not None:
        below = logits - tl.load(column_totals + left + lane)[None, :]
        other = tl.exp2(below)
        slope += tl.where(new_columns, tl.sum(other * below, 1), 0.0)
        weights += other
    if slopes is not None:
        tl.store(slopes + tl.program_id(0), tl.sum(slope, 0))
    return weights


@triton.jit
def _store_weights(block: tl.tensor, weights: tl.tensor, row_factors: tl.tensor, column_factors: tl.tensor) -> None:
    lane = tl.arange(0, TILE)
    tl.store(block, weights * (tl.load(row_factors + lane) * GAIN)[:, None] * tl.load(column_factors + lane)[None, :])


@triton.jit(do_not_specialize=_SIZES)
def weigh_kernel(
    rows: tl.tensor,
    row_factors: tl.tensor,
    columns: tl.tensor,
    column_factors: tl.tensor,
    scale: tl.tensor,
    start: tl.tensor,
    first_column: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    offset: tl.tensor,
    row_totals: tl.tensor,
    row_pulls: tl.tensor,
    column_totals: tl.tensor,  # these two may be None
    column_pulls: tl.tensor,
    strip: tl.tensor,
    slopes: tl.tensor,  # one for each tile, or None
    FEATURES: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    CONTRAST: tl.constexpr,
) -> None:
    i, j = tile_place(down, across)
    top, left, lane = start + i * TILE, first_column + j * TILE, tl.arange(0, TILE)
    logits = tile_logits(rows, row_factors, top, columns, column_factors, left, scale, FEATURES, STEP, PRECISION)
    new_columns = j >= (down if CONTRAST else 0)
    # Each branch stores, or the compiler would merge them and mask every tile.
    if _is_special(top, left, row_count, column_count, offset):
        present, at_label = _masks(top, left, row_count, column_count, offset, CONTRAST)
        others = tl.where(present & ~at_label, logits, ABSENT)
        masked = _softmaxes(others, row_totals, column_totals, top, left, slopes, new_columns)
        pull = tl.load(row_pulls + top + lane)
        if column_totals is not None:
            pull += tl.load(column_pulls + ((top + lane) ^ (1 if CONTRAST else 0)))
        masked = tl.where(at_label, -pull[:, None], masked)
        _store_weights(tile_in_strip(strip, i, j, across), masked, row_factors + top, column_factors + left)
    else:
        weights = _softmaxes(logits, row_totals, column_totals, top, left, slopes, new_columns)
        _store_weights(tile_in_strip(strip, i, j, across), weights, row_factors + top, column_factors + left)
