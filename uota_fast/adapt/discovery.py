"""Anchor discovery: which images are surely of a class, and which surely of none."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from uota_fast.adapt.evidence import Reading, log_odds, read
from uota_fast.adapt.mixture import cover, settle, trust
from uota_fast.adapt.survey import CHUNK, Survey, distinct_rows, survey
from uota_fast.adapt.texts import Texts
from uota_fast.ops import ANCHOR_FREE

SAMPLE, MAX_SAMPLE, SAMPLE_PER_CONCEPT = 4096, 16384, 16
MAX_CONCEPTS = 2048
SCOUTS = 16
P = dict(tw=2, least=6, cavg=0.5, lim=100, rel=0, half=100, stray=3, sure=0.8)


class Discovery(NamedTuple):
    anchors: Tensor  # [N] a row of `columns`, or ANCHOR_FREE. A row past the classes means surely unknown.
    columns: Tensor  # [classes + backgrounds, D]: the classes, the things to reject, then rival nouns


def discover(embeddings: Tensor, texts: Texts, *, seed: int) -> Discovery:
    surveyed = survey(embeddings[sample_rows(embeddings, texts, seed)], texts.nouns.covariance)
    present = _likely_concepts(surveyed.images, texts)
    reading, likely = read(surveyed, texts.nouns), texts.only(present)
    posterior, rivals = assign(surveyed, reading, likely)
    strays = F.normalize(texts.nouns.embeddings.mean(0, keepdim=True), dim=1)
    columns = torch.cat([texts.prototypes(), texts.nouns.embeddings[reading.nouns[rivals]], strays])
    column_of_group = torch.cat([present, torch.arange(len(texts.concepts), len(columns))])

    best_class, label = posterior[:, : likely.classes].max(1)
    unknown = posterior[:, likely.classes :]
    group = torch.where(unknown.sum(1) > 0.5, likely.classes + unknown.argmax(1), label)
    sure = torch.maximum(best_class, unknown.sum(1)) > P["sure"]
    return Discovery(surveyed.extend(embeddings, torch.where(sure, column_of_group[group], ANCHOR_FREE)), columns)


def sample_rows(embeddings: Tensor, texts: Texts, seed: int) -> Tensor:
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


def assign(surveyed: Survey, reading: Reading, texts: Texts) -> tuple[Tensor, Tensor]:
    odds = log_odds(surveyed, reading, texts)
    known = odds.logsumexp(1, keepdim=True)
    rivals = cover(reading.logits, (-known[:, 0]).sigmoid(), max(P["rel"] * len(odds), P["least"]), P["lim"])
    stray = reading.logits.amax(1, keepdim=True) - P["stray"]
    rival_prior = torch.cat([reading.logits[:, rivals], stray], 1).log_softmax(1)
    weight = trust(len(odds))
    groups = settle(surveyed.features, torch.cat([odds, rival_prior], 1), 2 * weight)
    odds = odds + weight * P["cavg"] * (groups @ (groups.T @ known / (groups.sum(0)[:, None] + 1e-6)) - known)
    return settle(surveyed.features, torch.cat([P["tw"] * odds, rival_prior], 1), weight), rivals
