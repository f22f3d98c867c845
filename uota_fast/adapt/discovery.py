"""Anchor discovery: which images are of a class, and which of none."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from uota_fast.adapt.belief import Weights, believe
from uota_fast.adapt.evidence import gather
from uota_fast.adapt.mixture import cover, settle, trust, with_strays
from uota_fast.adapt.reading import Reading, in_family, read
from uota_fast.adapt.survey import CHUNK, Survey, distinct_rows, survey
from uota_fast.adapt.texts import Texts
from uota_fast.ops import ANCHOR_FREE, classify

SAMPLE, MAX_SAMPLE, SAMPLE_PER_CONCEPT = 4096, 16384, 16
NEIGHBOURS = 10
DENSE, DENSE_PER_CONCEPT = 3000, 100  # past both, twice the neighbours span what a class varies by
SCOUTS = 16  # best matches of each concept that join the sample
MAX_CONCEPTS = 2048  # past this, only the likeliest get anchors
MAX_RIVALS = 200
RIVAL_GAIN = 6.0  # what two images that it suits best would give
LEAN = 0.3  # how far a column moves from its text towards its images


class Discovery(NamedTuple):
    anchors: Tensor  # [N] a row of `columns`, or ANCHOR_FREE. A row past the classes means unknown.
    columns: Tensor  # [classes + backgrounds, D]: the classes, the things to reject, the rival nouns, the strays


def discover(embeddings: Tensor, texts: Texts, *, seed: int, weights: Weights | None = None) -> Discovery:
    surveyed = survey_sample(embeddings, texts, seed)
    likely = _likely_concepts(surveyed.images, texts)
    reading, shortlist, nouns = read(surveyed, texts.nouns), texts.only(likely), texts.nouns.embeddings
    posterior, rivals = assign(surveyed, reading, shortlist, weights or Weights.shipped())

    # The mean noun is "a photo of a thing": it wins where no particular text fits.
    columns = torch.cat([texts.prototypes(), nouns[reading.nouns[rivals]], F.normalize(nouns.mean(0), dim=0)[None]])
    column_of_group = torch.cat([likely, torch.arange(len(texts.concepts), len(columns))])
    columns.index_add_(0, column_of_group[:-1], LEAN * _offsets(surveyed, posterior[:, :-1]))

    # Doubtful images are anchored too: left to the paper's thresholds, they end up wrong more often.
    known, background = posterior.tensor_split([shortlist.classes], dim=1)
    group = torch.where(
        background.sum(1) < 0.5, F.pad(known, (0, 1)).argmax(1), shortlist.classes + background.argmax(1)
    )
    anchors = surveyed.extend(embeddings, column_of_group[group])
    if len(likely) < len(texts.concepts):
        best = torch.cat([classify(chunk.float(), texts.names, 1.0)[0] for chunk in embeddings.split(CHUNK)])
        anchors[~torch.isin(texts.owners[best], likely)] = ANCHOR_FREE
    return Discovery(anchors, F.normalize(columns, dim=1))


def survey_sample(embeddings: Tensor, texts: Texts, seed: int) -> Survey:
    rows = _sample_rows(embeddings, texts, seed)
    dense = len(rows) > max(DENSE, DENSE_PER_CONCEPT * len(texts.concepts))
    return survey(embeddings[rows], texts.nouns, 2 * NEIGHBOURS if dense else NEIGHBOURS)


def _sample_rows(embeddings: Tensor, texts: Texts, seed: int) -> Tensor:
    """A uniform sample, and each concept's best matches: a rare class must not be sampled away."""
    rows = distinct_rows(embeddings, torch.Generator().manual_seed(seed))
    size = min(max(SAMPLE, SAMPLE_PER_CONCEPT * len(texts.concepts)), MAX_SAMPLE)
    scouts = min(SCOUTS, size // 4 // len(texts.concepts))
    if len(rows) <= size or not scouts:
        return rows[:size]
    scores, best = torch.empty(0, len(texts.concepts)), torch.empty(0, len(texts.concepts), dtype=torch.long)
    for chunk in rows.split(CHUNK):
        scores, kept = torch.cat([scores, texts.similarity(embeddings[chunk].float())]).topk(scouts, dim=0)
        best = torch.cat([best, chunk[:, None].expand(-1, best.shape[1])]).gather(0, kept)
    return torch.cat([rows[:size], best.flatten()]).unique()


def _likely_concepts(images: Tensor, texts: Texts) -> Tensor:
    if len(texts.concepts) <= MAX_CONCEPTS:
        return torch.arange(len(texts.concepts))
    votes = torch.cat([texts.similarity(chunk).topk(3).indices.flatten() for chunk in images.split(256)])
    return votes.bincount(minlength=len(texts.concepts)).topk(MAX_CONCEPTS).indices.sort().values


def assign(surveyed: Survey, reading: Reading, texts: Texts, weights: Weights) -> tuple[Tensor, Tensor]:
    """The posterior over the concepts, the rivals and the strays; and the rivals, as columns of the reading."""
    belief = believe(gather(surveyed, reading, texts), weights)[-1]
    named, unnamed = belief[:, :-1], belief[:, -1:]
    same_words = (texts.nouns.embeddings[reading.nouns] @ texts.names.T).amax(1) > 0.99
    foreign = reading.logits.masked_fill(same_words | in_family(reading, texts).any(0), -1e4)
    rivals = cover(foreign, unnamed[:, 0], RIVAL_GAIN, MAX_RIVALS)
    kinds = settle(surveyed.features, with_strays(reading.logits, rivals), trust(len(belief)))
    return torch.cat([named, unnamed * kinds], dim=1), rivals


def _offsets(surveyed: Survey, posterior: Tensor) -> Tensor:
    """For each group, its distance from the mean, in the direction that tells it apart under the metric."""
    offsets = posterior.T @ (surveyed.images - surveyed.mean) / (posterior.sum(0)[:, None] + 2)
    return F.normalize(offsets @ surveyed.metric @ surveyed.metric.T, dim=1) * offsets.norm(dim=1, keepdim=True)
