"""Training AUAN on frozen features: a warm-up by ADCL alone, then rounds of answers and joint training."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from uota_fast.active.auan_loss import UNLABELLED, AuanLoss, Batch
from uota_fast.active.selection import Pool, transferable_clusters
from uota_fast.active.space import centres, smoothed
from uota_fast.active.spread import Space, spread
from uota_fast.model.taught import TRANSFERABLE, Prototypes, Taught, centred
from uota_fast.model.transfer import BOTTLENECK, TransferNetwork
from uota_fast.model.verdict import UNKNOWN

BATCH = 36
PSEUDO_LABELLED_BATCH = 3 * BATCH
LEARNING_RATE = 0.01
MOMENTUM = 0.9
ROUNDS = 5
WARM_UP = 0.4  # of all steps


def default_steps(classes: int) -> int:
    return 250 * min(20, math.ceil(classes / 32))


def learning_rate(progress: float) -> float:
    return LEARNING_RATE / (1 + 10 * progress) ** 0.75


@dataclass(frozen=True)
class Target:
    """The unlabelled domain, prepared once."""

    mean: Tensor
    features: Tensor
    smooth: Tensor
    space: Space

    @classmethod
    def of(cls, embeddings: Tensor) -> "Target":
        mean = embeddings.float().mean(0)
        features = centred(embeddings, mean)
        return cls(mean, features, smoothed(features), Space.of(features, BOTTLENECK))


@torch.no_grad()
def transfer_pool(network: TransferNetwork, features: Tensor, asked: Tensor) -> Pool:
    probabilities, transfer = network(features)
    hidden = network.hidden(features)
    return Pool(features, hidden, probabilities, transfer <= TRANSFERABLE, asked, lambda points: network(points)[1])


class Auan:
    """A deep copy carries on exactly as the original would, so comparisons can share a warm-up.

    `possible` holds every label that an answer may bring; a label gets its prototype when it first comes up.
    Without `spreading`, neighbours neither smooth the queries' pool nor pass answers on, as in the paper.
    """

    def __init__(
        self,
        source: Tensor,
        source_labels: Tensor,
        target: Target,
        possible: Tensor,
        *,
        steps: int,
        seed: int,
        rounds: int = ROUNDS,
        curricula: bool = True,
    ) -> None:
        # Centring each domain on its own mean removes much of the gap between them.
        self.source, self.target = centred(source, source.float().mean(0)), target
        self.source_classes, self.source_labels = source_labels.unique(return_inverse=True)
        self.labels = torch.cat([self.source_classes, possible[~torch.isin(possible, self.source_classes)].unique()])
        self.round_steps = max(1, round((1 - WARM_UP) * steps / rounds))
        self.warm_up_steps = max(1, steps - rounds * self.round_steps)
        self.steps, self.done, self.seed = self.warm_up_steps + rounds * self.round_steps, 0, seed
        self.spreading = True
        # These three index `self.labels`.
        self.answers, self.hints, self.known = torch.full((3, len(target.features)), UNLABELLED)

        self.random_state = torch.Generator().manual_seed(seed).get_state()
        with self._own_randomness():
            self.network = TransferNetwork(self.source.shape[1], len(self.source_classes)).eval()
        bottleneck, count = target.space.bottleneck, len(self.labels)
        unanswered = torch.zeros(count, dtype=torch.bool)
        self.prototypes = Prototypes.of(bottleneck, torch.zeros(count, bottleneck.shape[1]), self.labels, unanswered)
        self.loss = AuanLoss(self.network, self.prototypes, target.features, curricula)
        self.optimiser = torch.optim.SGD(self.loss.parameters(), LEARNING_RATE, momentum=MOMENTUM)

    def hint(self, head_label: Tensor) -> None:
        """Take the head's word [n] for the classes that the source lacks."""
        rows = ((head_label != UNKNOWN) & ~torch.isin(head_label, self.source_classes)).nonzero()[:, 0]
        self.hints[rows] = self.known[rows] = self._index(head_label[rows])
        self._add_prototypes()

    def warm_up(self) -> None:
        self._train(self.warm_up_steps)

    def pool(self, asked: Tensor) -> Pool:
        return transfer_pool(self.network, self.target.smooth if self.spreading else self.target.features, asked)

    def learn_round(self, pool: Pool, rows: Tensor, answers: Tensor, clusters: int) -> None:
        """Take the answers about `rows`, pseudo-label other images from `pool`, and train on both."""
        self.answers[rows] = self._index(answers)
        self.prototypes.answered[self.answers[rows]] = True
        self.known = self._pseudo_labels(pool, clusters).where(self.answers == UNLABELLED, self.answers)
        self._add_prototypes()
        self._train(self.round_steps)

    def taught(self) -> Taught:
        private = self.loss.present.clone()
        private[: len(self.source_classes)] = False
        trained = self.prototypes
        kept = Prototypes.of(
            trained.bottleneck, trained.vectors[private], self.labels[private], trained.answered[private]
        )
        return Taught(len(self.target.mean)).replaced(
            mean=self.target.mean,
            prototypes=kept if private.any() else None,
            floor=torch.tensor(-2.0),  # the nearest prototype wins, however far
            network=self.network,
            source_labels=self.source_classes,
        )

    @torch.no_grad()
    def _pseudo_labels(self, pool: Pool, clusters: int) -> Tensor:
        labels = torch.full_like(self.answers, UNLABELLED)
        rows, centre = transferable_clusters(pool, clusters, self.seed + self.done)
        if len(rows):
            labels[rows] = self.network(centre)[0].argmax(1)
        labels = labels.where(self.hints == UNLABELLED, self.hints)
        if not self.spreading:
            return labels
        start = labels.where(labels != UNLABELLED, pool.probabilities.argmax(1).masked_fill(pool.unknown, UNKNOWN))
        answered = (self.answers != UNLABELLED).nonzero()[:, 0]
        reached = spread(self.target.space, start, answered, self.answers[answered], self.seed).labels
        return reached.where(reached != UNKNOWN, labels)

    @torch.no_grad()
    def _add_prototypes(self) -> None:
        rows = self.known != UNLABELLED
        means = centres(self.prototypes.project(self.target.features[rows]), self.known[rows], len(self.labels))
        new = torch.isin(torch.arange(len(self.labels)), self.known) & ~self.loss.present
        self.prototypes.vectors[new] = means[new]
        self.loss.present |= new

    def _train(self, steps: int) -> None:
        features, is_answered = self.target.features, self.answers != UNLABELLED
        answered, guessed = is_answered.nonzero()[:, 0], ((self.known != UNLABELLED) & ~is_answered).nonzero()[:, 0]
        self.network.train()
        with self._own_randomness(), torch.enable_grad():
            for _ in range(steps):
                source, target = (torch.randint(len(domain), (BATCH,)) for domain in (self.source, features))
                labelled = torch.cat([_draw(answered, BATCH), _draw(guessed, PSEUDO_LABELLED_BATCH)])
                batch = Batch(
                    *(self.source[source], self.source_labels[source]),
                    *(features[target], target, self.known[target]),
                    *(features[labelled], self.known[labelled]),
                )
                progress = self.done / self.steps
                self.optimiser.param_groups[0]["lr"] = learning_rate(progress)
                self.optimiser.zero_grad()
                sum(self.loss(batch, progress).values(), torch.zeros(())).backward()
                self.optimiser.step()
                self.done += 1
        self.network.eval()

    def _index(self, labels: Tensor) -> Tensor:
        ordered, order = self.labels.sort()
        return order[torch.searchsorted(ordered, labels)]

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """Initialisation and dropout draw from torch's global generator, which is the caller's."""
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self.random_state)
            yield
            self.random_state = torch.get_rng_state()


def _draw(rows: Tensor, count: int) -> Tensor:
    return rows[torch.randint(len(rows), (count,))] if len(rows) else rows
