"""The engine for large problems, in linear memory: the logits exist one strip of rows at a time.

The forward pass also does the backward pass's matrix products, while each strip is at hand. The open-set loss then
needs two products where a second pass would need three; the paired losses need four, and NT-Xent four halves.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from uota_fast.ops.reference import Scalar
from uota_fast.ops.task import BOTH_WAYS, Inputs, Rule, Task, Tensors
from uota_fast.ops.tiles import ABSENT, Finish, Operand, Pairing, Strip, Tiles

# Up to this many classes, writing a row's direction costs as much as computing it, so it stays in half precision.
_FEW_CLASSES = 2048
# NT-Xent computes the square on each strip's diagonal twice over; with 16 strips that adds 6%.
_CONTRAST_STRIPS, _LOWEST_CONTRAST_STRIP = 16, 16  # the latter in units of ROW_STEP


def _product(out: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    """out = left @ right, or += if `add`. `out` may be fp32 where the others are in half precision."""
    if out.dtype == left.dtype:
        torch.addmm(out, left, right, out=out) if add else torch.mm(left, right, out=out)
    elif out.is_cpu:  # Triton's interpreter
        _product(out, left.float(), right.float(), add)
    elif add:
        torch.addmm(out, left, right, out_dtype=out.dtype, out=out)
    else:
        torch.mm(left, right, out_dtype=out.dtype, out=out)


def _sums_like(operand: Operand, dtype: torch.dtype = torch.float32) -> Tensor:
    values = operand.values
    return values.new_empty_strided(values.shape, values.stride(), dtype=dtype)


@dataclass(frozen=True)
class Strips:
    tiles: Tiles

    def classify(self, task: Task, image: Tensor, text: Tensor, scale: Scalar) -> tuple[Tensor, Tensor]:
        tiles, count, dtype = self.tiles, image.shape[0], task.precision or image.dtype
        label, confidence = image.new_empty(count, dtype=torch.int64), image.new_empty(count, dtype=torch.float32)
        columns, scale = tiles.prepare(text, None, True, dtype), tiles.read_scale(scale, image)
        height = self._height(count, sum(columns.values.shape) * columns.values.itemsize, tiles.STRIP_BYTES)
        for start in range(0, count, height):
            span = slice(start, start + height)
            tiles.classify(tiles.prepare(image[span], None, True, dtype), columns, scale, label[span], confidence[span])
        return label, confidence

    def forward(self, task: Task, inputs: Inputs, wanted: Sequence[bool]) -> tuple[tuple[Tensor, ...], Tensors]:
        first, second, other, _, _ = inputs
        dtype, scale = task.precision or first.dtype, self._scale(task, inputs)
        rows = self.tiles.prepare(first, second, task.normalise, dtype)
        columns = rows if other is None else self.tiles.prepare(other, None, task.normalise, dtype)
        for_rows, for_columns = wanted[0], wanted[2]
        if task.rule:
            losses, *sums = self._open_set(task.rule, rows, columns, scale, for_rows, for_columns, any(wanted[3:]))
        else:
            losses, *sums = self._paired(task, rows, columns, scale, for_rows, for_columns, any(wanted[3:]))
        unwanted = (None, None)
        return losses, (*(rows[:2] if for_rows else unwanted), *(columns[:2] if for_columns else unwanted), *sums)

    def backward(self, task: Task, inputs: Inputs, saved: Tensors, upstream: Tensors, gradients: Tensors) -> None:
        first, second, other, _, temperature = inputs
        row_values, row_lengths, column_values, column_lengths, row_sums, pulls, sums_in, sums_out, slopes = saved
        upstream_in, upstream_out = upstream[0], upstream[-1]
        assert upstream_in is not None and upstream_out is not None
        count = first.shape[0] * (1 if second is None else 2)
        weight, scale = 1 / (2 * count if task.cross == BOTH_WAYS else count), self._scale(task, inputs)

        if column_values is not None:
            assert other is not None and column_lengths is not None and sums_in is not None and gradients[2] is not None
            columns, reaching = Operand(column_values, column_lengths, other.shape[0]), upstream_in
            if sums_out is not None:
                sums_in = torch.mul(sums_in, upstream_in, out=_sums_like(columns))
                sums_in, reaching = sums_in.addcmul_(sums_out, upstream_out, value=-1), torch.ones_like(upstream_in)
            job = Finish(columns, sums_in, None, reaching, reaching, weight, task.normalise)
            self.tiles.finish(job, scale, gradients[2], None)
        if row_values is not None:
            assert row_lengths is not None and row_sums is not None and gradients[0] is not None
            rows = Operand(row_values, row_lengths, count)
            job = Finish(rows, row_sums, pulls, upstream_in, upstream_out, weight, task.normalise)
            self.tiles.finish(job, scale, gradients[0], gradients[1])
        if slopes is not None:
            slope = slopes[0] * upstream_in + slopes[1] * upstream_out if task.rule else slopes * upstream_in
            if gradients[3] is not None:
                torch.div(slope * weight, scale, out=gradients[3])
            if gradients[4] is not None:
                torch.div(slope * -weight, temperature, out=gradients[4])

    def _scale(self, task: Task, inputs: Inputs) -> Scalar:
        return self.tiles.read_scale(1 / inputs[4] if task.contrast else inputs[3], inputs[0])

    def _height(self, rows: int, row_bytes: int, most_bytes: int) -> int:
        """Strips as even as they can be within the limit."""
        step = self.tiles.ROW_STEP
        steps = -(-rows // step)
        strips = -(-steps // max(1, min(most_bytes // row_bytes, self.tiles.HIGHEST_STRIP) // step))
        return -(-steps // strips) * step

    def _strips(self, rows: Operand, columns: Operand, most_bytes: int, shared: bool = True) -> Iterator[Strip]:
        """Where the columns are the rows, only the strips' parts from the diagonal on. `shared` ones share memory."""
        values, symmetric = rows.values, columns is rows
        down, across = values.shape[0], columns.values.shape[0]
        row_bytes = self.tiles.padded(across) * values.itemsize
        if symmetric:
            highest = max(down // _CONTRAST_STRIPS, _LOWEST_CONTRAST_STRIP * self.tiles.ROW_STEP)
            most_bytes = min(most_bytes, highest * row_bytes)
        height = self._height(down, row_bytes, most_bytes)
        for start in range(0, down, height):
            left = start if symmetric else 0
            shape, stride = (min(height, down - start), across - left), self.tiles.padded(across - left)
            if start == 0 or not shared:
                memory = values.new_empty(shape[0] * stride)
            yield Strip(memory.as_strided(shape, (stride, 1)), rows, columns, start, left)

    def _open_set(
        self,
        rule: Rule,
        rows: Operand,
        columns: Operand,
        scale: Scalar,
        for_rows: bool,
        for_columns: bool,
        for_scale: bool,
    ) -> tuple:
        assert rule.counts is not None
        rule.counts.zero_()
        lessons = rows.lengths.new_empty(6, rows.values.shape[0])
        dtype = rows.values.dtype if columns.size <= _FEW_CLASSES else torch.float32
        directions = _sums_like(rows, dtype) if for_rows else None
        # The two losses' upstream gradients come later, so the text gets a sum for each.
        text_sums = [_sums_like(columns) if for_columns else None for _ in range(2)]
        for strip in self._strips(rows, columns, self.tiles.STRIP_BYTES):
            self.tiles.open_set(strip, scale, rule, lessons, for_scale)
            pulls = lessons[2:4, strip.span]
            if directions is not None:
                self._direct(directions[strip.span], strip, pulls)
            for side, sums in enumerate(text_sums):
                if sums is not None:
                    live = pulls[side].nonzero()[:, 0] if self.tiles.SKIPS_ROWS else slice(None)
                    weighted = (rows.values[strip.span][live] * pulls[side][live, None]).to(rows.values.dtype)
                    _product(sums, strip.values[live].T, weighted, add=strip.start > 0)
        losses = lessons[0, : rows.size].mean(), lessons[1, : rows.size].mean()
        return losses, directions, lessons[2:4], *text_sums, lessons[4:, : rows.size].sum(dim=1) if for_scale else None

    def _direct(self, directions: Tensor, strip: Strip, pulls: Tensor) -> None:
        if self.tiles.SKIPS_ROWS and len(live := pulls.any(dim=0).nonzero()[:, 0]) < 0.9 * len(directions):
            found = directions.new_empty(len(live), directions.shape[1])
            _product(found, strip.values.index_select(0, live), strip.columns.values, add=False)
            directions.zero_().index_copy_(0, live, found)
        else:
            _product(directions, strip.values, strip.columns.values, add=False)

    def _paired(
        self,
        task: Task,
        rows: Operand,
        columns: Operand,
        scale: Scalar,
        for_rows: bool,
        for_columns: bool,
        for_scale: bool,
    ) -> tuple:
        tiles, down = self.tiles, rows.values.shape[0]
        # One vector more, since the CPU reads whole vectors from each strip's first column on.
        rests = rows.lengths.new_full((2 if task.cross == BOTH_WAYS else 1, tiles.padded(down + 16)), ABSENT)
        pairing = Pairing(task, torch.zeros_like(rests[0]), rests, torch.empty_like(rests))
        size = down * columns.values.shape[0] * rows.values.itemsize // (2 if task.contrast else 1)
        twice = for_rows or for_columns or for_scale
        kept = twice and size <= tiles.KEPT_BYTES
        strips = list(self._strips(rows, columns, tiles.PAIRED_STRIP_BYTES, shared=not kept))
        for strip in strips:
            tiles.rest(strip, scale, pairing)
        margins = (rests - pairing.matched).mul_(tiles.LOGIT_UNIT)
        losses = F.softplus(margins[:, : rows.size])
        torch.sigmoid(margins, out=pairing.pulls)
        torch.maximum(rests, pairing.matched, out=rests).add_(F.softplus(-margins.abs()), alpha=1 / tiles.LOGIT_UNIT)

        row_sums = _sums_like(rows) if for_rows else None
        column_sums = _sums_like(columns) if for_columns else None
        # The scale's gradient is a small difference of large terms, so it cannot come from rounded weights.
        slope = (pairing.pulls[:, : rows.size] * losses).sum() if for_scale else None
        for strip in strips if twice else ():
            terms = tiles.weigh(strip, scale, pairing, kept, for_scale)
            if slope is not None and terms is not None:
                slope.add_(terms.sum(), alpha=tiles.LOGIT_UNIT)
            weights, span, later = strip.values, strip.span, strip.start > 0
            if row_sums is not None:
                _product(row_sums[span], weights, columns.values[strip.first_column :], add=later and task.contrast)
                if task.contrast and span.stop < down:
                    _product(row_sums[span.stop :], weights[:, len(weights) :].T, rows.values[span], add=later)
            if column_sums is not None:
                _product(column_sums, weights.T, rows.values[span], add=later)
        return (losses.mean(),), row_sums, None, column_sums, None, slope
