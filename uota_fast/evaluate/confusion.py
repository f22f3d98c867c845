"""The confusion matrix and the worst mistakes, both of bounded size."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from uota_fast.model.verdict import UNKNOWN

MAX_CLASSES = 32
MAX_MISTAKES = 48


@dataclass
class Confusion:
    names: list[str]  # of the rows (true) and of the columns (predicted)
    counts: list[list[int]]
    right: list[int]  # for each row; not the diagonal where classes are pooled
    pooled: int  # how many classes share the last row but one


def confusion(names: Sequence[str], truth: np.ndarray, label: np.ndarray) -> Confusion:
    """With too many classes, those in the most mistakes keep their rows and the others share one."""
    wrong = truth != label
    involved = np.concatenate([truth[wrong], label[wrong]])
    mistakes = np.bincount(involved[involved != UNKNOWN], minlength=len(names))
    kept = np.sort(np.argsort(-mistakes, kind="stable")[:MAX_CLASSES])
    pooled = len(names) - len(kept)
    shown = [names[index] for index in kept] + [f"{pooled:,} more"] * bool(pooled) + ["unknown"]
    slot = np.full(len(names) + 1, len(kept))
    slot[kept] = np.arange(len(kept))
    slot[UNKNOWN] = len(shown) - 1
    counts = np.bincount(slot[truth] * len(shown) + slot[label], minlength=len(shown) ** 2).reshape(len(shown), -1)
    return Confusion(shown, counts.tolist(), np.bincount(slot[truth[~wrong]], minlength=len(shown)).tolist(), pooled)


def worst_mistakes(given: Sequence[str], truth: np.ndarray, label: np.ndarray, confidence: np.ndarray) -> list[int]:
    """Rows of confident mistakes. Each mix-up gets a turn, so that one cannot fill the list."""
    rows = np.flatnonzero(truth != label)
    rows = rows[np.argsort(-confidence[rows], kind="stable")]
    seen: dict[tuple[str, int], int] = {}
    turn = []
    for row, predicted in zip(rows.tolist(), label[rows].tolist(), strict=True):
        seen[given[row], predicted] = seen.get((given[row], predicted), 0) + 1
        turn.append(seen[given[row], predicted])
    return rows[np.sort(np.argsort(turn, kind="stable")[:MAX_MISTAKES])].tolist()
