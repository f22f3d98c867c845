"""Images that one noun describes and that look alike, found without the user's names."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from uota_fast.adapt.mixture import cover, settle
from uota_fast.adapt.reading import MILD_RARITY, Reading
from uota_fast.adapt.survey import Survey
from uota_fast.adapt.texts import Nouns

GAIN, MAX_GROUPS = 6.0, 200
SHARPNESS = 5.0  # how fast a group's say falls off with the cosine to another


@dataclass(frozen=True)
class Groups:
    members: Tensor  # [n, G]
    outside: Tensor  # [n, 1] the share of each image that belongs to no group
    kinship: Tensor  # [G, G] weights that average over the members of a group and of the groups like it

    def pool(self, values: Tensor) -> Tensor:
        return self.members @ (self.kinship @ (self.members.T @ values)) + self.outside * values

    def loneliness(self) -> Tensor:
        """[n]: 1 for an image in no group, near 0 in a large one."""
        return (1 + self.members @ self.members.sum(0)).rsqrt()


def find_groups(survey: Survey, reading: Reading, nouns: Nouns) -> Groups:
    logits = reading.logits + (1 - MILD_RARITY) * nouns.rarity[reading.nouns]
    chosen = cover(logits, torch.ones(len(logits)), GAIN, MAX_GROUPS)
    members = settle(survey.features, logits, chosen, weight=2)[:, :-1]
    members = members * (members > 1e-4)
    centres = F.normalize(members.T @ survey.features, dim=1)
    kinship = (SHARPNESS * (centres @ centres.T - 1)).exp()
    outside = (1 - members.sum(1, keepdim=True)).clamp_min(0)
    return Groups(members, outside, kinship / (kinship @ members.sum(0)[:, None] + 1e-6))
