"""Clues to whether a surveyed image shows a concept or something unnamed. docs/method.md explains each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor
from torch.nn import functional as F

from uota_fast.adapt.cores import Cores, below_best
from uota_fast.adapt.groups import Groups
from uota_fast.adapt.mixture import trust
from uota_fast.adapt.reading import Related, related
from uota_fast.adapt.study import Study
from uota_fast.adapt.survey import FAR
from uota_fast.adapt.texts import Texts

CANDIDATES = 3  # concepts that an image may be given
ALIAS_MARGIN = 4.0  # a noun that comes this close to a name on the name's own core is partly another word for it
SHARPNESS = 10.0  # turns cosines of looks into logits
MANY_CONCEPTS, MANY_IMAGES = 100, 1200  # the weights were fitted on little more, so counts level off here

# Names, and values of about unit size that broadcast to [n, concepts]. They come one at a time, as each may hold
# millions of numbers until the candidates are picked from it.
Clues = Iterator[tuple[str, Tensor]]


@dataclass(frozen=True)
class Evidence:
    concepts: int
    candidates: Tensor  # [n, CANDIDATES]
    clues: dict[str, Tensor]  # [n, CANDIDATES] each
    gates: Tensor  # [n, 1, 3] a constant, how alone the image is, and how large the collection
    links: Tensor
    groups: Groups


@dataclass(frozen=True)
class Match:
    """The smoothed images against the concepts. The tensors are [n, concepts]."""

    related: Related
    named: Tensor  # logits
    standing: Tensor  # the logits below each name's best
    reworded: Tensor
    family_lead: Tensor
    cores: Cores
    cosines: Tensor  # of looks, to each core

    @classmethod
    def of(cls, study: Study, texts: Texts) -> "Match":
        view, relations = study.views.smoothed, related(study.reading, texts)
        named = view.named(texts)
        family_lead, standing = view.family_lead(named, relations.family), below_best(named)
        cores = Cores.of(named - view.total + family_lead + standing + (named + standing).log_softmax(1))
        reworded = texts.similarity(view.images, texts.reworded)
        return cls(relations, named, standing, reworded, family_lead, cores, cores.cosines(study.looks))

    def candidates(self) -> Tensor:
        """Classes count by their size, or rare and absent ones would share out the images of a common one."""
        choice = (self.named + self.reworded) / 2 + (self.standing - self.named) / 4 + 3.5 * self.cosines
        sizes = (self.family_lead / 3).exp().clamp_max(1).mul_(choice.softmax(1)).sum(0)
        return (choice + (sizes + 0.5).log() / 2).topk(min(CANDIDATES, len(sizes))).indices


def gather(study: Study, texts: Texts) -> Evidence:
    match = Match.of(study, texts)
    candidates = match.candidates()
    clues = chain(
        _in_other_views(study, texts, match.related.family),
        _of_names(study, texts, match),
        _of_nouns(study, texts, match),
        _of_looks(study, match),
        _of_the_collection(study, match, candidates[:, 0]),
    )
    picked = {name: clue.expand_as(match.named).gather(1, candidates).asinh() for name, clue in clues}
    alone, large = 2 * study.groups.loneliness() - 0.5, 2 * math.tanh(len(candidates) / MANY_IMAGES) - 0.8
    gates = torch.stack([torch.ones_like(alone), alone, torch.full_like(alone, large)], dim=1)[:, None]
    return Evidence(len(texts.concepts), candidates, picked, gates, study.survey.links, study.groups)


def _among_neighbours(study: Study, clue: Tensor) -> Tensor:
    return study.survey.smooth(clue.clamp(-4, 4), FAR)


def _in_other_views(study: Study, texts: Texts, family: Tensor) -> Clues:
    views = study.views
    unsmoothed, centred, whole, of_the_mean = (
        view.family_lead(view.named(texts), family)
        for view in (views.unsmoothed, views.centred, views.whole, views.mean)
    )
    yield "family lead, unsmoothed", unsmoothed / 3
    yield "family lead, unsmoothed, below its best", below_best(unsmoothed) / 3
    yield "family lead, centred", centred / 3
    # Where a class fills the collection, taking the mean away takes the class away.
    share = 3 * of_the_mean.exp()
    yield "share of the mean", share
    yield "lost to the mean", study.survey.sameness * share.asinh() * ((whole / 3).asinh() - (centred / 3).asinh())


def _of_names(study: Study, texts: Texts, match: Match) -> Clues:
    named, best, change = match.named, match.named.amax(1), match.reworded - match.named
    yield "name, against the usual", (named - best.mean()) / (best.std(correction=0) + 0.5)
    yield "reworded", change - change.mean(0)
    yield "choice", (named + (match.standing + SHARPNESS * match.cosines) / 2).log_softmax(1) / 3
    plain = study.reading.scale * texts.similarity(study.survey.images)
    if len(texts.concepts) > 1:
        plain = plain - plain.mean(1, keepdim=True)
    yield "above the divide", (plain - _divide(plain.amax(1))) / 2


def _of_nouns(study: Study, texts: Texts, match: Match) -> Clues:
    view, nouns, (family, wider, kin) = study.views.smoothed, texts.nouns, match.related
    yield "family lead", match.family_lead / 3
    yield "family lead, among neighbours", _among_neighbours(study, match.family_lead / 3)
    yield "lead over kin", _among_neighbours(study, (match.family_lead - (view.share(kin) + 3e-3).log()) / 3)
    yield "wider nouns", (view.share(wider) + 3e-3).log() / 2 + 1.5
    yield "breadth", torch.tensor([math.log1p(len(relatives.family)) for relatives in texts.relatives]) / 1.5 - 1.3

    lead_on_core = match.cores.centres(study.reading.logits) - match.cores.own(match.named)[:, None]
    rivalry = (-(lead_on_core + ALIAS_MARGIN).clamp_min(0)).exp() * ~family
    yield "fair lead", (match.named - view.total - (view.share(rivalry) + 1e-12).log()) / 3

    # The closer two texts are, the less either can lead by, so each noun's margin is divided by its distance.
    distances = torch.cdist(texts.prototypes(), nouns.embeddings[study.reading.nouns])
    weights, logits = ~family / (distances + 0.1) / 4, study.reading.logits.gather(1, view.nouns)
    logits += nouns.rarity[study.reading.nouns][view.nouns]
    margin = match.named * view.share(weights) - replace(view, shares=view.shares * logits).share(weights)
    yield "margin", margin
    yield "margin, among neighbours", _among_neighbours(study, margin)


def _of_looks(study: Study, match: Match) -> Clues:
    survey, cores = study.survey, match.cores
    yield "looks, among neighbours", _among_neighbours(study, 4 * match.cosines - 2)
    yield "choice by looks", (SHARPNESS * match.cosines).log_softmax(1) / 2
    yield "looks, without the metric", 8 * cores.cosines(F.normalize(survey.images - survey.mean / 2, dim=1)) - 5
    centres = F.normalize(cores.centres(study.looks), dim=1)
    yield "nearest other core", 4 * (centres @ centres.T).fill_diagonal_(-0.2).amax(1) - 1
    reach = survey.smooth(cores.seeds(len(study.looks)), FAR)
    yield "reach", (reach / cores.own(reach) + 1e-3).log() / 2 + 1.5
    yield "density", 5 * (survey.density - survey.density.median())[:, None]


def _of_the_collection(study: Study, match: Match, first_choices: Tensor) -> Clues:
    images, concepts = match.named.shape
    yield "first choice of", 4 * first_choices.bincount(minlength=concepts) / images - 1
    yield "family's share", (match.family_lead.exp().clamp_max(1).mean(0) + 1e-3).log() / 1.5 + 2.5
    yield "many images", torch.tensor(trust(images))
    yield "many concepts", torch.tensor(math.log(min(concepts, MANY_CONCEPTS)) - 2)


def _divide(values: Tensor) -> Tensor:
    """Otsu's threshold: the largest of the low values, where low and high ones are furthest apart."""
    values, low = values.sort().values, torch.arange(1, len(values) + 1)
    excess = (values - values.mean()).cumsum(0)
    return values[(excess.square() / (low * (len(values) - low)).clamp_min(1)).argmax()]
