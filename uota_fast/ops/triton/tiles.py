"""Strips on a GPU: the launches of the Triton kernels. No size but the number of features is compiled in."""

from typing import Any

import torch
import triton
from torch import Tensor

from uota_fast.ops.reference import Scalar
from uota_fast.ops.task import ONE_WAY, Rule
from uota_fast.ops.tiles import Finish, Operand, Pairing, Strip
from uota_fast.ops.triton import core, embeddings, paired
from uota_fast.ops.triton import open_set as peaks

ROW_STEP = TILE = core.TILE.value
STRIP_BYTES = 96 << 20
PAIRED_STRIP_BYTES = 256 << 20
HIGHEST_STRIP = 1 << 20
KEPT_BYTES = 0
SKIPS_ROWS = False
LOGIT_UNIT = core.NATS_PER_BIT.value

_FEATURE_STEP = 64
# Three stages of a half-precision tile take 96 KiB. With 128 registers a thread, two programs then fit on one of
# Hopper's multiprocessors, and one's exponentials run beside the other's products.
HALF_TILE = {"STEP": _FEATURE_STEP, "num_warps": 8, "num_stages": 3, "maxnreg": 128}
SINGLE_TILE = {"STEP": 32, "num_warps": 8, "num_stages": 2}


def _launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    # Were a logit's last product fused into a subtraction, it would differ from its own maximum.
    with torch.cuda.device(arguments[0].get_device()):
        kernel[grid](*arguments, **options, enable_fp_fusion=False)


def _launch_tiles(kernel: Any, rows: Operand, columns: Operand, tiles: int, *arguments: Any, **options: Any) -> None:
    single = rows.values.dtype == torch.float32
    # Three tf32 products give fp32's precision.
    precision = "tf32x3" if single and torch.backends.cuda.matmul.fp32_precision != "tf32" else "tf32"
    options |= (SINGLE_TILE if single else HALF_TILE) | {"FEATURES": rows.values.shape[1], "PRECISION": precision}
    _launch(kernel, (tiles,), *_operands(rows, columns), *arguments, **options)


def _operands(rows: Operand, columns: Operand) -> tuple[Tensor, ...]:
    return rows.values, rows.lengths[1], columns.values, columns.lengths[1]


def _widths(width: int, features: int, normalise: bool) -> dict[str, int]:
    block = min(triton.next_power_of_2(features), 1024)
    return {"WIDTH": width, "FEATURES": features, "BLOCK": block, "NORMALISE": normalise}


def read_scale(scale: Scalar, beside: Tensor) -> Scalar:
    return scale if isinstance(scale, Tensor) else beside.new_full((), scale, dtype=torch.float32)


