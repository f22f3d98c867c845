"""What the texts say of each surveyed image: the log odds that it shows a concept, against something unnamed."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from uota_fast.adapt.survey import CHUNK, Survey
from uota_fast.adapt.texts import Nouns, Texts

SPREAD = 2.8  # logits are scaled until an image's have this deviation over the nouns, as ViT-B/32's have at scale 100
CONTEXT = 0.3  # the share of the collection's mean that is taken out: its medium, its shop shelves
CANDIDATES = 6  # nouns kept for each image
CORE = 10  # images that stand for a concept
ALIAS_MARGIN = 4.0  # a noun that comes this close to a name on the name's own core is partly another word for it
SHARPNESS = 10.0  # turns cosines of looks into logits


@dataclass(frozen=True)
class Reading:
    """The smoothed images, scaled so that a product with a text is a logit, and the nouns that suit any of them."""

    images: Tensor  # [n, D]
    scale: float
    nouns: Tensor  # [C] rows of the vocabulary
    logits: Tensor  # [n, C], less the nouns' rarity


def read(survey: Survey, nouns: Nouns) -> Reading:
    smoothed = survey.smooth(survey.images)
    deviation = ((smoothed @ nouns.covariance) * smoothed).sum(1).median().clamp_min(1e-12).sqrt()
    scale = SPREAD / float(deviation)
    images, rarity = scale * (smoothed - CONTEXT * survey.mean), nouns.rarity
    count = min(CANDIDATES, len(rarity))
    rows = torch.cat([(chunk @ nouns.embeddings.T - rarity).topk(count).indices for chunk in images.split(CHUNK)])
    rows = rows.unique()
    return Reading(images, scale, rows, images @ nouns.embeddings[rows].T - rarity[rows])


def in_family(reading: Reading, texts: Texts) -> Tensor:
    """[concepts, C]: whether the noun means the concept or a kind of it."""
    return torch.stack([torch.isin(reading.nouns, torch.tensor(rows, dtype=torch.long)) for rows in texts.families])


def log_odds(survey: Survey, reading: Reading, texts: Texts) -> Tensor:
    """[n, concepts]. docs/method.md explains each term, and how the weights were chosen."""
    named, family = texts.similarity(reading.images), in_family(reading, texts)
    top = reading.logits.amax(1, keepdim=True)
    shares = (reading.logits - top).clamp_min_(-40).exp_()

    def pooled(weights: Tensor) -> Tensor:
        return (shares @ weights.T + 1e-12).log() + top

    all_nouns = pooled(torch.ones(1, len(reading.nouns)))
    family_lead = torch.logaddexp(named, pooled(family.float())) - all_nouns
    # Some names score high on everything, so each is also measured against its own best images.
    below_best = named - named.topk(min(5, len(named)), dim=0).values.mean(0)
    name_contest = (named + below_best).log_softmax(1)

    cores = _cores(named - all_nouns + family_lead + below_best + name_contest)
    lead_on_core = cores @ reading.logits - (cores * named.T).sum(1, keepdim=True)
    fair_lead = named - pooled((-(lead_on_core + ALIAS_MARGIN).clamp_min(0)).exp() * ~family)

    looks = F.normalize(survey.smooth(survey.features), dim=1)
    likeness = SHARPNESS * looks @ F.normalize(cores @ looks, dim=1).T
    # Smoothing lowers an image's logit where its neighbours suit the name less than it does: a bad sign.
    unsupported = texts.similarity(reading.scale * (survey.images - CONTEXT * survey.mean)) - named
    odds = (
        0.65 * family_lead
        + 0.25 * fair_lead
        + 0.3 * name_contest
        + likeness.log_softmax(1)
        + 0.1 * likeness
        - 0.3 * unsupported
        + 2.55
    )
    # Whether an image is of some concept, and of which, are separate questions: the nouns bear on the first alone.
    choice = named + (below_best + likeness) / 2
    return (odds + odds.gather(1, choice.argmax(1, keepdim=True)) + choice.log_softmax(1)) / 2


def _cores(typicality: Tensor) -> Tensor:
    """[concepts, n] weights on each concept's most typical images. They fall off, as it may have only one."""
    most = typicality.topk(min(CORE, len(typicality)), dim=0)
    return torch.zeros_like(typicality).scatter_(0, most.indices, (most.values / 3).softmax(0)).T
