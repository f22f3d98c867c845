"""Source-free rounds on the default head, with simulated answers: python -m bench.active DATA

Scores are the mean class accuracy over all of a task's classes; "unknown" counts as wrong. Exits with 1 if the
default strategy misses its target or is not the best.
"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor

from bench.devdata import embedded, tasks
from uota_fast.active import results
from uota_fast.active.learning import DEFAULT_STRATEGY, choose, learn
from uota_fast.active.selection import STRATEGIES
from uota_fast.active.spread import Space
from uota_fast.adapt.anchored import describe, discover, fit_head, take_sample
from uota_fast.data.classes import Concept
from uota_fast.evaluate.metrics import mean_class_accuracy
from uota_fast.model.clip import load_clip
from uota_fast.model.verdict import Verdict

MODEL, BUDGET = "ViT-B-32", 21
OFFICE, TARGET, TARGET_ROUND = ["amazon", "webcam", "dslr"], 92.0, 2


@torch.no_grad()
def simulate(embeddings: Tensor, truth: Tensor, head: Verdict, strategy: str, rounds: int, seed: int) -> Iterator[dict]:
    """What `uota query` and `uota teach` compute, without their files."""
    verdict, asked = head, torch.zeros(len(truth), dtype=torch.bool)
    for number in range(rounds + 1):
        if number:
            asked[choose(embeddings, verdict, asked, BUDGET, seed=seed + int(asked.sum()), strategy=strategy)] = True
            rows = asked.nonzero()[:, 0]
            verdict = learn(embeddings, head.label, rows, truth[rows], seed=seed)(embeddings, head)
        yield {
            "round": number,
            "answers": int(asked.sum()),
            "accuracy": mean_class_accuracy(truth, verdict.label),
            "accuracy_unasked": mean_class_accuracy(truth[~asked], verdict.label[~asked]),
        }


def reusing_spaces() -> AbstractContextManager:
    """A small task is its own sample, so every round would compute the same space again."""
    compute, last = Space.of, []

    def space_of(features: Tensor) -> Space:
        if not (last and last[0].equal(features)):
            last[:] = features, compute(features)
        return last[1]

    return patch.object(Space, "of", space_of)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tasks", nargs="+", default=OFFICE)
    parser.add_argument("--strategies", nargs="+", default=list(STRATEGIES), choices=STRATEGIES)
    parser.add_argument("--rounds", type=int, default=4, choices=range(TARGET_ROUND, 100), metavar="N")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("experiments"))
    options = parser.parse_args()

    clip, rows = load_clip(MODEL), []
    for name in options.tasks:
        task = tasks(options.data)[name]
        classes = task["known"] + task["unknown"]
        _, labels, embeddings = embedded(options.data, task["folder"], MODEL)
        embeddings = embeddings[[label in classes for label in labels]].half()
        truth = torch.tensor([classes.index(label) for label in labels if label in classes])
        texts = describe(clip, [Concept(known) for known in task["known"]], [])
        for seed in range(options.seeds):
            head, _ = fit_head(embeddings, texts, discover(take_sample(embeddings, texts, seed), texts), seed=seed)
            start = head.requires_grad_(False)(embeddings.float())
            for strategy in options.strategies:
                found = simulate(embeddings, truth, start, strategy, options.rounds, seed)
                rows += [{"task": name, "seed": seed, "variant": strategy} | row for row in found]

    results.write_rows(options.out / "active.csv", rows)
    panels = {name: (own, "accuracy") for name, own in results.grouped(rows, "task").items()}
    title = f"Mean class accuracy without source images, {MODEL}"
    results.draw_curves(panels, "answers", "Answers", title, options.out / "active.svg")
    table, reached = [], {}
    for strategy, own in results.grouped(rows, "variant").items():
        rounds = results.grouped(own, "round")
        scored = rounds[TARGET_ROUND]
        reached[strategy] = results.average(scored, "accuracy")
        parts = [*rounds.values(), *results.grouped(scored, "task").values()]
        means = [results.average(part, "accuracy") for part in parts]
        table.append([strategy, *means, results.average(scored, "accuracy_unasked")])
    budgets = [str(BUDGET * number) for number in range(options.rounds + 1)]
    at_target = [f"{name} at {BUDGET * TARGET_ROUND}" for name in (*options.tasks, "unasked images")]
    print(results.markdown(["Answers", *budgets, *at_target], table))
    if options.tasks == OFFICE and reached.get(DEFAULT_STRATEGY, 100) < max(TARGET, *reached.values()):
        sys.exit(f"{DEFAULT_STRATEGY} is below {TARGET} or below another strategy.")


if __name__ == "__main__":
    with reusing_spaces():
        main()