def padded(count: int) -> int:
    return -(-count // TILE) * TILE


def prepare(first: Tensor, second: Tensor | None, normalise: bool, dtype: torch.dtype) -> Operand:
    views, second = (1, first) if second is None else (2, second)
    count, width = first.shape
    rows, features = padded(views * count), -(-width // _FEATURE_STEP) * _FEATURE_STEP
    values, lengths = first.new_empty(rows, features, dtype=dtype), first.new_empty(2, rows, dtype=torch.float32)
    grid = rows // (views * embeddings.ROWS.value), views
    arguments = first, second, first.stride(0), second.stride(0), count, values, lengths, rows
    _launch(embeddings.prepare_kernel, grid, *arguments, **_widths(width, features, normalise))
    return Operand(values, lengths, views * count)


def _find_peaks(
    rows: Operand, columns: Operand, scale: Scalar, start: int, height: int, *optional: Tensor | None
) -> tuple:
    down, across = height // TILE, columns.values.shape[0] // TILE
    tops, labels, rests = rows.lengths.new_empty(3, height, across)
    found = tops, labels.view(torch.int32), rests
    _launch_tiles(
        peaks.peaks_kernel, rows, columns, down * across, scale, start, down, across, columns.size, *found, *optional
    )
    return found


def classify(rows: Operand, columns: Operand, scale: Scalar, label: Tensor, confidence: Tensor) -> None:
    found = _find_peaks(rows, columns, scale, 0, rows.values.shape[0], None, None)
    grid = (-(-rows.size // peaks.JUDGED_ROWS.value),)
    _launch(peaks.classify_kernel, grid, *found, found[0].shape[1], rows.size, label, confidence)


def open_set(strip: Strip, scale: Scalar, rule: Rule, lessons: Tensor, for_scale: bool) -> None:
    values, rows, columns, start, _ = strip
    height, across = values.shape[0], values.shape[1] // TILE
    means = lessons.new_empty(height, across) if for_scale else None
    found = _find_peaks(rows, columns, scale, start, height, means, values)
    targets = values.new_empty(height, dtype=torch.int32), values.new_empty(height, dtype=torch.float32)
    _launch(
        peaks.judge_kernel,
        (height // peaks.JUDGED_ROWS.value,),
        *_operands(rows, columns),
        *(scale, start, across, rows.size, lessons.shape[1], columns.size),
        *(*found, means),
        *(
            rule.threshold_in,
            rule.threshold_out,
            float(rule.delta_in),
            float(rule.delta_out),
            rule.anchors,
            rule.counts,
        ),
        *(lessons, *targets),
        FEATURES=rows.values.shape[1],
    )
    grid = (height // peaks.SCALED_ROWS.value * across,)
    _launch(peaks.direct_kernel, grid, rows.lengths[1], columns.lengths[1], start, across, *found, *targets, values)


def _launch_paired(kernel: Any, strip: Strip, scale: Scalar, pairing: Pairing, *arguments: Tensor | None) -> None:
    values, rows, columns, start, first_column = strip
    down, across = values.shape[0] // TILE, values.shape[1] // TILE
    sizes = start, first_column, down, across, rows.size, columns.size, pairing.task.offset
    _launch_tiles(kernel, rows, columns, down * across, scale, *sizes, *arguments, CONTRAST=pairing.task.contrast)


def _merge(parts: Tensor, skipped: int, rests: Tensor, start: int) -> None:
    if blocks := (parts.shape[0] * TILE - skipped) // paired.MERGED.value:
        _launch(paired.merge_kernel, (blocks,), parts, parts.shape[1], skipped, rests, start)


def rest(strip: Strip, scale: Scalar, pairing: Pairing) -> None:
    (height, width), (task, matched, rests, _) = strip.values.shape, pairing
    row_parts = rests.new_empty(height // TILE, width // TILE, 2, TILE)
    column_parts = None if task.cross == ONE_WAY else rests.new_empty(width // TILE, height // TILE, 2, TILE)
    _launch_paired(paired.rests_kernel, strip, scale, pairing, matched, row_parts, column_parts)
    _merge(row_parts, 0, rests[0], strip.start)
    if column_parts is not None:
        # NT-Xent's strip begins with the square of its own rows, which serves as rows and as columns at once.
        _merge(column_parts, height if task.contrast else 0, rests[-1], strip.first_column)


def weigh(strip: Strip, scale: Scalar, pairing: Pairing, kept: bool, for_scale: bool) -> Tensor | None:
    task, _, totals, pulls = pairing
    of_columns = (None, None) if task.cross == ONE_WAY else (totals[-1], pulls[-1])
    slopes = totals.new_empty(strip.values.numel() // TILE**2) if for_scale else None
    _launch_paired(paired.weigh_kernel, strip, scale, pairing, totals[0], pulls[0], *of_columns, strip.values, slopes)
    return slopes


def finish(job: Finish, scale: Scalar, first: Tensor, second: Tensor | None) -> None:
    values, lengths, _ = job.operand
    views, second = (1, first) if second is None else (2, second)
    count, width = first.shape
    _launch(
        embeddings.finish_kernel,
        (-(-count // embeddings.ROWS.value), views),
        *(values, lengths, job.sums, job.pulls, values.shape[0]),
        *(job.upstream_in, job.upstream_out, job.weight, scale),
        *(first, second, count),
        **_widths(width, values.shape[1], job.normalise),
    )
