"""Clues to whether a surveyed image shows a concept or something unnamed. docs/method.md explains each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from uota_fast.adapt.groups import Groups
from uota_fast.adapt.mixture import trust
from uota_fast.adapt.reading import Reading, in_family
from uota_fast.adapt.survey import FAR, Survey
from uota_fast.adapt.texts import SPREAD, Texts
from uota_fast.adapt.topic import CONTEXT

CANDIDATES = 3  # concepts that an image may be given
CORE, CORE_SHARE = 10, 0.15  # images that stand for a concept: so many, or this share of a large one
TYPICAL = 8.0  # an image this close to a concept's best in typicality counts towards its size
ALIAS_MARGIN = 4.0  # a noun that comes this close to a name on the name's own core is partly another word for it
SHARPNESS = 10.0  # turns cosines of looks into logits
MANY_CONCEPTS, MANY_IMAGES = 100, 1200  # the weights were fitted on little more, so counts level off here


@dataclass(frozen=True)
class Evidence:
    concepts: int
    candidates: Tensor  # [n, CANDIDATES]
    clues: dict[str, Tensor]  # [n, CANDIDATES] each, of about unit size
    gates: Tensor  # [n, 1, 3] a constant, how alone the image is, and how large the collection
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
        yield "many concepts", torch.tensor(math.log(min(len(texts.concepts), MANY_CONCEPTS)) - 2)

    picked = {name: clue.expand_as(named).gather(1, candidates).asinh() for name, clue in clues()}
    alone, large = groups.loneliness(), math.tanh(len(named) / MANY_IMAGES)
    gates = torch.stack([torch.ones_like(alone), alone, torch.full_like(alone, large)], dim=1)[:, None]
    return Evidence(len(texts.concepts), candidates, picked, gates, survey.links, groups)


def _second_opinions(
    survey: Survey, reading: Reading, texts: Texts, named: Tensor, family: Tensor
) -> Iterator[tuple[str, Tensor]]:
    """The images and the texts compared in other ways, whose errors differ."""
    nouns, rarity = texts.nouns.embeddings[reading.nouns], texts.nouns.rarity[reading.nouns]

    def family_lead(images: Tensor, names: Tensor = texts.names, rivals: Tensor = nouns) -> Tensor:
        return _family_lead(texts.similarity(images, names), images @ rivals.T - rarity, family)

    def levelled(images: Tensor, vocabulary: Tensor) -> Tensor:
        """Scaled to the reading's spread of logits."""
        return images * (SPREAD / (images @ vocabulary.T).std(1).median().clamp_min(1e-6))

    mean, some = reading.scale * survey.mean, texts.nouns.embeddings[::10]
    whole = reading.images + CONTEXT * mean
    yield "family lead, unsmoothed", family_lead(reading.scale * survey.images - CONTEXT * mean) / 3

    reworded = texts.similarity(reading.images, texts.reworded) - named
    yield "reworded", reworded - reworded.mean(0)

    centre = reading.logits.softmax(1).mean(0) @ nouns
    names, rivals, others = (F.normalize(rows - centre, dim=1) for rows in (texts.names, nouns, some))
    centred = family_lead(levelled(whole - mean, others), names, rivals) / 3
    yield "family lead, centred", centred

    # Where a class fills the collection, taking the mean away takes the class away.
    fills = survey.sameness * (3 * family_lead(mean[None]).exp()).asinh()
    yield "lost to the mean", fills * ((family_lead(whole) / 3).asinh() - centred.asinh())

    centre, whitening = texts.nouns.embeddings.mean(0), texts.nouns.whitening
    names, others = (F.normalize((rows - centre) @ whitening, dim=1) for rows in (texts.names, some))
    whitened = texts.similarity(levelled((whole - 0.6 * mean) @ whitening, others), names)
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
