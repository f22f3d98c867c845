"""Teaching a run: the answers are stored first, and all that was taught is then fitted anew from them."""

from typing import NamedTuple

import torch

from uota_fast.active.learning import Labelled, learn
from uota_fast.active.source import remembered_source
from uota_fast.data.classes import UNKNOWN_LABEL, fold
from uota_fast.evaluate.report import write_report
from uota_fast.model.taught import Source, Taught
from uota_fast.model.verdict import UNKNOWN
from uota_fast.run import Run


class Fitted(NamedTuple):
    taught: Taught | None
    new_names: list[str]


def teach(run: Run, answers: dict[str, str], source: Source | None) -> None:
    """The caller holds the run's lock."""
    run.record_answers(answers)
    run.save_taught(*fit(run, source))
    run.write_predictions()
    write_report(run)


def refit(run: Run) -> None:
    """Fit again from the stored answers, as after training again."""
    run.save_taught(*fit(run, remembered_source(run)))


@torch.no_grad()
def fit(run: Run, source: Source | None) -> Fitted:
    """Answers about images that have left the run stay stored, and count again if the images come back."""
    row_of = {path: row for row, path in enumerate(run.paths) if path in run.answers}
    answers = {row_of[path]: name for path, name in run.answers.items() if path in row_of}
    if not answers and source is None:
        return Fitted(None, [])
    source_names = [] if source is None else source.config["names"]
    index = {UNKNOWN_LABEL: UNKNOWN} | {fold(name): label for label, name in enumerate(run.classes)}
    new_names: list[str] = []
    for name in dict.fromkeys([*answers.values(), *source_names]):
        if fold(name) not in index:
            index[fold(name)] = len(run.classes) + len(new_names)
            new_names.append(name)

    def labels(names: list[str]) -> torch.Tensor:
        return torch.tensor([index[fold(name)] for name in names], dtype=torch.long)

    taught = learn(
        run.embeddings,
        _head_labels(run),
        torch.tensor(list(answers), dtype=torch.long),
        labels(list(answers.values())),
        seed=run.settings.seed,
        source=None if source is None else Labelled(source.embeddings, labels(source_names)[source.classes]),
    )
    return Fitted(taught.replaced(source=source), new_names)


def _head_labels(run: Run) -> torch.Tensor:
    labels = torch.empty(len(run.embeddings), dtype=torch.long)  # filled in place: a list of parts fragments the heap
    for part, chunk in zip(labels.split(1024), run.embeddings.split(1024), strict=True):
        part.copy_(run.head(chunk.float()).label)
    return labels
