"""Scoring a run against labelled images."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from uota_fast.classifier import Classifier
from uota_fast.data.classes import UNKNOWN_LABEL, Concept, fold
from uota_fast.data.sources import Images, none_readable
from uota_fast.errors import UotaError
from uota_fast.evaluate.matching import match_labels
from uota_fast.evaluate.metrics import Scores, score
from uota_fast.model.embed import Embedded
from uota_fast.model.verdict import UNKNOWN
from uota_fast.run import Run


@dataclass
class Evaluation:
    """Every sequence has an entry for each readable image."""

    images: Images
    embeddings: Tensor
    given: list[str]  # the labels as they were spelled
    truth: np.ndarray
    label: np.ndarray
    confidence: np.ndarray
    known: np.ndarray
    scores: Scores
    matched: dict[str, int]  # the class that each spelling was taken for
    skipped: dict[str, str]
    notes: list[str]  # what a reader needs to know to trust the scores

    @property
    def wrong(self) -> int:
        return int((self.truth != self.label).sum())


def evaluate(classifier: Classifier, images: Images, labels: Mapping[str, str]) -> Evaluation:
    """Images whose label names none of the run's classes should come out unknown."""
    run = classifier.run
    taught = [Concept(name) for name in run.labels[len(run.classes) :]]
    matched = match_labels(labels.values(), [*run.settings.classes, *taught])
    if all(index == UNKNOWN and fold(label) != UNKNOWN_LABEL for label, index in matched.items()):
        raise UotaError(
            f"None of the labels ({_some(matched, 5)}) names a class of the run ({_some(run.labels, 5)}); "
            "name each subfolder or label after its class, or `unknown`."
        )
    return compare(run, images, classifier.embed(images), labels, matched)


def compare(
    run: Run, images: Images, embedded: Embedded, labels: Mapping[str, str], matched: dict[str, int]
) -> Evaluation:
    """The classifier's own decisions are scored, also on images that the user has answered for."""
    paths, embeddings, skipped = embedded
    if not paths:
        raise none_readable(skipped)
    images = images.subset(paths)
    given = [labels[path] for path in paths]
    truth = np.array([matched[label] for label in given])
    label, confidence, known = (values.numpy() for values in run.decide(embeddings))
    notes = _notes(run, images, given, matched, skipped)
    scores = score(truth, label, known)
    return Evaluation(images, embeddings, given, truth, label, confidence, known, scores, matched, skipped, notes)


def _notes(run: Run, images: Images, given: list[str], matched: dict[str, int], skipped: dict[str, str]) -> list[str]:
    present = {label: matched[label] for label, _ in Counter(given).most_common()}
    found = set(present.values())
    lists = {
        "Labels that name no class, and so count as unknown": [
            label for label, index in present.items() if index == UNKNOWN and fold(label) != UNKNOWN_LABEL
        ],
        "Labels matched despite their spelling": [
            f"{label} = {run.name(index)}"
            for label, index in present.items()
            if index != UNKNOWN and fold(label) != fold(run.name(index))
        ],
        "Classes with no labelled image, which OS* leaves out": [
            name for index, name in enumerate(run.labels) if index not in found
        ],
        "Unreadable, and not scored": [f"{path} ({reason})" for path, reason in skipped.items()],
    }
    notes = [f"{title}: {_some(names)}." for title, names in lists.items() if names]
    if run.answers:
        answered = {(run.root / path).resolve() for path in run.answers}
        names = {file.name for file in answered} | {path.rpartition("/")[2] for path in run.answers}
        alike = (path for path in images.paths if path.rpartition("/")[2] in names)  # resolving every path is slow
        if count := sum((images.root / path).resolve() in answered for path in alike):
            notes.append(f"The run was taught the answer for {count:,} of these images, which flatters the scores.")
    return notes


def _some(names: Iterable[str], most: int = 12) -> str:
    names = list(names)
    listed = ", ".join(name if len(name) <= 120 else f"{name[:119]}…" for name in names[:most])
    return listed if len(names) <= most else f"{listed} and {len(names) - most:,} more"
