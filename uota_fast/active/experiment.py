"""AUAN's Office-31 experiment on cached features, with answers simulated from the target's labels."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import permutations
from statistics import harmonic_mean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uota_fast.active.auan import ROUNDS, Auan, Target, default_steps
from uota_fast.active.learning import Labelled
from uota_fast.active.selection import select
from uota_fast.data.classes import fold
from uota_fast.errors import UotaError
from uota_fast.evaluate.metrics import mean_class_accuracy
from uota_fast.model.taught import TEMPERATURE
from uota_fast.model.verdict import UNKNOWN, Verdict

SHARED = (
    *("back pack", "bike", "calculator", "headphones", "keyboard"),
    *("laptop computer", "monitor", "mouse", "mug", "projector"),
)
SOURCE_ONLY = 10  # of the other classes, alphabetically; the rest are the target's alone
SOURCE_CLASSES = len(SHARED) + SOURCE_ONLY
NEIGHBOURS = 3


class Variant(NamedTuple):
    strategy: str
    curricula: bool = True
    spreading: bool = True


VARIANTS = {
    **{strategy: Variant(strategy) for strategy in ("cntge", "random", "margin", "coreset", "badge", "coverage")},
    "no-curricula": Variant("cntge", curricula=False),
    "no-spreading": Variant("cntge", spreading=False),
    "no-spreading-random": Variant("random", spreading=False),
}


@dataclass(frozen=True)
class Plan:
    variants: Sequence[str] = ("cntge",)
    seeds: Sequence[int] = (0, 1, 2)
    share: float = 0.1  # of the target, labelled in all
    rounds: int = ROUNDS
    steps: int = default_steps(SOURCE_CLASSES)


def class_order(names: Sequence[str]) -> list[str]:
    """Folded names: the shared classes, then the source's own, then the target's own."""
    found = {fold(name) for name in names}
    if not found >= set(SHARED) or len(found) <= SOURCE_CLASSES:
        raise UotaError(
            f"The data has {len(found)} classes, not Office-31's; give the folder that holds amazon, dslr and webcam."
        )
    return [*SHARED, *sorted(found - set(SHARED))]


def run_transfers(domains: Mapping[str, tuple[Sequence[str], Tensor]], plan: Plan) -> Iterator[dict[str, Any]]:
    """A row for each transfer, seed, variant and round, from each domain's class names [N] and features [N, D]."""
    index = {name: label for label, name in enumerate(class_order([n for names, _ in domains.values() for n in names]))}
    sources, targets = {}, {}
    for domain, (names, features) in domains.items():
        labels, features = torch.tensor([index[fold(name)] for name in names]), F.normalize(features.float(), dim=1)
        in_source, in_target = labels < SOURCE_CLASSES, (labels < len(SHARED)) | (labels >= SOURCE_CLASSES)
        sources[domain] = Labelled(features[in_source], labels[in_source])
        targets[domain] = Labelled(features[in_target], labels[in_target]), Target.of(features[in_target])
    for source, target in permutations(sorted(domains), 2):
        for seed in plan.seeds:
            for row in simulate(sources[source], *targets[target], plan, seed):
                yield {"source": source, "target": target, "seed": seed} | row


def simulate(source: Labelled, oracle: Labelled, target: Target, plan: Plan, seed: int) -> Iterator[dict[str, Any]]:
    """The variants of one transfer. Those that agree up to the first query share their warm-up."""
    warmed: dict[bool, Auan] = {}
    for name in plan.variants:
        strategy, curricula, spreading = VARIANTS[name]
        if curricula not in warmed:
            settings: dict[str, Any] = {"steps": plan.steps, "seed": seed, "rounds": plan.rounds}
            warmed[curricula] = Auan(*source, target, oracle.labels, curricula=curricula, **settings)
            warmed[curricula].warm_up()
        auan = deepcopy(warmed[curricula], {id(target): target})
        auan.spreading = spreading
        asked = torch.zeros(len(oracle.labels), dtype=torch.bool)
        yield {"variant": name, "round": 0} | measure(auan, oracle, asked)
        for number in range(1, plan.rounds + 1):
            budget = int(plan.share * len(asked) * number / plan.rounds) - int(asked.sum())
            pool = auan.pool(asked)
            rows = select(strategy, pool, budget, seed * plan.rounds + number)
            auan.learn_round(pool, rows, oracle.labels[rows], max(1, budget))
            asked = asked.index_fill(0, rows, True)
            yield {"variant": name, "round": number} | measure(auan, oracle, asked)


@torch.no_grad()
def measure(auan: Auan, oracle: Labelled, asked: Tensor) -> dict[str, float]:
    """Scores in percent, of the module that a run would store. An answered image counts with its answer."""
    truth, taught = oracle.labels, auan.taught()
    no_head = Verdict(torch.full_like(truth, UNKNOWN), torch.zeros(len(truth)), torch.zeros(len(truth)))
    label = taught(oracle.embeddings, no_head).label.where(~asked, truth)
    new, called_new = ~torch.isin(truth, auan.source_classes), ~torch.isin(label, auan.source_classes)
    by_neighbours = label.clone()
    if (examples := asked & new).any():
        projected = auan.prototypes.project(auan.target.features)
        by_neighbours[called_new] = _vote(projected[called_new], projected[examples], truth[examples])
    rates = [100 * float(hits.sum()) / max(1, len(hits)) for hits in ((label == truth)[~new], called_new[new])]
    return {
        "answers": int(asked.sum()),
        "labelled": 100 * float(asked.float().mean()),
        "accuracy": mean_class_accuracy(truth, label),
        "accuracy_unasked": mean_class_accuracy(truth[~asked], label[~asked]),
        "accuracy_knn": mean_class_accuracy(truth, by_neighbours.where(~asked, truth)),
        "h_score": float(harmonic_mean(rates)),
        "new_classes_found": 100 * len(truth[examples].unique()) / max(1, len(truth[new].unique())),
    }


def _vote(features: Tensor, examples: Tensor, labels: Tensor) -> Tensor:
    """k-NN, weighted by similarity."""
    similarity, nearest = (features @ examples.T).topk(min(NEIGHBOURS, len(examples)))
    votes = torch.zeros(len(features), int(labels.max()) + 1)
    return votes.scatter_add_(1, labels[nearest], (similarity / TEMPERATURE).softmax(1)).argmax(1)
