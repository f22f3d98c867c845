"""Every text that the default recipe compares images with: the user's names, and the vocabulary's nouns."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional as F

from uota_fast.adapt.nouns import Relatives, vocabulary
from uota_fast.data.classes import Concept
from uota_fast.model.clip import Clip
from uota_fast.model.text import PAPER_PROMPT, embed_texts, spoken
from uota_fast.storage import atomic, cache_dir

_RARITY, _USUAL_SURPRISE, _SURPRISES = 0.45, 10, (8, 24)  # logits for each nat of a noun's surprise, within bounds
SPREAD = 2.8  # the deviation of an image's logits over the nouns, as ViT-B/32 has it at scale 100
_REWORDINGS = ("a picture of a {}.", "a photo of the small {}.", "a photo of many {}.", "itap of a {}.")


@dataclass(frozen=True)
class Nouns:
    words: list[str]
    embeddings: Tensor  # [V, D]
    rarity: Tensor  # [V] logits. CLIP ignores how rare a word is, so among thousands some odd one always wins.

    @cached_property
    def mean(self) -> Tensor:
        return self.embeddings.mean(0)

    @cached_property
    def covariance(self) -> Tensor:
        return self.embeddings.T.cov()

    def scale(self, images: Tensor) -> float:
        """What turns these images' cosines with texts into logits of one spread, whatever the model."""
        return SPREAD / float(((images @ self.covariance) * images).sum(1).median().clamp_min(1e-12).sqrt())


@dataclass(frozen=True)
class Texts:
    """A concept is a class or, from index `classes` on, a thing to reject."""

    classes: int
    concepts: list[str]
    names: Tensor  # [M, D] every name, alias and description
    reworded: Tensor  # [M, D] the same in other sentences, averaged
    owners: Tensor  # [M] the concept of each
    relatives: list[Relatives]  # of each concept
    nouns: Nouns

    def prototypes(self) -> Tensor:
        """One unit vector a concept."""
        total = self.names.new_zeros(len(self.concepts), self.names.shape[1])
        return F.normalize(total.index_add_(0, self.owners, self.names), dim=1)

    def similarity(self, images: Tensor, names: Tensor | None = None) -> Tensor:
        """[N, concepts]: each concept by the name that fits best. `names` stands in for the names' embeddings."""
        by_name = images @ (self.names if names is None else names).T
        if len(self.names) == len(self.concepts):
            return by_name
        best = by_name.new_empty(len(images), len(self.concepts))
        return best.scatter_reduce_(1, self.owners.expand_as(by_name), by_name, "amax", include_self=False)

    def only(self, concepts: Tensor) -> "Texts":
        """The same with just these concepts, given in ascending order."""
        kept, rows = concepts.tolist(), torch.isin(self.owners, concepts)
        return Texts(
            int((concepts < self.classes).sum()),
            [self.concepts[concept] for concept in kept],
            self.names[rows],
            self.reworded[rows],
            torch.searchsorted(concepts, self.owners[rows]),
            [self.relatives[concept] for concept in kept],
            self.nouns,
        )


def describe(
    clip: Clip, classes: Sequence[Concept], reject: Sequence[Concept] = (), device: str | torch.device = "cpu"
) -> Texts:
    concepts = [*classes, *reject]
    names = [(owner, name) for owner, concept in enumerate(concepts) for name in (concept.name, *concept.aliases)]
    sentences = [prompt.format(spoken(name)) for prompt in (PAPER_PROMPT, *_REWORDINGS) for _, name in names]
    embeddings = embed_texts(clip, sentences, device).unflatten(0, (-1, len(names)))
    return Texts(
        len(classes),
        [concept.name for concept in concepts],
        embeddings[0],
        F.normalize(embeddings[1:].sum(0), dim=1),
        torch.tensor([owner for owner, _ in names]),
        relatives(concepts),
        _nouns(clip, device),
    )


def relatives(concepts: Sequence[Concept]) -> list[Relatives]:
    """A noun joins the narrowest family that covers it: with "dog" and "poodle", toy poodles are poodles."""
    names = [(concept.name, *concept.aliases) for concept in concepts]
    covered = [set().union(*map(vocabulary().family, own)) for own in names]
    narrowest = {noun: len(family) for family in sorted(covered, key=len, reverse=True) for noun in family}
    families = ({noun for noun in family if narrowest[noun] == len(family)} for family in covered)
    return [Relatives(family, *vocabulary().wider_and_kin(own)) for family, own in zip(families, names, strict=True)]


def _nouns(clip: Clip, device: str | torch.device) -> Nouns:
    words = vocabulary().words
    prompts = [PAPER_PROMPT.format(word) for word in words]
    digest = hashlib.sha256("\n".join(prompts).encode()).hexdigest()[:8]
    file = cache_dir() / "nouns" / f"{clip.key}-{digest}.safetensors"
    try:
        embeddings = load_file(file)["nouns"]
    except (OSError, SafetensorError):
        embeddings = embed_texts(clip, prompts, device, "Embedding nouns (once for this model)").half()
        with atomic(file) as temporary:
            save_file({"nouns": embeddings}, temporary)
    surprises = torch.tensor(vocabulary().surprises).clamp(*_SURPRISES)
    return Nouns(words, embeddings.float(), _RARITY * (surprises - _USUAL_SURPRISE))
