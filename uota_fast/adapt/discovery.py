"""Anchor discovery: which images are of a class, and which of none."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from uota_fast.adapt.belief import Round, believe, shipped_rounds
from uota_fast.adapt.evidence import gather
from uota_fast.adapt.mixture import cover, settle
from uota_fast.adapt.reading import related
from uota_fast.adapt.sample import Sample
from uota_fast.adapt.study import Study, study
from uota_fast.adapt.survey import CHUNK, Survey
from uota_fast.adapt.texts import Texts
from uota_fast.adapt.topic import CONTEXT
from uota_fast.ops import ANCHOR_FREE, ANCHOR_KNOWN, classify

MAX_CONCEPTS = 2048  # past this, only the likeliest are weighed by all the clues
LEAST_LEAD = -4.0  # the log odds against all nouns from which one of the others gets an image
MAX_RIVALS = 200
RIVAL_GAIN = 6.0  # what two images that it suits best would give
LEAN = 0.3  # how far a column moves from its text towards its images


class Discovery(NamedTuple):
    anchors: Tensor  # [N] a row of `columns`. A row past the classes means unknown.
    columns: Tensor  # [classes + backgrounds, D]: the classes, the things to reject, the rival nouns, the strays
    seconds: Tensor  # [N] the row of `columns` that is likeliest if the anchor is wrong
    doubts: Tensor  # [N] the probability that it is, at most a half

    def overridden(self, anchors: Tensor, classes: int) -> "Discovery":
        """The same, but for the anchors that are not free here, which are beyond doubt.

        An image that is only said to be known gets its likeliest class: left to itself, it drifts to the background.
        """
        likeliest = torch.where(self.anchors < classes, self.anchors, self.seconds)
        free, anchors = anchors == ANCHOR_FREE, torch.where(anchors == ANCHOR_KNOWN, likeliest, anchors)
        return self._replace(anchors=torch.where(free, self.anchors, anchors), doubts=self.doubts * free)


def discover(sample: Sample, texts: Texts, rounds: Sequence[Round] = ()) -> Discovery:
    surveyed = sample.survey
    likely = _likely_concepts(surveyed.images, texts)
    shortlist, nouns = texts.only(likely), texts.nouns
    posterior, rivals = assign(study(surveyed, nouns), shortlist, rounds or shipped_rounds())

    # The mean noun is "a photo of a thing": it wins where no particular text fits.
    columns = torch.cat([texts.prototypes(), nouns.embeddings[rivals], F.normalize(nouns.mean, dim=0)[None]])
    column_of_group = torch.cat([likely, torch.arange(len(texts.concepts), len(columns))])
    columns.index_add_(0, column_of_group[:-1], LEAN * _offsets(surveyed, posterior[:, :-1]))

    # Doubtful images are anchored too: left to the paper's thresholds, they end up wrong more often.
    known, background = posterior.tensor_split([shortlist.classes], dim=1)
    unknown = background.sum(1) >= 0.5
    group = torch.where(unknown, shortlist.classes + background.argmax(1), F.pad(known, (0, 1)).argmax(1))
    others = torch.cat([known, background * ~unknown[:, None]], dim=1).scatter_(1, group[:, None], 0)

    speakers = sample.speakers(group)
    anchors, seconds = column_of_group[group][speakers], column_of_group[others.argmax(1)][speakers]
    doubts = others.sum(1).clamp_max(0.5)[speakers]
    if len(likely) < len(texts.concepts):
        rows, concepts, leads = _unlisted(sample, texts, likely)
        anchors[rows] = torch.where(leads >= LEAST_LEAD, concepts, len(columns) - 1)
        seconds[rows], doubts[rows] = concepts, 0
    return Discovery(anchors, F.normalize(columns, dim=1), seconds, doubts)


def _likely_concepts(images: Tensor, texts: Texts) -> Tensor:
    if len(texts.concepts) <= MAX_CONCEPTS:
        return torch.arange(len(texts.concepts))
    votes = torch.cat([texts.similarity(chunk).topk(3).indices.flatten() for chunk in images.split(256)])
    return votes.bincount(minlength=len(texts.concepts)).topk(MAX_CONCEPTS).indices.sort().values


def _unlisted(sample: Sample, texts: Texts, likely: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The images whose best name is not a likely concept's; that concept; and the name's lead over the nouns."""
    best = torch.cat([classify(chunk.float(), texts.names, 1.0)[0] for chunk in sample.embeddings.split(CHUNK)])
    rows, nouns, leads = torch.isin(texts.owners[best], likely, invert=True).nonzero()[:, 0], texts.nouns, []
    scale = nouns.scale(sample.survey.images)
    for chunk in rows.split(CHUNK):
        images = scale * (sample.embeddings[chunk].float() - CONTEXT * sample.survey.mean)
        total = (images @ nouns.embeddings.T - nouns.rarity).logsumexp(1)
        leads.append((images * texts.names[best[chunk]]).sum(1) - total)
    return rows, texts.owners[best[rows]], torch.cat(leads)


def assign(studied: Study, texts: Texts, rounds: Sequence[Round]) -> tuple[Tensor, Tensor]:
    """The posterior over the concepts, the rivals and the strays; and the rivals, as rows of the vocabulary."""
    reading, belief = studied.reading, believe(gather(studied, texts), rounds)
    named, unnamed = belief[:, :-1], belief[:, -1:]
    same_words = (texts.nouns.embeddings[reading.nouns] @ texts.names.T).amax(1) > 0.99
    foreign = reading.logits.masked_fill(same_words | related(reading, texts).family.any(0), -1e4)
    rivals = cover(foreign, unnamed[:, 0], RIVAL_GAIN, MAX_RIVALS)
    kinds = settle(studied.survey.features, reading.logits, rivals)
    return torch.cat([named, unnamed * kinds], dim=1), reading.nouns[rivals]


def _offsets(surveyed: Survey, posterior: Tensor) -> Tensor:
    """For each group, its distance from the mean, in the direction that tells it apart under the metric."""
    offsets = posterior.T @ (surveyed.images - surveyed.mean) / (posterior.sum(0)[:, None] + 2)
    return F.normalize(offsets @ surveyed.metric @ surveyed.metric.T, dim=1) * offsets.norm(dim=1, keepdim=True)
