"""Open-set scores, in percent. Labels are class indices, or UNKNOWN."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from uota_fast.model.verdict import UNKNOWN


@dataclass(frozen=True)
class Scores:
    """A score is None where the images do not define it, such as UNK when none of them is unknown."""

    hos: float | None  # the harmonic mean of OS* and UNK
    os_star: float | None  # the mean accuracy of the known classes that have images; a rejection counts as wrong
    unk: float | None  # the share of unknown images that were rejected
    auroc: float | None  # how well the known-score ranks known images above unknown ones

    @property
    def headline(self) -> float:
        """HOS; with no unknown images the mean class accuracy, and with no known ones UNK."""
        return next(value for value in (self.hos, self.os_star, self.unk) if value is not None)


def score(truth: ArrayLike, label: ArrayLike, known: ArrayLike | None = None) -> Scores:
    """Score predicted labels [N] against true ones [N]. AUROC needs `known` [N], higher for likelier known images."""
    truth, label = _paired(truth, label)
    is_known = truth != UNKNOWN
    os_star = mean_class_accuracy(truth[is_known], label[is_known]) if is_known.any() else None
    unk = None if is_known.all() else 100 * float(np.mean(label[~is_known] == UNKNOWN))
    if os_star is None or unk is None:
        return Scores(None, os_star, unk, None)
    hos = 2 * os_star * unk / (os_star + unk) if os_star + unk else 0.0
    return Scores(hos, os_star, unk, None if known is None else _auroc(*_paired(is_known, known)))


def mean_class_accuracy(truth: ArrayLike, label: ArrayLike) -> float:
    """The mean, over the values that occur in `truth` (UNKNOWN too), of the share of their images labelled rightly."""
    truth, label = _paired(truth, label)
    group = np.unique(truth, return_inverse=True)[1]
    return 100 * float(np.mean(np.bincount(group, weights=truth == label) / np.bincount(group)))


def _auroc(positive: np.ndarray, value: np.ndarray) -> float:
    # The Mann-Whitney statistic, ties counting half. Importing scikit-learn for it would cost a second.
    negatives = np.sort(value[~positive])
    below, up_to = (np.searchsorted(negatives, value[positive], side=side) for side in ("left", "right"))
    return 100 * float(np.mean(below + up_to)) / (2 * len(negatives))


def _paired(first: ArrayLike, second: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    first, second = np.asarray(first), np.asarray(second)
    if first.ndim != 1 or first.shape != second.shape or not len(first):
        raise ValueError(
            f"Scoring needs one value for each of at least one image, not {first.shape} and {second.shape}"
        )
    return first, second
