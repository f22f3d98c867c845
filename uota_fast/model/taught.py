"""What answers have taught a run: the step that follows its head."""

from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uota_fast.model.transfer import TransferNetwork
from uota_fast.model.verdict import UNKNOWN, Verdict

TEMPERATURE = 0.05  # of the softmax over cosine similarities
HEAD_BONUS = 0.02  # the similarity by which a prototype must win to take an image from a class that the head gave it
SAME_IMAGE = 0.95  # the centred cosine above which an image is a copy of an answered one
TRANSFERABLE = 1.0  # w_0
NEVER = -1e4  # a similarity that cannot win


def centred(embeddings: Tensor, mean: Tensor) -> Tensor:
    return F.normalize(embeddings.float() - mean, dim=1)


class Prototypes(nn.Module):
    """G_p: a bottleneck, then the cosine similarity to labelled vectors. A label may have several, UNKNOWN too."""

    labels: Tensor
    answered: Tensor

    def __init__(self, dim: int, width: int, count: int) -> None:
        super().__init__()
        self.bottleneck = nn.Parameter(torch.zeros(dim, width))
        self.vectors = nn.Parameter(torch.zeros(count, width))
        self.register_buffer("labels", torch.zeros(count, dtype=torch.long))
        self.register_buffer("answered", torch.zeros(count, dtype=torch.bool))

    @classmethod
    def of(cls, bottleneck: Tensor, vectors: Tensor, labels: Tensor, answered: Tensor) -> "Prototypes":
        prototypes = cls(bottleneck.shape[0], bottleneck.shape[1], len(vectors))
        prototypes.load_state_dict(
            {"bottleneck": bottleneck, "vectors": vectors, "labels": labels, "answered": answered}
        )
        return prototypes

    def project(self, features: Tensor) -> Tensor:
        return F.normalize(features @ self.bottleneck, dim=1)

    def similarity(self, projected: Tensor) -> Tensor:
        return projected @ F.normalize(self.vectors, dim=1).T

    def forward(self, features: Tensor) -> Tensor:
        return self.similarity(self.project(features))


def admissible(similarity: Tensor, labels: Tensor, answered: Tensor, head_label: Tensor) -> Tensor:
    """Similarities [N, P] under the rule that only an answer can overturn the head."""
    agrees = labels == head_label[:, None]
    bonus = HEAD_BONUS * (agrees & (labels != UNKNOWN)).to(similarity.dtype)
    return torch.where(agrees | answered, similarity + bonus, NEVER)


