"""How far apart known and unknown images lie. The paper names both measures and gives neither's settings."""

import numpy as np
import torch
from torch import Tensor

SAMPLE = 2000  # images a side


def mmd(first: Tensor, second: Tensor) -> float:
    """The maximum mean discrepancy between two sets of rows: Gaussian kernel, as wide as the median distance."""
    first, second = _sample(first, SAMPLE), _sample(second, SAMPLE)
    both = torch.cat([first, second]).double()
    squared = torch.cdist(both, both, compute_mode="donot_use_mm_for_euclid_dist").square_()
    apart = squared[squared > 0]
    if not len(apart):
        return 0.0
    kernel = squared.div_(-2 * apart.median()).exp_()
    weights = torch.cat([both.new_full((len(side),), sign / len(side)) for sign, side in ((1, first), (-1, second))])
    return float((weights @ kernel @ weights).clamp_min(0).sqrt())


def proxy_a_distance(first: Tensor, second: Tensor) -> float | None:
    """2(1 - 2e), e being an SVM's cross-validated error on equally many rows of each set; None for too few.

    The kernel is Gaussian: sure probability vectors surround the doubtful ones, so no plane could part them.
    """
    from sklearn.model_selection import cross_val_score
    from sklearn.svm import SVC

    count = min(len(first), len(second), SAMPLE)
    if count < 2:
        return None
    rows = torch.cat([_sample(first, count), _sample(second, count)]).double().numpy()
    accuracy = cross_val_score(SVC(), rows, np.repeat([0, 1], count), cv=min(5, count)).mean()
    return max(0.0, 2 * (2 * float(accuracy) - 1))


def _sample(rows: Tensor, count: int) -> Tensor:
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:count]]
