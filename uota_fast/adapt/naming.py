"""What each image seems to be, in few enough nouns that like images share a name."""

from dataclasses import replace

import torch
from torch.nn import functional as F

from uota_fast.adapt.mixture import cover, settle
from uota_fast.adapt.reading import MILD_RARITY, read
from uota_fast.adapt.sample import Sample
from uota_fast.adapt.texts import Texts

_REJECT_BONUS = 1.5  # the user's own word for a thing beats a synonym
_MAX_NAMES = 300


def name_images(sample: Sample, texts: Texts) -> list[str]:
    """A noun, or the name of a thing to reject, for every image."""
    reading = read(sample.survey, replace(texts.nouns, rarity=MILD_RARITY * texts.nouns.rarity))
    rejects = texts.only(torch.arange(texts.classes, len(texts.concepts)))
    logits = torch.cat([reading.logits, rejects.similarity(reading.images) + _REJECT_BONUS], dim=1)
    words = [texts.nouns.words[row] for row in reading.nouns.tolist()] + rejects.concepts
    size = len(logits)
    chosen = cover(logits, torch.ones(size), least=max(2.5, min(size / 50, 15)), limit=_MAX_NAMES)
    group = settle(sample.survey.features, logits, chosen).argmax(1)
    names = torch.where(group < len(chosen), F.pad(chosen, (0, 1))[group], logits.argmax(1))
    return [words[name] for name in names[sample.speakers(names)].tolist()]