class Taught(nn.Module):
    """Revises a head's verdicts; labels index the run's classes, then its taught names.

    Without source classes, the nearest prototype decides, and the head where none is near. With them, AUAN's rule
    holds: the source classifier where the transfer score passes w_0, else the nearest prototype of another class.
    Either way, a copy of an answered image gets that answer.
    """

    mean: Tensor
    floor: Tensor
    examples: Tensor
    example_labels: Tensor
    source_labels: Tensor

    def __init__(
        self,
        dim: int,
        width: int = 0,
        prototypes: int = 0,
        examples: int = 0,
        source_classes: int = 0,
        source: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.config: dict[str, Any] = {
            "dim": dim,
            "width": width,
            "prototypes": prototypes,
            "examples": examples,
            "source_classes": source_classes,
            "source": source,
        }
        self.prototypes = Prototypes(dim, width, prototypes) if prototypes else None
        self.network = TransferNetwork(dim, source_classes) if source_classes else None
        self.source = Source(**source) if source else None
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("floor", torch.zeros(()))
        self.register_buffer("examples", torch.zeros(examples, dim))
        self.register_buffer("example_labels", torch.zeros(examples, dtype=torch.long))
        self.register_buffer("source_labels", torch.zeros(source_classes, dtype=torch.long))
        self.requires_grad_(False).eval()

    def replaced(self, **parts: Any) -> "Taught":
        """A copy with other submodules and buffers, and the config that fits them."""
        changed = deepcopy(self)
        for name, part in parts.items():
            setattr(changed, name, deepcopy(part))
        count, width = (0, 0) if changed.prototypes is None else changed.prototypes.vectors.shape
        changed.config |= {
            "width": width,
            "prototypes": count,
            "examples": len(changed.examples),
            "source_classes": len(changed.source_labels),
            "source": None if changed.source is None else changed.source.config,
        }
        return changed.requires_grad_(False).eval()

    def forward(self, embeddings: Tensor, verdict: Verdict) -> Verdict:
        features = centred(embeddings, self.mean)
        if self.network is not None:
            verdict = self._transfer(self.network, features, verdict)
        elif self.prototypes is not None:
            verdict = self._correct(self.prototypes, features, verdict)
        return self._recall(features, verdict) if self.config["examples"] else verdict

    def _correct(self, prototypes: Prototypes, features: Tensor, head: Verdict) -> Verdict:
        similarity = admissible(prototypes(features), prototypes.labels, prototypes.answered, head.label)
        nearest = _nearest(similarity, prototypes.labels, self.floor, head.label)
        kept = nearest.label == head.label
        return Verdict(
            nearest.label,
            torch.where(kept, nearest.confidence * head.confidence, nearest.confidence),
            torch.where(kept, head.known, nearest.known),
        )

    def _transfer(self, network: TransferNetwork, features: Tensor, head: Verdict) -> Verdict:
        probabilities, transfer = network(features)
        confidence, index = probabilities.max(1)
        shared = Verdict(self.source_labels[index], confidence, transfer / 2)
        other = Verdict(torch.full_like(index, UNKNOWN), 1 - transfer / 2, transfer / 2)
        if (prototypes := self.prototypes) is not None:
            similarity = admissible(prototypes(features), prototypes.labels, prototypes.answered, head.label)
            nearest = _nearest(similarity, prototypes.labels, self.floor, other.label)
            other = _choose(nearest.label != UNKNOWN, nearest, other)
        return _choose(transfer > TRANSFERABLE, shared, other)

    def _recall(self, features: Tensor, verdict: Verdict) -> Verdict:
        similarity, index = (features @ self.examples.T).max(1)
        label = self.example_labels[index]
        answer = Verdict(label, torch.ones_like(similarity), (label != UNKNOWN).to(similarity.dtype))
        return _choose(similarity > SAME_IMAGE, answer, verdict)


class Source(nn.Module):
    """The embedded source images, kept so that later rounds need neither their folder nor the image tower."""

    embeddings: Tensor
    classes: Tensor  # index config["names"]

    def __init__(self, folder: str, names: list[str], images: int, dim: int) -> None:
        super().__init__()
        self.config: dict[str, Any] = {"folder": folder, "names": names, "images": images, "dim": dim}
        self.register_buffer("embeddings", torch.zeros(images, dim, dtype=torch.float16))
        self.register_buffer("classes", torch.zeros(images, dtype=torch.long))


def _nearest(similarity: Tensor, labels: Tensor, floor: Tensor, fallback: Tensor) -> Verdict:
    """The label of the most similar prototype, or `fallback` [N] where none reaches `floor`."""
    similarity = torch.cat([torch.zeros_like(similarity[:, :1]) + floor, similarity], 1)
    labels = torch.cat([fallback[:, None], torch.zeros_like(fallback)[:, None] + labels], 1)
    label = labels.gather(1, similarity.argmax(1, keepdim=True))
    weights = (similarity / TEMPERATURE).softmax(1)
    confidence, known = ((weights * chosen).sum(1).clamp(max=1) for chosen in (labels == label, labels != UNKNOWN))
    return Verdict(label[:, 0], confidence, known)


def _choose(condition: Tensor, first: Verdict, second: Verdict) -> Verdict:
    return Verdict(*(torch.where(condition, a, b) for a, b in zip(first, second, strict=True)))
