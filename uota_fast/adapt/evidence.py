"""Clues to whether a surveyed image shows a concept or something unnamed. docs/method.md explains each."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from uota_fast.adapt.groups import Groups
from uota_fast.adapt.mixture import trust
from uota_fast.adapt.reading import Reading, in_family
from uota_fast.adapt.survey import CONTEXT, FAR, Survey
from uota_fast.adapt.texts import SPREAD, Texts

CANDIDATES = 3  # concepts that an image may be given
CORE, CORE_SHARE = 10, 0.15  # images that stand for a concept: so many, or this share of a large one
TYPICAL = 8.0  # an image this close to a concept's best in typicality counts towards its size
ALIAS_MARGIN = 4.0  # a noun that comes this close to a name on the name's own core is partly another word for it
SHARPNESS = 10.0  # turns cosines of looks into logits


@dataclass(frozen=True)
class Evidence:
    concepts: int
    candidates: Tensor  # [n, CANDIDATES]
    clues: dict[str, Tensor]  # [n, CANDIDATES] each, of about unit size
    alone: Tensor  # [n, 1] 1 for an image in no group, near 0 in a large one
    links: Tensor
    groups: Groups


def gather(survey: Survey, reading: Reading, groups: Groups, texts: Texts) -> Evidence:
    named, family = texts.similarity(reading.images), in_family(reading, texts)
    lead = named - reading.logits.logsumexp(1, keepdim=True)
    family_lead = _family_lead(named, reading.logits, family)
    # Some names score high on everything, so each is also measured against its own best images.
    below_best = _below_best(named)
    cores = _cores(lead + family_lead + below_best + (named + below_best).log_softmax(1))
    looks = F.normalize(survey.smooth(survey.features), dim=1)
    likeness = SHARPNESS * looks @ F.normalize(cores @ looks, dim=1).T
    choice = named + (below_best + likeness) / 2
    candidates = choice.topk(min(CANDIDATES, len(texts.concepts))).indices

    def clues() -> Iterator[tuple[str, Tensor]]:
        """One at a time, as each may hold millions of numbers until the candidates are picked from it."""
        yield "family lead", family_lead / 3
        yield "family lead, below its best", _below_best(family_lead) / 3
        usual = named.gather(1, candidates[:, :1])
        yield "name, against the usual", (named - usual.mean()) / (usual.std(correction=0) + 0.5)
        yield "fair lead", _fair_lead(named, reading.logits, family, cores) / 3
        yield "choice", choice.log_softmax(1) / 3
        yield "likeness", likeness.log_softmax(1) / 2
        yield from _second_opinions(survey, reading, texts, named, family)
        reach = survey.smooth(cores.T.contiguous(), FAR)
        reach = (reach / (cores.T * reach).sum(0) + 1e-3).log() / 2 + 1.5
        yield "reach", reach
        yield "reach of the group", groups.pool(reach)
        yield "core's lead", (cores.T * lead).sum(0) / 3
        yield "vagueness", torch.special.entr(reading.logits.softmax(1)).sum(1, keepdim=True) - 2.5
        yield "density", 5 * (survey.density - survey.density.median())[:, None]
        yield "many images", torch.tensor(trust(len(named)))
        yield "many concepts", torch.tensor(math.log(min(len(texts.concepts), 100)) - 2)

    picked = {name: clue.expand_as(named).gather(1, candidates).asinh() for name, clue in clues()}
    alone = groups.loneliness()[:, None]
    return Evidence(len(texts.concepts), candidates, picked, alone, survey.links, groups)


def _second_opinions(
    survey: Survey, reading: Reading, texts: Texts, named: Tensor, family: Tensor
) -> Iterator[tuple[str, Tensor]]:
    """The images and the texts compared in other ways, whose errors differ."""
    nouns, rarity = texts.nouns.embeddings[reading.nouns], texts.nouns.rarity[reading.nouns]
    single = reading.scale * (survey.images - CONTEXT * survey.mean)
    yield "family lead, unsmoothed", _family_lead(texts.similarity(single), single @ nouns.T - rarity, family) / 3

    reworded = texts.similarity(reading.images, texts.reworded) - named
    yield "reworded", reworded - reworded.mean(0)

    def seen_from(centre: Tensor, matrix: Tensor, context: float) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The images, and a function for texts, with the reading's spread of logits."""

        def moved(embeddings: Tensor) -> Tensor:
            return F.normalize((embeddings - centre) @ matrix, dim=1)

        images = (reading.images - (context - CONTEXT) * reading.scale * survey.mean) @ matrix
        spread = (images @ moved(texts.nouns.embeddings[::10]).T).std(1).median()
        return images * (SPREAD / spread.clamp_min(1e-6)), moved

    images, moved = seen_from(reading.logits.softmax(1).mean(0) @ nouns, torch.eye(nouns.shape[1]), 1.0)
    logits = images @ moved(nouns).T - rarity
    yield "family lead, centred", _family_lead(texts.similarity(images, moved(texts.names)), logits, family) / 3

    images, moved = seen_from(texts.nouns.embeddings.mean(0), texts.nouns.whitening, 0.6)
    whitened = texts.similarity(images, moved(texts.names))
    yield "name, whitened", whitened / 3 - 3
    yield "choice, whitened", whitened.log_softmax(1) / 3


def _pooled(logits: Tensor, weights: Tensor) -> Tensor:
    """[n, concepts]: the log of the share of each image's nouns that each row of `weights` holds."""
    return (logits.log_softmax(1).clamp_min_(-40).exp_() @ weights.T + 1e-12).log()


def _family_lead(named: Tensor, logits: Tensor, family: Tensor) -> Tensor:
    return torch.logaddexp(named - logits.logsumexp(1, keepdim=True), _pooled(logits, family.float()))


def _fair_lead(named: Tensor, logits: Tensor, family: Tensor, cores: Tensor) -> Tensor:
    lead_on_core = cores @ logits - (cores * named.T).sum(1, keepdim=True)
    rivalry = (-(lead_on_core + ALIAS_MARGIN).clamp_min(0)).exp() * ~family
    return named - logits.logsumexp(1, keepdim=True) - _pooled(logits, rivalry)


def _below_best(values: Tensor) -> Tensor:
    return values - values.topk(min(5, len(values)), dim=0).values.mean(0)


def _cores(typicality: Tensor) -> Tensor:
    """[concepts, n] weights on each concept's most typical images. They fall off, as it may have only one."""
    typical = (_below_best(typicality) > -TYPICAL) & (typicality == typicality.amax(1, keepdim=True))
    sizes = (CORE_SHARE * typical.sum(0)).long().clamp(CORE).clamp_max(len(typicality))
    values, rows = typicality.topk(int(sizes.max()), dim=0)
    values = values.masked_fill(torch.arange(len(values))[:, None] >= sizes, -torch.inf)
    return torch.zeros_like(typicality).scatter_(0, rows, (values / 3).softmax(0)).T
