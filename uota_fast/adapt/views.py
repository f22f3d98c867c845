"""The surveyed images compared with texts in several ways, whose errors differ. The user's names play no part yet."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from uota_fast.adapt.reading import Reading
from uota_fast.adapt.survey import CHUNK, Survey
from uota_fast.adapt.texts import SPREAD, Nouns, Texts
from uota_fast.adapt.topic import CONTEXT

KEPT = 64  # nouns that are remembered for each image


@dataclass(frozen=True)
class View:
    images: Tensor  # [n, D] scaled so that a product with a placed text is a logit
    place: Callable[[Tensor], Tensor]
    total: Tensor  # [n, 1] the log-sum-exp over the nouns
    nouns: Tensor  # [n, KEPT] the likeliest, as columns of the reading
    shares: Tensor  # [n, KEPT] their probabilities

    def named(self, texts: Texts) -> Tensor:
        """[n, concepts] logits."""
        return texts.similarity(self.images, self.place(texts.names))

    def expected(self, of_nouns: Tensor) -> Tensor:
        """For each image, the sum of its nouns' rows of `of_nouns`, weighted by their probabilities."""
        return F.embedding_bag(self.nouns, of_nouns.contiguous(), per_sample_weights=self.shares, mode="sum")

    def share(self, members: Tensor) -> Tensor:
        """[n, concepts]: how much of each image's nouns each row of `members` [concepts, C] holds."""
        return self.expected(members.T.float())

    def family_lead(self, named: Tensor, family: Tensor) -> Tensor:
        """The log odds of each name with its family, against all nouns."""
        return torch.logaddexp(named - self.total, (self.share(family) + 1e-12).log())


@dataclass(frozen=True)
class Views:
    smoothed: View  # the reading's own
    unsmoothed: View
    whole: View  # with nothing of the mean image taken away
    centred: View  # images about their mean, texts about the collection's nouns
    mean: View  # of the mean image alone


def find_views(survey: Survey, reading: Reading, nouns: Nouns) -> Views:
    embeddings, rarity = nouns.embeddings[reading.nouns], nouns.rarity[reading.nouns]

    def view(images: Tensor, place: Callable[[Tensor], Tensor] = lambda texts: texts) -> View:
        placed, parts = place(embeddings), []
        for chunk in images.split(CHUNK):
            logits = chunk @ placed.T - rarity
            total, best = logits.logsumexp(1, keepdim=True), logits.topk(min(KEPT, len(placed)))
            parts.append((total, best.indices, (best.values - total).clamp_min(-40).exp()))
        return View(images, place, *map(torch.cat, zip(*parts, strict=True)))

    mean, smoothed = reading.scale * survey.mean, view(reading.images)
    whole, centre = reading.images + CONTEXT * mean, smoothed.expected(embeddings).sum(0) / smoothed.shares.sum()

    def centred(texts: Tensor) -> Tensor:
        return F.normalize(texts - centre, dim=1)

    spread = ((whole[:: 1 + len(whole) // 256] - mean) @ centred(nouns.embeddings[::20]).T).std(1).median()
    return Views(
        smoothed,
        view(reading.scale * survey.images - CONTEXT * mean),
        view(whole),
        view((whole - mean) * (SPREAD / spread.clamp_min(1e-6)), centred),
        view(mean[None]),
    )
