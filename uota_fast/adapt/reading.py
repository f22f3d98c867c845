"""The nouns that suit each surveyed image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from uota_fast.adapt.survey import CHUNK, Survey
from uota_fast.adapt.texts import Nouns, Texts
from uota_fast.adapt.topic import CONTEXT

CANDIDATES = 6  # nouns kept for each image
MILD_RARITY = 0.4  # the weight of rarity in naming a group: "desk phone" says more than "phone"


@dataclass(frozen=True)
class Reading:
    """The smoothed images, scaled so that a product with a text is a logit, and the nouns that suit any of them."""

    images: Tensor  # [n, D]
    scale: float
    nouns: Tensor  # [C] rows of the vocabulary
    logits: Tensor  # [n, C], less the nouns' rarity


def read(survey: Survey, nouns: Nouns) -> Reading:
    smoothed = survey.smooth(survey.images)
    scale = nouns.scale(smoothed)
    images, rarity = scale * (smoothed - CONTEXT * survey.mean), nouns.rarity
    count = min(CANDIDATES, len(rarity))
    rows = torch.cat([(chunk @ nouns.embeddings.T - rarity).topk(count).indices for chunk in images.split(CHUNK)])
    rows = rows.unique()
    return Reading(images, scale, rows, images @ nouns.embeddings[rows].T - rarity[rows])


def in_family(reading: Reading, texts: Texts) -> Tensor:
    """[concepts, C]: whether the noun means the concept, is a kind of it, or mentions it."""
    return torch.stack([torch.isin(reading.nouns, torch.tensor(rows, dtype=torch.long)) for rows in texts.families])
