"""AUAN's losses. Only the paper's supplement was at hand, so they are a reconstruction; docs/active.md gives them."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uota_fast.model.taught import NEVER, TEMPERATURE, TRANSFERABLE, Prototypes
from uota_fast.model.transfer import TransferNetwork, transfer_score

CURRICULUM = 0.2  # alpha
CLUSTERING_WEIGHT = 0.01
CLASS_WEIGHT_MEMORY = 0.95  # V is a running mean over batches
UNLABELLED = -2


class Batch(NamedTuple):
    """Labels below the number of source classes are those classes."""

    source: Tensor
    source_labels: Tensor
    target: Tensor
    target_rows: Tensor
    target_labels: Tensor  # answers and pseudo-labels, else UNLABELLED
    labelled: Tensor
    labels: Tensor


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, strength: Tensor) -> Tensor:
        ctx.strength = strength
        return features.view_as(features)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return -ctx.strength[:, None] * gradient, None


def curriculum(progress: float) -> float:
    """w_alpha: the transfer score that a target image needs to be aligned with the source."""
    return TRANSFERABLE + (1 - progress) * CURRICULUM


class AuanLoss(nn.Module):
    def __init__(self, network: TransferNetwork, prototypes: Prototypes, target: Tensor, curricula: bool) -> None:
        super().__init__()
        self.network, self.prototypes, self.curricula = network, prototypes, curricula
        self.classes = network.classes
        self.present = torch.zeros(len(prototypes.labels), dtype=torch.bool)  # the prototypes added so far
        self.class_weight = torch.full((self.classes,), 1 / self.classes)
        self.memory = prototypes.project(target).detach()  # every target image as last seen, for L_nc's neighbours

    def forward(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        losses = self._adcl(batch, progress)
        return losses | self._prototype_losses(batch) if len(batch.labels) else losses

    def _adcl(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        sizes = [len(batch.source), len(batch.target), len(batch.labelled)]
        hidden = self.network.hidden(torch.cat([batch.source, batch.target, batch.labelled]))
        source, target, labelled = self.network.classifier(hidden).log_softmax(1).split(sizes)
        shared = batch.labels < self.classes
        classify = F.nll_loss(source, batch.source_labels)
        classify = classify + _mean(F.nll_loss(labelled[shared], batch.labels[shared], reduction="none"))

        # An image of a new class teaches the discriminator, but is never drawn towards the source.
        private = batch.target_labels >= self.classes
        strength = math.tanh(5 * progress) * torch.cat([torch.ones(sizes[0]), ~private])
        logits = self.network.discriminator(ReverseGradient.apply(hidden[: len(strength)], strength))
        source_logit, target_logit = logits[:, 0].split(sizes[:2])
        if not self.curricula:
            return {"classify": classify, "adversarial": (F.softplus(-source_logit) + F.softplus(target_logit)).mean()}

        with torch.no_grad():
            probabilities = target.exp()[:, : self.classes]
            transferable = transfer_score(probabilities, target_logit) >= curriculum(progress)
            aligned = torch.where(batch.target_labels == UNLABELLED, transferable, ~private)
            self.class_weight.lerp_((aligned[:, None] * probabilities).mean(0), 1 - CLASS_WEIGHT_MEMORY)
            weight = (self.class_weight / self.class_weight.max().clamp_min(1e-30))[batch.source_labels]
        return {
            "classify": classify,
            "adversarial": (weight * F.softplus(-source_logit) + (aligned | private) * F.softplus(target_logit)).mean(),
            "diverse": -(~aligned * _entropy(target)).mean() - _mean(_entropy(labelled[~shared])),
        }

    def _prototype_losses(self, batch: Batch) -> dict[str, Tensor]:
        projected = self.prototypes.project(torch.cat([batch.target, batch.labelled]))
        similarity = self.prototypes.similarity(projected).masked_fill(~self.present, NEVER)
        size = len(batch.target)
        self.memory[batch.target_rows] = projected[:size].detach()
        neighbours = (projected[:size] @ self.memory.T).scatter(1, batch.target_rows[:, None], NEVER)
        entropy = _entropy((torch.cat([neighbours, similarity[:size]], 1) / TEMPERATURE).log_softmax(1))
        return {
            "prototype": F.cross_entropy(similarity[size:] / TEMPERATURE, batch.labels),
            "clustering": CLUSTERING_WEIGHT * _mean(entropy[batch.target_labels == UNLABELLED]),
        }


def _mean(values: Tensor) -> Tensor:
    return values.sum() / max(1, len(values))


def _entropy(log_probabilities: Tensor) -> Tensor:
    return -(log_probabilities.exp() * log_probabilities).sum(1)
