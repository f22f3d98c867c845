"""Which images the report shows: a fixed budget, however many images and classes there are."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from uota_fast.model.verdict import UNKNOWN

CLASS_PICTURES = 720  # one sure and one doubtful image for each of DomainNet's 345 classes still fit
GROUP_PICTURES = 144
MAX_GROUPS = 24
ROW = 6  # pictures on each side of a gallery


@dataclass
class Gallery:
    name: str
    count: int
    surest: list[int]  # rows of the run, the surest first
    doubtful: list[int]  # the most doubtful first; none of them is among the surest


def class_galleries(names: Sequence[str], label: np.ndarray, confidence: np.ndarray) -> list[Gallery]:
    """A gallery for every class, the largest first. Past the budget, the smallest classes get no pictures."""
    order = np.lexsort((-confidence, label))
    edges = np.searchsorted(label[order], np.arange(len(names) + 1))
    members = {index: order[edges[index] : edges[index + 1]] for index in range(len(names))}
    return _galleries([(names[index], rows) for index, rows in members.items()], CLASS_PICTURES, CLASS_PICTURES // 2)


def unknown_galleries(seems: Sequence[str], label: np.ndarray, confidence: np.ndarray) -> list[Gallery]:
    """The unknown images, grouped by what they seem to be, the largest group first."""
    rows = np.flatnonzero(label == UNKNOWN)
    groups = defaultdict(list)
    for row in rows[np.argsort(-confidence[rows], kind="stable")].tolist():
        groups[seems[row]].append(row)
    return _galleries([(name, np.array(rows)) for name, rows in groups.items()], GROUP_PICTURES, MAX_GROUPS)


def _galleries(members: list[tuple[str, np.ndarray]], budget: int, most: int) -> list[Gallery]:
    """Each member's rows come surest first."""
    members = sorted(members, key=lambda member: -len(member[1]))
    pictured = min(most, sum(len(rows) > 0 for _, rows in members))
    side = min(ROW, budget // (2 * max(1, pictured)))
    galleries = []
    for rank, (name, rows) in enumerate(members):
        sure = min(side, (len(rows) + 1) // 2) if rank < pictured else 0
        galleries.append(Gallery(name, len(rows), rows[:sure].tolist(), rows[sure:][::-1][:sure].tolist()))
    return galleries
