"""Clues to whether a surveyed image shows a concept or something unnamed. docs/method.md explains each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor
from torch.nn import functional as F

from uota_fast.adapt.cores import Cores, below_best
from uota_fast.adapt.mixture import trust
from uota_fast.adapt.peers import Peers
from uota_fast.adapt.reading import in_family
from uota_fast.adapt.study import Study
from uota_fast.adapt.survey import FAR
from uota_fast.adapt.texts import Texts

CANDIDATES = 3  # concepts that an image may be given
ALIAS_MARGIN = 4.0  # a noun that comes this close to a name on the name's own core is partly another word for it
SHARPNESS = 10.0  # turns cosines of looks into logits
MANY_CONCEPTS, MANY_IMAGES = 100, 1200  # the weights were fitted on little more, so counts level off here

# These are also averaged over the image's peers and over the concept's core.
SHARED = ("lead", "family lead", "name, below its best", "fair lead", "choice with looks", "looks", "own nouns")

# Names, and values of about unit size that broadcast to [n, concepts]. They come one at a time, as each may hold
# millions of numbers until the candidates are picked from it.
Clues = Iterator[tuple[str, Tensor]]


@dataclass(frozen=True)
class Evidence:
    concepts: int
    candidates: Tensor  # [n, CANDIDATES]
    clues: dict[str, Tensor]  # [n, CANDIDATES] each
    gates: Tensor  # [n, 1, 3] a constant, how alone the image is, and how large the collection
    peers: Peers


def gather(study: Study, texts: Texts) -> Evidence:
    view, family = study.views.smoothed, in_family(study.reading, texts)
    named = view.named(texts)
    standing = below_best(named)
    cores = Cores.of(sum(view.leads(named, family), standing + (named + standing).log_softmax(1)))
    choice = named + (standing + SHARPNESS * cores.cosines(study.looks)) / 2
    candidates = choice.topk(min(CANDIDATES, len(texts.concepts))).indices

    clues = {}
    for name, clue in chain(
        [("choice with looks", choice.log_softmax(1) / 3)],
        _in_each_view(study, texts, family),
        _of_names(study, texts, named),
        _of_nouns(study, texts, named, family, cores),
        _of_looks(study, cores),
        _of_images(study, texts),
    ):
        clues[name] = clue.expand_as(named).gather(1, candidates)
        if name in SHARED:
            bounded = clue.clamp(-4, 4)
            clues[f"{name}: core"] = cores.own(bounded)[candidates]
            clues |= {f"{name}: {peers}": mean for peers, mean in study.peers.averages(bounded, candidates).items()}

    alone, large = 2 * study.peers.groups.loneliness() - 0.5, 2 * math.tanh(len(named) / MANY_IMAGES) - 0.8
    gates = torch.stack([torch.ones_like(alone), alone, torch.full_like(alone, large)], dim=1)[:, None]
    return Evidence(
        named.shape[1], candidates, {name: clue.asinh() for name, clue in clues.items()}, gates, study.peers
    )


def _in_each_view(study: Study, texts: Texts, family: Tensor) -> Clues:
    views, family_leads = study.views, {}
    for suffix, view in (
        ("", views.smoothed),
        (", unsmoothed", views.unsmoothed),
        (", whole", views.whole),
        (", centred", views.centred),
        (", whitened", views.whitened),
    ):
        named = view.named(texts)
        lead, family_leads[suffix] = view.leads(named, family)
        yield f"name{suffix}", (named - view.images @ view.place(texts.nouns.mean[None]).T) / 3 - 3
        yield f"name, below its best{suffix}", below_best(named) / 3
        yield f"choice{suffix}", named.log_softmax(1) / 3
        yield f"lead{suffix}", lead / 3
        yield f"family lead{suffix}", family_leads[suffix] / 3
        yield f"family lead, below its best{suffix}", below_best(family_leads[suffix]) / 3

    # Where a class fills the collection, taking the mean away takes the class away.
    of_the_mean = views.mean.leads(views.mean.named(texts), family)[1]
    lost = (family_leads[", whole"] / 3).asinh() - (family_leads[", centred"] / 3).asinh()
    yield "lead on the mean", of_the_mean / 3 + 1
    yield "share of the mean", 3 * of_the_mean.exp()
    yield "lost to the mean", study.survey.sameness * (3 * of_the_mean.exp()).asinh() * lost


def _of_names(study: Study, texts: Texts, named: Tensor) -> Clues:
    best = named.amax(1)
    yield "name, against the usual", (named - best.mean()) / (best.std(correction=0) + 0.5)
    yield "lead, below its best", below_best(named - study.views.smoothed.total) / 3
    reworded = texts.similarity(study.reading.images, texts.reworded) - named
    yield "reworded", reworded - reworded.mean(0)
    yield "name and gist", 5 * study.gists @ F.normalize(texts.prototypes() - texts.nouns.mean, dim=1).T - 2
    plain = study.reading.scale * texts.similarity(study.survey.images)
    if len(texts.concepts) > 1:
        plain = plain - plain.mean(1, keepdim=True)
    yield "above the divide", (plain - _divide(plain.amax(1))) / 2


def _of_nouns(study: Study, texts: Texts, named: Tensor, family: Tensor, cores: Cores) -> Clues:
    view, images = study.views.smoothed, study.reading.images
    lead_on_core = cores.centres(study.reading.logits) - cores.own(named)[:, None]
    rivalry = (-(lead_on_core + ALIAS_MARGIN).clamp_min(0)).exp() * ~family
    yield "fair lead", (named - view.total - (view.expected(rivalry.T) + 1e-12).log()) / 3

    # The log odds by which an image's nouns fit it better than the core, and the core's fit the core better.
    said, totals = study.said, view.total - cores.centres(view.total).T
    core_images, core_said = cores.centres(images), cores.centres(said)
    yield "own nouns", ((said * images).sum(1, keepdim=True) - said @ core_images.T - totals) / 2 - 1
    yield "core's nouns", ((core_said * core_images).sum(1) - images @ core_said.T + totals) / 2 - 1
    yield "gist", 4 * cores.cosines(F.normalize(study.gists, dim=1)) - 2.4


def _of_looks(study: Study, cores: Cores) -> Clues:
    survey, centres = study.survey, F.normalize(cores.centres(study.looks), dim=1)
    cosines = study.looks @ centres.T
    yield "looks", 4 * cosines - 2
    yield "looks, against the core's", 4 * (cosines - cores.own(cosines))
    yield "looks, unsmoothed", 4 * survey.features @ centres.T - 2
    yield "choice by looks", (SHARPNESS * cosines).log_softmax(1) / 2
    yield "nearest other core", 4 * (centres @ centres.T).fill_diagonal_(-0.2).amax(1) - 1
    plain = 8 * cores.cosines(F.normalize(survey.images - survey.mean / 2, dim=1)) - 5
    yield "looks, without the metric", plain
    yield "looks, without the metric: core", cores.own(plain)
    reach = survey.smooth(cores.seeds(len(cosines)), FAR)
    yield "reach", (reach / cores.own(reach) + 1e-3).log() / 2 + 1.5


def _of_images(study: Study, texts: Texts) -> Clues:
    survey, view, size = study.survey, study.views.smoothed, len(study.looks)
    yield "vagueness", torch.special.entr(view.shares).sum(1, keepdim=True) - 2.5
    yield "rarity", view.expected(texts.nouns.rarity[study.reading.nouns, None]) - 1
    yield "density", 5 * (survey.density - survey.density.median())[:, None]
    yield "like its neighbours", 4 * (survey.features * study.looks).sum(1, keepdim=True) - 3
    yield "crowd", 3 / (study.peers.by_gist.own * size)
    yield "sameness", torch.tensor(survey.sameness)
    yield "many images", torch.tensor(trust(size))
    yield "many concepts", torch.tensor(math.log(min(len(texts.concepts), MANY_CONCEPTS)) - 2)


def _divide(values: Tensor) -> Tensor:
    """Otsu's threshold: the largest of the low values, where low and high ones are furthest apart."""
    values, low = values.sort().values, torch.arange(1, len(values) + 1)
    excess = (values - values.mean()).cumsum(0)
    return values[(excess.square() / (low * (len(values) - low)).clamp_min(1)).argmax()]
