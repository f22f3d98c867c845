"""The nouns that suit each surveyed image."""

from dataclasses import dataclass
from typing import NamedTuple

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


class Related(NamedTuple):
    """`Relatives` as masks [concepts, C] over the reading's nouns."""

    family: Tensor
    wider: Tensor
    kin: Tensor


def read(survey: Survey, nouns: Nouns) -> Reading:
    smoothed = survey.smooth(survey.images)
    scale = nouns.scale(smoothed)
    images, rarity = scale * (smoothed - CONTEXT * survey.mean), nouns.rarity
    count = min(CANDIDATES, len(rarity))
    rows = torch.cat([(chunk @ nouns.embeddings.T - rarity).topk(count).indices for chunk in images.split(CHUNK)])
    rows = rows.unique()
    return Reading(images, scale, rows, images @ nouns.embeddings[rows].T - rarity[rows])


def related(reading: Reading, texts: Texts) -> Related:
    # The last place takes the nouns that are not read.
    places = torch.full((len(texts.nouns.words),), len(reading.nouns))
    places[reading.nouns] = torch.arange(len(reading.nouns))
    found = torch.zeros(len(Related._fields), len(texts.concepts), len(reading.nouns) + 1, dtype=torch.bool)
    for concept, relatives in enumerate(texts.relatives):
        for relation, rows in enumerate(relatives):
            found[relation, concept].numpy()[places.numpy()[list(rows)]] = True
    family, wider, kin = found[..., :-1]
    return Related(family, wider & ~family, kin & ~wider & ~family)
