"""The images that are like each surveyed one, in four senses, so that they can speak for it."""

from dataclasses import dataclass

from torch import Tensor

from uota_fast.adapt.groups import Groups
from uota_fast.adapt.survey import FAR, smooth

LANDMARKS = 1024  # images that stand for all in an average by likeness


@dataclass(frozen=True)
class Likeness:
    """Averages over all images, each weighted by how like it is."""

    stride: int  # every so many rows is a landmark
    weights: Tensor  # [n, landmarks]
    own: Tensor  # [n, 1] the weight of the image itself

    @classmethod
    def of(cls, features: Tensor, sharpness: float, own: float) -> "Likeness":
        stride = 1 + len(features) // LANDMARKS
        weights = (features @ features[::stride].T).sub_(1).mul_(sharpness).exp_().mul_(stride)
        weights[::stride].fill_diagonal_(0)
        total = weights.sum(1, keepdim=True) + own
        return cls(stride, weights.div_(total), own / total)

    def average(self, values: Tensor, columns: Tensor) -> Tensor:
        return (self.weights @ values[:: self.stride]).gather(1, columns) + self.own * values.gather(1, columns)


@dataclass(frozen=True)
class Peers:
    links: Tensor
    groups: Groups
    by_gist: Likeness
    by_looks: Likeness

    def averages(self, values: Tensor, columns: Tensor) -> dict[str, Tensor]:
        """For each kind of peer, their mean of `values` [n, K] in each image's own `columns` [n, few]."""
        return {
            "neighbours": smooth(self.links, values, FAR).gather(1, columns),
            "group": self.groups.pool(values).gather(1, columns),
            "like in gist": self.by_gist.average(values, columns),
            "like in looks": self.by_looks.average(values, columns),
        }
