"""What every classifier head returns."""

from typing import NamedTuple

from torch import Tensor

UNKNOWN = -1


class Verdict(NamedTuple):
    label: Tensor  # [N] int64: a class index, or UNKNOWN
    confidence: Tensor  # [N] in [0, 1]: how sure the head is of that label, UNKNOWN included
    known: Tensor  # [N] in [0, 1]: higher where the image is more likely to be of some class
