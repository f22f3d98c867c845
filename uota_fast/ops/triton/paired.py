"""Rows whose label is known in advance: the CLIP loss and NT-Xent. One product serves a tile's rows and its columns."""

import triton
import triton.language as tl

from uota_fast.ops.triton.core import ABSENT, GAIN, TILE, log_add, log_sum, tile_in_strip, tile_logits, tile_place

MERGED = tl.constexpr(32)
_MERGED_TILES = tl.constexpr(64)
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
    row_parts: tl.tensor,  # [across, the strip's rows]
    column_parts: tl.tensor,  # [down, the strip's columns], or None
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
    tl.store(row_parts + (j * down + i) * TILE + lane, log_sum(logits, 1))
    if column_parts is not None:
        tl.store(column_parts + (i * across + j) * TILE + lane, log_sum(logits, 0))


@triton.jit(do_not_specialize=["tiles", "length", "skipped", "start"])
def merge_kernel(
    parts: tl.tensor, tiles: tl.tensor, length: tl.tensor, skipped: tl.tensor, rests: tl.tensor, start: tl.tensor
) -> None:
    """Adds parts[:, i], of shape [tiles, length], to rests[start + i], for i from `skipped` on."""
    index = skipped + tl.program_id(0) * MERGED + tl.arange(0, MERGED)
    rest = tl.load(rests + start + index)
    for first in range(0, tiles, _MERGED_TILES):
        tile = first + tl.arange(0, _MERGED_TILES)[:, None]
        rest = log_add(rest, log_sum(tl.load(parts + tile * length + index[None, :], tile < tiles, ABSENT), 0))
    tl.debug_barrier()  # Several warps read each rest, and one writes it.
    tl.store(rests + start + index, rest)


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
    row_rests: tl.tensor,
    row_pulls: tl.tensor,
    column_rests: tl.tensor,  # these two may be None
    column_pulls: tl.tensor,
    strip: tl.tensor,
    FEATURES: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    CONTRAST: tl.constexpr,
) -> None:
    i, j = tile_place(down, across)
    top, left, lane = start + i * TILE, first_column + j * TILE, tl.arange(0, TILE)
    logits = tile_logits(rows, row_factors, top, columns, column_factors, left, scale, FEATURES, STEP, PRECISION)
    pull = tl.load(row_pulls + top + lane)[:, None]
    weights = pull * tl.exp(logits - tl.load(row_rests + top + lane)[:, None])
    if column_rests is not None:
        weights += tl.load(column_pulls + left + lane)[None, :] * tl.exp(
            logits - tl.load(column_rests + left + lane)[None, :]
        )
    if _is_special(top, left, row_count, column_count, offset):
        present, at_label = _masks(top, left, row_count, column_count, offset, CONTRAST)
        if column_rests is not None:
            pull += tl.load(column_pulls + ((top + lane) ^ (1 if CONTRAST else 0)))[:, None]
        weights = tl.where(at_label, -pull, tl.where(present, weights, 0.0))
    weights = weights * (GAIN * tl.load(row_factors + top + lane))[:, None]
    tl.store(tile_in_strip(strip, i, j, across), weights * tl.load(column_factors + left + lane)[None, :])
