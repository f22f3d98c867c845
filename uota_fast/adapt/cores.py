"""The images that stand for each concept."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

CORE, CORE_SHARE = 10, 0.15  # so many images, or this share of a large concept
TYPICAL = 8.0  # an image this close to a concept's best in typicality counts towards its size


@dataclass(frozen=True)
class Cores:
    rows: Tensor  # [concepts, size]
    weights: Tensor  # [concepts, size] They fall off, as a concept may have only one image.

    @classmethod
    def of(cls, typicality: Tensor) -> "Cores":
        typical = (below_best(typicality) > -TYPICAL) & (typicality == typicality.amax(1, keepdim=True))
        sizes = (CORE_SHARE * typical.sum(0)).long().clamp(CORE).clamp_max(len(typicality))
        values, rows = typicality.T.topk(int(sizes.max()))
        values = values.masked_fill(torch.arange(values.shape[1]) >= sizes[:, None], -torch.inf)
        return cls(rows, (values / 3).softmax(1))

    def centres(self, features: Tensor) -> Tensor:
        """[concepts, D] from [n, D]."""
        return F.embedding_bag(self.rows, features, per_sample_weights=self.weights, mode="sum")

    def cosines(self, features: Tensor) -> Tensor:
        """[n, concepts] from unit [n, D]."""
        return features @ F.normalize(self.centres(features), dim=1).T

    def own(self, values: Tensor) -> Tensor:
        """[concepts] from [n, concepts]: each concept's value on its own core."""
        return (values.T.gather(1, self.rows) * self.weights).sum(1)

    def seeds(self, images: int) -> Tensor:
        """The weights as [n, concepts]."""
        return torch.zeros(images, len(self.rows)).scatter_(0, self.rows.T, self.weights.T)


def below_best(values: Tensor) -> Tensor:
    """Some names score high on everything, so each column is measured against its own best images."""
    return values - values.topk(min(5, len(values)), dim=0).values.mean(0)
