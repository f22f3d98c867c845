"""Fit uota_fast/adapt/weights.json: python -m bench.fit DATA DRAWINGS [--held-out FILE]

The weights maximise a smooth, balanced accuracy over the random tasks of bench/scenes.py, one round after another.
DRAWINGS is what bench/drawings.py writes. With --held-out, FILE also gets weights for each folder, fitted without it
or its relatives; `bench.accuracy --held-out FILE` then shows what to expect of a new collection.
"""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from bench.scenes import RELATED, Task, random_tasks
from uota_fast import adapt
from uota_fast.adapt.belief import Round, combined, probabilities, stacked, terms_after
from uota_fast.adapt.evidence import CANDIDATES

ROUNDS, HIDDEN = 3, 12
IMAGES, BATCH, LEARNING_RATE = 450_000, 2048, 0.04
FIRST_STEPS, STEPS = 200, 600
BY_IMAGE = 0.4  # the share of the known side's accuracy that counts images, not classes
EASY = 0.2  # how often an image that the last round got right is drawn, against one more for a wrong one
RIDGE = 0.1  # in whitening the terms
# Without these the clues' weights learn the few hundred classes at hand, and do worse on other collections.
CLUE_DECAY, CLUE_SPARSITY, HIDDEN_DECAY = 1e-3, 1e-3, 3e-5
LAST_STEP = 0.75  # of the way from the last round's odds to the fitted ones
WATCHED = ["many images", "many concepts", "family lead, among neighbours", "reach"]  # clues that hidden units read


class Plan(NamedTuple):
    linear: list[str]
    hidden: list[str]
    clues: int  # rows of `linear`, after the constant, that are clues
    start: dict[str, Sequence[float]]  # rows of `linear`
    steps: int
    power: float  # an image is as right as this power of the belief in its label

    def first_weights(self) -> Tensor:
        return torch.tensor([self.start.get(name, [0.0] * 3) for name in self.linear])


class Images(NamedTuple):
    """What a round is fitted on: [images, CANDIDATES, ...] each."""

    linear: Tensor
    hidden: Tensor
    gates: Tensor
    missing: Tensor  # candidates that a task with few classes lacks
    credit: Tensor  # one more column


def credit(task: Task) -> Tensor:
    """Like a belief: what each choice adds to the accuracy on the classes or, last, on the unknowns."""
    evidence, truth = task.evidence, task.truth
    counts, known = truth.bincount(minlength=evidence.concepts + 1), truth < evidence.concepts
    # Mean class accuracy alone would give away a third of a class that fills the folder.
    of_known = (1 - BY_IMAGE) / counts[truth] / counts[:-1].count_nonzero() + BY_IMAGE / known.sum()
    right = F.pad(evidence.candidates, (0, 1), value=evidence.concepts)[task.surveyed] == truth[:, None]
    earned = right * torch.where(known, of_known, 1 / counts[truth])[:, None]
    size = len(evidence.candidates)
    # A small task's score is mostly luck, so it counts for less.
    return torch.zeros(size, right.shape[1]).index_add_(0, task.surveyed, earned) * (size + 30) ** 0.25


def draw(tasks: list[Task], odds: list[list[Tensor]], terms: list[dict[str, Tensor]], plan: Plan) -> Images:
    """Images in proportion to their credit, and more of those that the last round got wrong."""
    credits, chances = [credit(task) for task in tasks], []
    for earned, earlier in zip(credits, odds, strict=True):
        kept = (earned * probabilities(earlier[-1])).sum(1) if earlier else 0
        chances.append((1 + EASY) * earned.sum(1) - kept)
    cumulative = torch.cat(chances).double().cumsum(0)
    times = (cumulative * IMAGES / cumulative[-1]).round().diff(prepend=torch.zeros(1)).long()
    parts = []
    for task, own, earned, chance, often in zip(
        tasks, terms, credits, chances, times.split([len(chance) for chance in chances]), strict=True
    ):
        rows, lacking = torch.repeat_interleave(often), CANDIDATES - earned.shape[1] + 1
        linear, hidden = (F.pad(stacked(own, names)[rows], (0, 0, 0, lacking)) for names in plan[:2])
        missing = (torch.arange(CANDIDATES) >= CANDIDATES - lacking).expand(len(rows), -1)
        earned = earned[rows] / chance[rows, None]
        earned = torch.cat([F.pad(earned[:, :-1], (0, lacking)), earned[:, -1:]], dim=1)
        parts.append((linear, hidden, task.evidence.gates[rows], missing, earned))
    return Images(*map(torch.cat, zip(*parts, strict=True)))


