"""What the texts say of each surveyed image: the log odds that it shows a concept, against something unnamed."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from uota_fast.adapt.survey import CHUNK, Survey
from uota_fast.adapt.texts import Nouns, Texts

SPREAD = 2.8  # logits are scaled until an image's have this deviation over the nouns, as ViT-B/32's have at scale 100
CONTEXT = 0.3  # the share of the collection's mean that is taken out: its medium, its shop shelves
CANDIDATES = 6
CORE = 10
ALIAS_MARGIN = 4.0
W = dict(fair=0.25, family=0.65, contest=1.2, dual=0.2, near=1.0, bias=3.3, mix=0.5, raw=0.3, tau=2)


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


def log_odds(survey: Survey, reading: Reading, texts: Texts) -> Tensor:
    """[n, concepts]."""
    named = texts.similarity(reading.images)
    top = reading.logits.amax(1, keepdim=True)
    shares = (reading.logits - top).exp()

    def pooled(weights: Tensor) -> Tensor:
        return (shares @ weights.T + 1e-12).log() + top

    family = torch.stack([torch.isin(reading.nouns, torch.tensor(rows, dtype=torch.long)) for rows in texts.families])
    all_nouns = reading.logits.logsumexp(1, keepdim=True)
    kin = torch.logaddexp(named, pooled(family.float()))
    family_lead = kin - all_nouns
    below_best = named - named.topk(min(5, len(named)), dim=0).values.mean(0)
    dual = (named + below_best).log_softmax(1)

    typical = named - all_nouns + family_lead + below_best + dual
    most = typical.topk(min(CORE, len(named)), dim=0)
    cores = torch.zeros_like(named).scatter_(0, most.indices, (most.values / W["tau"]).softmax(0)).T
    lead_on_core = cores @ reading.logits - (cores * named.T).sum(1, keepdim=True)
    fair_lead = named - pooled((-(lead_on_core + ALIAS_MARGIN).clamp_min(0)).exp() * ~family)

    looks = F.normalize(survey.smooth(survey.features), dim=1)
    likeness = looks @ F.normalize(cores @ looks, dim=1).T
    odds = (
        W["fair"] * fair_lead
        + W["family"] * family_lead
        + W["contest"] * (10 * likeness).log_softmax(1)
        + W["dual"] * dual
        + W["near"] * (likeness - 0.7)
        - W["raw"] * (texts.similarity(reading.scale * (survey.images - CONTEXT * survey.mean)) - named)
        + W["bias"]
    )
    choice = named + 0.5 * below_best + 5 * likeness
    return torch.lerp(odds, odds.gather(1, choice.argmax(1, keepdim=True)) + choice.log_softmax(1), W["mix"])
