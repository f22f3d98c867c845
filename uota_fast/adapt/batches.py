"""What the anchored head trains on."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from uota_fast.adapt.discovery import Discovery
from uota_fast.adapt.survey import CHUNK
from uota_fast.adapt.texts import Texts
from uota_fast.ops import ANCHOR_UNKNOWN, classify

JITTER = 0.25  # of the difference between two images, which varies an image only in ways that the collection varies
IMAGINED_SHARE = 0.1
HESITATION = 0.12  # the share of an anchor's doubt that goes to its second choice; more costs accuracy
COMMON = 1.5  # the rarity below which a noun is common: about a quarter of them
UNRELATED = 0.3  # the cosine about the mean noun below which a noun has nothing to do with a class


class HeadBatches:
    """Anchors and embeddings, as a function of the step. Small groups are drawn more often than their share.

    Each batch ends with imagined strays, the mean image moved towards unrelated nouns. Without them the head would
    reject only the kinds of unknown that it was trained with. Classes with no images are imagined the same way, or
    training would make it forget them. A doubtful image sometimes gets its second choice, so the head learns the doubt.
    """

    def __init__(self, embeddings: Tensor, texts: Texts, discovery: Discovery, size: int, seed: int) -> None:
        self.embeddings, self.size, self.seed = embeddings, size, seed
        self.mean = torch.stack([chunk.float().sum(0) for chunk in embeddings.split(CHUNK)]).sum(0) / len(embeddings)
        self.seconds, self.doubts = discovery.seconds, discovery.doubts
        self.stray = len(discovery.columns) - 1
        self.anchors = discovery.anchors.masked_fill(discovery.anchors == ANCHOR_UNKNOWN, self.stray)
        _, group, sizes = self.anchors.unique(return_inverse=True, return_counts=True)
        self.cumulative = sizes[group].double().rsqrt().cumsum(0)
        self.directions = _unrelated_nouns(texts)
        self.empty = torch.isin(torch.arange(texts.classes), self.anchors.unique(), invert=True).nonzero()[:, 0]
        self.empty_directions = F.normalize(discovery.columns[self.empty] - texts.nouns.mean, dim=1)

    def __call__(self, step: int) -> tuple[Tensor, Tensor]:
        random = np.random.default_rng([self.seed, step])

        def pairs(rows: Tensor, count: int) -> Tensor:
            return rows[torch.from_numpy(random.integers(len(rows), size=(2, count)))].float()

        rows = torch.searchsorted(self.cumulative, torch.from_numpy(random.random(self.size)) * self.cumulative[-1])
        first, second = pairs(self.embeddings, self.size)
        batch = self.embeddings[rows].float() + JITTER * (first - second)
        hesitant = torch.from_numpy(random.random(self.size)) < HESITATION * self.doubts[rows]
        anchors, count = (
            torch.where(hesitant, self.seconds[rows], self.anchors[rows]),
            round(IMAGINED_SHARE * self.size),
        )
        if len(self.directions):
            first, second = pairs(self.directions, count)
            batch, anchors = (
                torch.cat([batch, self.mean + (first + second) / 2]),
                F.pad(anchors, (0, count), value=self.stray),
            )
            if len(self.empty):
                picked = torch.from_numpy(random.integers(len(self.empty), size=min(count, len(self.empty))))
                imagined = self.mean + (self.empty_directions[picked] + first[: len(picked)] / 2) / 2
                batch, anchors = torch.cat([batch, imagined]), torch.cat([anchors, self.empty[picked]])
        return anchors, F.normalize(batch, dim=1)


def _unrelated_nouns(texts: Texts) -> Tensor:
    """Unit directions, from the mean noun, of the common nouns that are far from every class."""
    centre, common = texts.nouns.mean, texts.nouns.rarity < COMMON
    common[[row for relatives in texts.relatives[: texts.classes] for row in relatives.family]] = False
    directions = F.normalize(texts.nouns.embeddings[common] - centre, dim=1)
    names = F.normalize(texts.names[texts.owners < texts.classes] - centre, dim=1)
    nearest = names[classify(directions, names, 1.0)[0]]
    return directions[(directions * nearest).sum(1) < UNRELATED]
