"""Learning without source images: answers spread over the collection, which then places the prototypes."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uota_fast.active.selection import Pool
from uota_fast.active.space import centres, clusters, smoothed, sums, whitening
from uota_fast.model.taught import HEAD_BONUS, NEVER, TEMPERATURE, Prototypes, admissible
from uota_fast.model.verdict import UNKNOWN, Verdict

ITERATIONS = 8
CLASS_SHARE = 0.4  # how far a prototype is drawn to the mean of its whole class
JOIN = 0.55  # the similarity at which a cluster of unknown images is taken to be of an answered class
CLUSTER_SIZE = 10
MOST_CLUSTERS = 64
MOST_PER_LABEL = 32
ANSWER_WEIGHT = 3.0  # an answered image counts for this many others
FLOOR = 0.45  # of the median image's similarity to its prototype


@dataclass(frozen=True)
class Space:
    """A collection's centred unit features, whitened and then smoothed. No answer changes it."""

    bottleneck: Tensor
    whitened: Tensor
    smooth: Tensor

    @classmethod
    def of(cls, features: Tensor, width: int | None = None) -> "Space":
        bottleneck = whitening(features, width)
        whitened = F.normalize(features @ bottleneck, dim=1)
        return cls(bottleneck, whitened, smoothed(whitened))

    def pool(self, verdict: Verdict, asked: Tensor) -> Pool:
        """What selection needs. A head gives no probabilities, so they come from the centres of its labels."""
        present, group = verdict.label.unique(return_inverse=True)
        probabilities = (self.smooth @ centres(self.smooth, group, len(present)).T / TEMPERATURE).softmax(1)

        def transfer(points: Tensor) -> Tensor:
            return 2 * verdict.known[(points @ self.smooth.T).argmax(1)]

        return Pool(self.smooth, self.smooth, probabilities, verdict.label == UNKNOWN, asked, transfer)


class Spread(NamedTuple):
    prototypes: Prototypes
    floor: Tensor  # the similarity to a prototype that counts as near
    labels: Tensor  # [n]: where each image ended up


def spread(space: Space, head_label: Tensor, rows: Tensor, answers: Tensor, seed: int) -> Spread:
    """Prototypes for the head's labels [n] and the answers about `rows`.

    Each old class, each cluster of unknown images and each answer starts a group. Images then move to their nearest
    group, and clusters that come close to an answered class join it. The others stay as prototypes of UNKNOWN.
    """
    group, labels = _first_groups(space.smooth, head_label, rows, answers, seed)
    pinned = group[rows]
    weight = torch.ones(len(group), 1).index_fill(0, rows, ANSWER_WEIGHT)
    answered = torch.isin(labels, answers[answers != UNKNOWN]).index_fill(0, pinned, True)
    for iteration in range(ITERATIONS):
        # The surest clusters join first, and so move the prototypes that the doubtful ones are compared with.
        vectors = _vectors(weight * space.smooth, group, labels)
        similarity, nearest = (vectors @ vectors.T).masked_fill(~answered, NEVER).max(1)
        joins = (labels == UNKNOWN) & ~answered & (similarity > max(JOIN, 0.85 - 0.05 * iteration))
        group = torch.where(joins[group], nearest[group], group)

        vectors = _vectors(weight * space.smooth, group, labels)
        best, nearest = admissible(space.smooth @ vectors.T, labels, answered, head_label).max(1)
        group = nearest.where(best > HEAD_BONUS, group).index_put((rows,), pinned)  # never into an empty group
    vectors, used = _vectors(weight * space.whitened, group, labels), group.unique()
    floor = FLOOR * (space.whitened * vectors[group]).sum(1).median()
    return Spread(Prototypes.of(space.bottleneck, vectors[used], labels[used], answered[used]), floor, labels[group])


def _first_groups(
    features: Tensor, head_label: Tensor, rows: Tensor, answers: Tensor, seed: int
) -> tuple[Tensor, Tensor]:
    """Each image's group [n], and each group's label."""
    group = torch.empty_like(head_label)
    labels: list[int] = []

    def add(members: Tensor, label: int, count: int) -> None:
        group[members] = len(labels) + (clusters(features[members], count, seed) if count > 1 else 0)
        labels.extend([label] * count)

    for label in head_label.unique().tolist():
        members = (head_label == label).nonzero()[:, 0]
        add(members, label, min(MOST_CLUSTERS, 1 + len(members) // CLUSTER_SIZE) if label == UNKNOWN else 1)
    for label in answers.unique().tolist():
        members = rows[answers == label]
        add(members, label, min(MOST_PER_LABEL, len(members)))
    return group, torch.tensor(labels)


def _vectors(features: Tensor, group: Tensor, labels: Tensor) -> Tensor:
    """A unit vector for each group, zero where it is empty. Unknown things have no class mean to be drawn to."""
    totals = sums(features, group, len(labels))
    own = F.normalize(totals, dim=1)
    present, index = labels.unique(return_inverse=True)
    blend = torch.lerp(own, centres(totals, index, len(present))[index], CLASS_SHARE)
    return torch.where(((labels == UNKNOWN) | ~own.any(1))[:, None], own, F.normalize(blend, dim=1))
