"""Strips on the CPU, in fp32: torch multiplies, and kernels/cpu/strips.h does the rest."""

import torch
from torch import Tensor

from uota_fast.ops import _native
from uota_fast.ops.native import rows_at, rule_at
from uota_fast.ops.reference import Scalar
from uota_fast.ops.task import ONE_WAY, Rule
from uota_fast.ops.tiles import Finish, Operand, Pairing, Strip

ROW_STEP = 16
STRIP_BYTES = PAIRED_STRIP_BYTES = 24 << 20
HIGHEST_STRIP = 1024  # enough for a product's full speed; fresh memory beyond it only costs page faults
KEPT_BYTES = 64 << 20
SKIPS_ROWS = True
LOGIT_UNIT = 1.0


def read_scale(scale: Scalar, beside: Tensor) -> Scalar:
    return scale if isinstance(scale, float) else scale.item()


def padded(count: int) -> int:
    return _native.padded(count)


def _units(operand: Operand, normalise: bool) -> tuple:
    return operand.values.data_ptr(), operand.lengths.data_ptr(), operand.values.shape[1], normalise


def prepare(first: Tensor, second: Tensor | None, normalise: bool, dtype: torch.dtype) -> Operand:
    count, features = first.shape[0] * (1 if second is None else 2), first.shape[1]
    values = first.new_empty(count, _native.unit_stride(features), dtype=torch.float32)[:, :features]
    operand = Operand(values, values.new_ones(2, count), count)
    _native.prepare(rows_at(first, second) or (), _units(operand, normalise), torch.get_num_threads())
    return operand


def _multiplied(strip: Strip, kept: bool = False) -> tuple:
    if not kept:
        torch.mm(strip.rows.values[strip.span], strip.columns.values[strip.first_column :].T, out=strip.values)
    return strip.values.data_ptr(), strip.start, strip.values.shape[0], strip.first_column, strip.values.shape[1]


def _pairing_at(pairing: Pairing) -> tuple:
    task, matched, rests, pulls = pairing
    arrays = matched, rests[0], rests[-1], pulls[0], pulls[-1]
    return task.contrast, task.cross != ONE_WAY, task.offset, *(array.data_ptr() for array in arrays)


def classify(rows: Operand, columns: Operand, scale: Scalar, label: Tensor, confidence: Tensor) -> None:
    strip = Strip(rows.values.new_empty(rows.size, padded(columns.size))[:, : columns.size], rows, columns, 0, 0)
    threads = torch.get_num_threads()
    _native.classify_strip(_multiplied(strip), float(scale), label.data_ptr(), confidence.data_ptr(), threads)


def open_set(strip: Strip, scale: Scalar, rule: Rule, lessons: Tensor, for_scale: bool) -> None:
    rows, threads = lessons.shape[1], torch.get_num_threads()
    _native.open_set_strip(_multiplied(strip), float(scale), rule_at(rule), lessons.data_ptr(), rows, threads)


def rest(strip: Strip, scale: Scalar, pairing: Pairing) -> None:
    _native.rest_strip(_multiplied(strip), float(scale), _pairing_at(pairing), torch.get_num_threads())


def weigh(strip: Strip, scale: Scalar, pairing: Pairing, kept: bool, for_scale: bool) -> Tensor | None:
    slopes, scale = strip.values.new_empty(strip.values.shape[0]), 1.0 if kept else float(scale)
    _native.weigh_strip(
        _multiplied(strip, kept), scale, _pairing_at(pairing), slopes.data_ptr(), torch.get_num_threads()
    )
    return slopes if for_scale else None


def finish(job: Finish, scale: Scalar, first: Tensor, second: Tensor | None) -> None:
    pulls = (0, 0) if job.pulls is None else (job.pulls[0].data_ptr(), job.pulls[1].data_ptr())
    upstream = job.upstream_in.item() * job.weight, job.upstream_out.item() * job.weight
    arguments = job.sums.data_ptr(), *pulls, *upstream, scale, rows_at(first, second)
    _native.finish(_units(job.operand, job.normalise), arguments, torch.get_num_threads())
