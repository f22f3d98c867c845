"""A round on plain tensors: choosing images and learning from answers. Both look at a sample of bounded size."""

from typing import NamedTuple

import torch
from torch import Tensor

from uota_fast import progress
from uota_fast.active.auan import ROUNDS, Auan, Target, default_steps, transfer_pool
from uota_fast.active.selection import select
from uota_fast.active.space import balanced_sample, smoothed
from uota_fast.active.spread import Space, spread
from uota_fast.model.taught import Taught, centred
from uota_fast.model.verdict import UNKNOWN, Verdict

SAMPLE = 4096  # images that were never asked about
MOST_ANSWERS = 4096
MOST_EXAMPLES = 2048
DEFAULT_STRATEGY = "coverage"
AUAN_STRATEGY = "cntge"


class Labelled(NamedTuple):
    embeddings: Tensor
    labels: Tensor


def choose(
    embeddings: Tensor,
    verdict: Verdict,
    asked: Tensor,
    budget: int,
    *,
    seed: int,
    strategy: str | None = None,
    auan: Taught | None = None,
) -> Tensor:
    """The rows to ask about next, by the present verdicts [N] or by an AUAN network. `asked` is [N] bool."""
    generator = torch.Generator().manual_seed(seed)
    earlier = asked.nonzero()[:, 0]
    earlier = earlier[balanced_sample(verdict.label[earlier], MOST_ANSWERS, generator)]
    rows = torch.cat([earlier, _sample(verdict.label, ~asked, max(SAMPLE, 2 * budget), generator)]).sort().values
    sample = embeddings[rows].float()
    if auan is not None and auan.network is not None:
        pool = transfer_pool(auan.network, smoothed(centred(sample, auan.mean)), asked[rows])
        return rows[select(strategy or AUAN_STRATEGY, pool, budget, seed)]
    pool = Space.of(centred(sample, sample.mean(0))).pool(Verdict(*(part[rows] for part in verdict)), asked[rows])
    return rows[select(strategy or DEFAULT_STRATEGY, pool, budget, seed)]


@torch.no_grad()
def learn(
    embeddings: Tensor, head_label: Tensor, rows: Tensor, answers: Tensor, *, seed: int, source: Labelled | None = None
) -> Taught:
    """Fit from the start to the `answers` about `rows`, oldest first; by AUAN if there is a `source`."""
    generator = torch.Generator().manual_seed(seed)
    used = balanced_sample(answers, MOST_ANSWERS, generator)
    unanswered = torch.ones(len(embeddings), dtype=torch.bool).index_fill(0, rows, False)
    sampled = torch.cat([rows[used], _sample(head_label, unanswered, SAMPLE, generator)]).sort().values
    sample, answered = embeddings[sampled].float(), torch.searchsorted(sampled, rows[used])
    if source is not None:
        taught = _train_auan(source, sample, head_label[sampled], answered, answers[used], seed)
    else:
        mean = sample.mean(0)
        found = spread(Space.of(centred(sample, mean)), head_label[sampled], answered, answers[used], seed)
        taught = Taught(len(mean)).replaced(mean=mean, prototypes=found.prototypes, floor=found.floor)
    rows, answers = rows.flip(0)[:MOST_EXAMPLES], answers.flip(0)[:MOST_EXAMPLES]  # a tie goes to the first
    return taught.replaced(examples=centred(embeddings[rows], taught.mean), example_labels=answers)


def _train_auan(
    source: Labelled, sample: Tensor, head_label: Tensor, rows: Tensor, answers: Tensor, seed: int
) -> Taught:
    steps = default_steps(classes := len(source.labels.unique()))
    auan = Auan(*source, Target.of(sample), torch.cat([answers, head_label]), steps=steps, seed=seed)
    asked = torch.zeros(len(sample), dtype=torch.bool).index_fill(0, rows, True)
    auan.hint(head_label)
    with progress.bar("Training AUAN", auan.steps, "steps") as bar:
        auan.warm_up()
        for _ in range(ROUNDS):
            bar.update(auan.done - bar.n)
            auan.learn_round(auan.pool(asked), rows, answers, max(classes, len(rows) // ROUNDS))
        bar.update(auan.done - bar.n)
    return auan.taught()


def _sample(label: Tensor, allowed: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """Half from the unknown images and half evenly from the classes, as far as each has enough."""
    known, unknown = ((allowed & side).nonzero()[:, 0] for side in (label != UNKNOWN, label == UNKNOWN))
    known = known[balanced_sample(label[known], size - min(len(unknown), size // 2), generator)]
    return torch.cat([known, unknown[balanced_sample(label[unknown], size - len(known), generator)]])