def whitening(terms: Tensor) -> Tensor:
    """Many terms nearly repeat one another, and Adam is slow to tell them apart."""
    variances, axes = torch.linalg.eigh(terms[:, 0].T @ terms[:, 0] / len(terms))
    return 0.5 * (axes * (variances.clamp_min(0) + RIDGE).rsqrt()) @ axes.T


def fit_round(images: Images, plan: Plan, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    to_linear, to_hidden = whitening(images.linear), whitening(images.hidden)
    linear = torch.linalg.solve(to_linear, plan.first_weights())
    hidden = 0.6 * torch.randn(len(plan.hidden), HIDDEN, generator=generator) / len(plan.hidden) ** 0.5
    output = 0.03 * torch.randn(HIDDEN, generator=generator)
    groups = [{"params": [linear]}, {"params": [hidden, output], "lr": 0.6 * LEARNING_RATE}]
    for weight in (linear, hidden, output):
        weight.requires_grad_()
    optimiser = torch.optim.Adam(groups, LEARNING_RATE, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, plan.steps)
    for _ in range(plan.steps):
        drawn = torch.randint(len(images.credit), (BATCH,), generator=generator)
        batch = Images(*(part.index_select(0, drawn) for part in images))
        rows, units = to_linear @ linear, to_hidden @ hidden
        odds = combined(batch.linear @ rows, batch.gates, batch.hidden @ units, 2 * output)
        right = (probabilities(odds.masked_fill(batch.missing, -1e4)) + 1e-3) ** plan.power
        sizes = rows[1 : 1 + plan.clues].norm(dim=1)
        penalty = (CLUE_DECAY * sizes.square() + CLUE_SPARSITY * sizes).sum()
        penalty += HIDDEN_DECAY * (units[1:].square().sum() + (2 * output).square().sum())
        optimiser.zero_grad()
        (penalty - (batch.credit * right).sum() / batch.credit.sum() / plan.power).backward()
        optimiser.step()
        schedule.step()
    return (to_linear @ linear).detach(), (to_hidden @ hidden).detach(), 2 * output.detach()


def plan_after(rounds: list[Round], task: Task, terms: list[str]) -> Plan:
    clues = list(task.evidence.clues)
    if not rounds:
        return Plan(["constant", *clues], ["constant", *WATCHED[:2]], len(clues), {}, FIRST_STEPS, power=0.1)
    votes = [name for name in terms if name.endswith((", for", ", against"))]
    hidden = [name for name in terms if name in WATCHED or not (name in clues or name.startswith(("odds", "nearest")))]
    if len(rounds) == 1:
        start = {name: [0.7 * weight for weight in row] for name, row in rounds[0].linear.items()}
        return Plan(["constant", *clues, *votes], hidden, len(clues), start, STEPS, power=0.25)
    return Plan(["constant", "odds", *votes], hidden, 0, {"odds": [3.0, 0, 0]}, STEPS, power=0.25)


def fit(tasks: list[Task]) -> list[Round]:
    generator, rounds, odds = torch.Generator().manual_seed(0), [], [[] for _ in tasks]
    for _ in range(ROUNDS):
        terms = [terms_after(earlier, task.evidence) for task, earlier in zip(tasks, odds, strict=True)]
        plan = plan_after(rounds, tasks[0], list(terms[0]))
        linear, hidden, output = fit_round(draw(tasks, odds, terms, plan), plan, generator)
        if "odds" in plan.start:
            linear, output = plan.first_weights().lerp(linear, LAST_STEP), LAST_STEP * output
        linear, hidden, output = (part.double().round(decimals=3).tolist() for part in (linear, hidden, output))
        rounds.append(
            Round(dict(zip(plan.linear, linear, strict=True)), dict(zip(plan.hidden, hidden, strict=True)), output)
        )
        for task, own, earlier in zip(tasks, terms, odds, strict=True):
            earlier.append(rounds[-1].odds(own, task.evidence.gates))
    return rounds


def write(rounds: list[Round]) -> None:
    text = json.dumps([weights._asdict() for weights in rounds], indent=2)
    text = re.sub(r"\[([^][{]*)\]", lambda row: f"[{' '.join(row[1].split())}]", text)
    (Path(adapt.__file__).parent / "weights.json").write_text(text + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("drawings", type=Path)
    parser.add_argument("--held-out", type=Path)
    options = parser.parse_args()
    torch.set_flush_denormal(True)
    tasks = list(random_tasks(options.data, options.drawings))
    write(fit(tasks))
    if options.held_out:
        fitted = {}
        for folders in RELATED:
            rounds = fit([task for task in tasks if task.folder not in folders])
            fitted |= {folder: [weights._asdict() for weights in rounds] for folder in folders}
        options.held_out.write_text(json.dumps(fitted))


if __name__ == "__main__":
    main()
