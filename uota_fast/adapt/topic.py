"""What a collection as a whole is about."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from uota_fast.adapt.scatter import power
from uota_fast.adapt.texts import Nouns

CONTEXT = 0.3  # the share of the collection's mean that texts are not asked to explain: its medium, its shop shelves
TOPICAL = 0.9  # the weight of the nouns that suit the collection, against the whole vocabulary
READ = 1024  # images
ONE_KIND, STEEPNESS = 0.65, 35.0  # the length of the mean gist at which one kind starts to fill a collection
KIND_SHARPNESS = 4.0  # how fast two images stop being of one kind as their gists part
WORDS = 20  # nouns in a gist


@dataclass(frozen=True)
class Topic:
    sameness: float  # 0 for a mixed collection, 1 where one kind of thing fills it
    mean: Tensor  # [D]
    meaning: Tensor  # [D, D] stretches the directions in which its nouns differ: for clothes, the cut, not the colour


def find_topic(images: Tensor, nouns: Nouns) -> Topic:
    """Common kinds get fewer votes an image. A mean inside one large kind would split it, and lump all the others."""
    some = images[:: 1 + len(images) // READ]
    scale = nouns.scale(some)
    logits = scale * some @ nouns.embeddings.T
    gists = _gists(logits - nouns.rarity, nouns)
    sameness = float((STEEPNESS * (gists.mean(0).norm() - ONE_KIND)).sigmoid())
    crowds = (KIND_SHARPNESS * (gists @ gists.T - 1)).exp().sum(1) + 1
    # A large kind spreads, so its crowds understate it, and the mean must discount them more.
    mean, votes = F.normalize(crowds**-1.5, p=1, dim=0) @ some, F.normalize(1 / crowds, p=1, dim=0)
    logits = 2 * (logits - CONTEXT * scale * nouns.embeddings @ mean) - nouns.rarity
    return Topic(sameness, mean, _meaning(votes @ logits.softmax(1), nouns))


def _gists(logits: Tensor, nouns: Nouns) -> Tensor:
    """For each image, the unit direction of its likeliest nouns from the mean noun."""
    values, rows = logits.topk(min(WORDS, logits.shape[1]))
    directions = F.normalize(nouns.embeddings[rows] - nouns.mean, dim=2)
    return F.normalize((values.softmax(1)[:, None] @ directions)[:, 0], dim=1)


def _meaning(use: Tensor, nouns: Nouns) -> Tensor:
    use, rows = use.topk(min(2000, len(use)))
    topical = nouns.embeddings[rows].T.cov(aweights=use + 1e-8, correction=0)
    general = nouns.covariance / nouns.covariance.trace()
    return power(general.lerp(topical / topical.trace().clamp_min(1e-30), TOPICAL), 0.3, 0.0)
