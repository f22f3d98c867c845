"""What strips.py needs from a device: everything between the library's matrix products."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from uota_fast.ops.reference import Scalar
from uota_fast.ops.task import Rule, Task

ABSENT = -1e30  # Stands in for a logit that takes no part. Unlike -inf, it gives 0 when multiplied by 0.


class Operand(NamedTuple):
    """Embeddings, ready for products. Rows and features past the real ones are zero."""

    values: Tensor  # [padded rows, padded features]
    lengths: Tensor  # [2, padded rows] fp32: 1 / length, and the factor that takes `values` to unit length
    size: int  # real rows


class Strip(NamedTuple):
    """Some rows of the matrix of logits, from `first_column` to the last."""

    values: Tensor
    rows: Operand
    columns: Operand
    start: int
    first_column: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.values.shape[0])


class Pairing(NamedTuple):
    """A cross-entropy whose labels are known in advance. See kernels/row_rule.h for rests and pulls."""

    task: Task
    matched: Tensor  # [padded rows]: each row's logit at its label
    rests: Tensor  # [sides, padded rows]: the rows' and, last, the columns'. For `weigh` they include the label.
    pulls: Tensor  # the same shape


class Finish(NamedTuple):
    """A gradient, still to be scaled and taken back through the normalisation."""

    operand: Operand
    sums: Tensor  # laid out like the operand: for each row, the other side's rows weighted by a strip
    pulls: Tensor | None  # [2, padded rows]: in and out; None for 1 and 0
    upstream_in: Tensor
    upstream_out: Tensor
    weight: float  # multiplies both
    normalise: bool


class Tiles(Protocol):
    ROW_STEP: int  # strips are a multiple of this high
    HIGHEST_STRIP: int
    STRIP_BYTES: int  # the most for a strip of open-set logits
    PAIRED_STRIP_BYTES: int
    KEPT_BYTES: int  # paired logits up to this size are kept between the two passes
    LOGIT_UNIT: float  # in nats, of the logits in a Pairing
    SKIPS_ROWS: bool  # whether masked rows can be left out of products, which needs their number on the host

    def read_scale(self, scale: Scalar, beside: Tensor, /) -> Scalar: ...

    def prepare(self, first: Tensor, second: Tensor | None, normalise: bool, dtype: torch.dtype, /) -> Operand: ...

    def padded(self, count: int, /) -> int:
        """The distance between the rows of a strip of that many columns, and the length of per-row arrays."""

    def classify(
        self, rows: Operand, columns: Operand, scale: Scalar, label: Tensor, confidence: Tensor, /
    ) -> None: ...

    def open_set(self, strip: Strip, scale: Scalar, rule: Rule, lessons: Tensor, for_scale: bool, /) -> None:
        """Fills the strip with directions, adds to the counts, and writes each row's losses, pulls and slopes.

        Each is a pair, in then out. A slope is a loss's derivative by log(scale), needed only `for_scale`.
        """

    def rest(self, strip: Strip, scale: Scalar, pairing: Pairing, /) -> None:
        """Adds the strip's logits to the rests, and finds the matched ones."""

    def weigh(self, strip: Strip, scale: Scalar, pairing: Pairing, kept: bool, for_scale: bool, /) -> Tensor | None:
        """Fills the strip with the summed losses' derivatives by the logits.

        `for_scale`, it returns terms whose sum is that of p * log(p) over the strip's wrong answers, in LOGIT_UNIT.
        """

    def finish(self, job: Finish, scale: Scalar, first: Tensor, second: Tensor | None, /) -> None:
        """Writes the gradient of one matrix, or of two views."""
