"""Which images are surveyed, and how they speak for the rest."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from uota_fast.adapt.survey import CHUNK, Survey, survey
from uota_fast.adapt.texts import Texts

SAMPLE, MAX_SAMPLE, SAMPLE_PER_CONCEPT = 4096, 16384, 16
SCOUTS = 16  # best matches of each concept that join the sample
NEIGHBOURS = 10
DENSE, DENSE_PER_CONCEPT = 3000, 100  # past both, twice the neighbours span what a class varies by
VOTERS, VOTE_DIMENSIONS = 5, 128


@dataclass(frozen=True)
class Sample:
    embeddings: Tensor  # [N, D] the whole collection
    survey: Survey
    voters: Tensor  # [N, VOTERS] each image's nearest surveyed ones, nearest first
    votes: Tensor  # [N, VOTERS] their weights

    def speakers(self, labels: Tensor) -> Tensor:
        """For every image, the nearest surveyed one whose label wins the vote."""
        voted = []
        for voters, votes in zip(self.voters.split(CHUNK), self.votes.split(CHUNK), strict=True):
            options = labels[voters]
            support = ((options[:, :, None] == options[:, None]) * votes[:, None]).sum(2)
            voted.append(voters.gather(1, support.argmax(1, keepdim=True))[:, 0])
        return torch.cat(voted)


def take_sample(embeddings: Tensor, texts: Texts, seed: int) -> Sample:
    rows = _rows(embeddings, texts, seed)
    dense = len(rows) > max(DENSE, DENSE_PER_CONCEPT * len(texts.concepts))
    surveyed = survey(embeddings[rows], texts.nouns, 2 * NEIGHBOURS if dense else NEIGHBOURS)
    return Sample(embeddings, surveyed, *_voters(embeddings, surveyed))


def distinct_rows(embeddings: Tensor, generator: torch.Generator) -> Tensor:
    """One row of each set of identical embeddings, shuffled."""
    key = torch.randint(2**40, (embeddings.shape[1],), generator=generator)
    hashes = torch.cat([(chunk.half().view(torch.int16) * key).sum(1) for chunk in embeddings.split(CHUNK)])
    values, groups = hashes.unique(return_inverse=True)
    first = torch.full_like(values, len(embeddings)).scatter_reduce_(0, groups, torch.arange(len(groups)), "amin")
    return first[torch.randperm(len(first), generator=generator)]


def _rows(embeddings: Tensor, texts: Texts, seed: int) -> Tensor:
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


def _voters(embeddings: Tensor, surveyed: Survey) -> tuple[Tensor, Tensor]:
    basis = torch.linalg.eigh(surveyed.features.T @ surveyed.features).eigenvectors[:, -VOTE_DIMENSIONS:]
    projection, electorate = surveyed.metric @ basis, F.normalize(surveyed.features @ basis, dim=1)
    found = []
    for chunk in embeddings.split(512):  # small enough to stay in the cache
        features = F.normalize((chunk.float() - surveyed.mean) @ projection, dim=1)
        found.append((features @ electorate.T).topk(min(VOTERS, len(electorate))))
    return torch.cat([part.indices for part in found]), (1.001 - torch.cat([part.values for part in found])) ** -3
