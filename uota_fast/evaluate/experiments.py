"""The paper's experiments. Each is a list of trials, run on every domain; trials that experiments share run once."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch

from uota_fast import pipeline, progress
from uota_fast.data.classes import Concept, fold
from uota_fast.data.labelled import open_labelled
from uota_fast.data.sources import Images
from uota_fast.errors import UotaError
from uota_fast.evaluate.evaluation import Evaluation, compare
from uota_fast.evaluate.metrics import score
from uota_fast.evaluate.protocols import PROTOCOLS, Split, find_domains
from uota_fast.evaluate.published import published
from uota_fast.evaluate.report import write_report
from uota_fast.evaluate.separation import mmd, proxy_a_distance
from uota_fast.model.embed import Embedded
from uota_fast.model.verdict import UNKNOWN
from uota_fast.ops import ANCHOR_KNOWN, ANCHOR_UNKNOWN
from uota_fast.run import Run
from uota_fast.settings import TERMS, Settings

BACKBONES = ("ViT-B-32", "ViT-B-16", "ViT-L-14")
ZERO_SHOT, UOTA = "zero-shot", "UOTA"

Row = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    method: str
    model: str
    split: Split
    terms: tuple[str, ...] = TERMS
    oracle: bool = False  # training is told which images are of a known class, never of which


class Experiment:
    """`options` are fields of Settings. They override the paper's in every trial that trains."""

    def __init__(self, kind: str, dataset: str, data: Sequence[Path], out: Path, options: dict[str, Any]) -> None:
        self.kind, self.dataset, self.out, self.options = kind, dataset, out, options
        self.protocol = protocol = PROTOCOLS[dataset]
        self.domains = {name: open_labelled(source) for name, source in find_domains(protocol, data).items()}
        # The classes of all domains together: DomainNet's paintings lack one.
        spellings = {fold(name): name for _, labels in self.domains.values() for name in sorted(set(labels.values()))}
        self.classes = protocol.order(list(spellings.values()))

    @property
    def is_complete(self) -> bool:
        """Whether the data has the classes that the paper's figures are about."""
        return len(self.classes) == self.protocol.classes

    def trials(self, models: Sequence[str] = ()) -> list[Trial]:
        models = models or (BACKBONES if self.kind == "backbones" else BACKBONES[-1:])
        splits = self.protocol.sweep(self.classes) if self.kind == "openness" else [self.protocol.split(self.classes)]
        trials = []
        for model in dict.fromkeys(models):
            for split in splits:
                trials.append(Trial(ZERO_SHOT, model, split, oracle=self.kind == "oracle"))
                if self.kind == "ablation":
                    parts = [terms for count in (1, 2) for terms in combinations(TERMS, count)]
                    trials += [Trial(" + ".join(terms), model, split, terms) for terms in parts]
                if self.kind != "zero-shot":
                    trials.append(Trial(UOTA, model, split, oracle=self.kind == "oracle"))
        return trials

    def rows(self, models: Sequence[str] = ()) -> Iterator[Row]:
        trials = self.trials(models)
        jobs = [(trial, domain) for trial in trials for domain in self.domains]
        for number, (trial, domain) in enumerate(jobs, 1):
            progress.notice(f"Run {number} of {len(jobs)}: {trial.method}, {trial.model}, {domain}")
            run, evaluation = self._run(trial, domain)
            usual = self.is_complete and trial.split == self.protocol.split(self.classes)
            for method, measures in self._measure(trial, run, evaluation).items():
                yield {
                    "model": trial.model,
                    "method": method,
                    "known": len(trial.split.known),
                    "unknown": len(trial.split.unknown),
                    "domain": domain,
                    "images": len(evaluation.images),
                    "skipped": len(evaluation.skipped),
                    **measures,
                    "paper_hos": published(self.dataset, run.clip.name, method, domain) if usual else None,
                    "run": str(run.folder),
                }

    def _run(self, trial: Trial, domain: str) -> tuple[Run, Evaluation]:
        images, labels = self.domains[domain]
        index = {fold(name): row for row, name in enumerate(trial.split.known)}
        index |= {fold(name): UNKNOWN for name in trial.split.unknown}
        matched = {name: index[fold(name)] for name in set(labels.values()) if fold(name) in index}
        if UNKNOWN not in matched.values() or set(matched.values()) == {UNKNOWN}:
            raise UotaError(f"{images.source} lacks the known or the unknown classes; check that it is complete.")
        images = images.subset(path for path in images.paths if labels[path] in matched)
        given = None
        if trial.oracle and trial.method != ZERO_SHOT:
            given = {p: ANCHOR_UNKNOWN if matched[labels[p]] == UNKNOWN else ANCHOR_KNOWN for p in images.paths}
        settings = self._settings(trial)
        folder = self.out / self.dataset / domain / _folder_name(trial, settings, images, given is not None)
        run = pipeline.train(images, settings, folder, given=given)
        assert run is not None  # there is one rank
        evaluation = compare(run, images, Embedded(run.paths, run.embeddings, run.skipped), labels, matched)
        if not (folder / "report.html").exists():
            write_report(run, evaluation)
        return run, evaluation

    def _settings(self, trial: Trial) -> Settings:
        classes = tuple(map(Concept, trial.split.known))
        if trial.method == ZERO_SHOT:
            machine = {name: self.options[name] for name in ("device", "precision") if name in self.options}
            return Settings(classes, model=trial.model, recipe="paper", adapter="head", steps=0, **machine)
        settings = Settings(classes, model=trial.model, terms=trial.terms, **self.options)
        if settings.recipe != "paper":  # the default recipe has one set of defaults for all data
            return settings
        omega = self.protocol.oracle_omega if trial.oracle else settings.omega
        return replace(settings, delta_out=self.protocol.delta_out, omega=omega)

    @torch.no_grad()
    def _measure(self, trial: Trial, run: Run, evaluation: Evaluation) -> dict[str, Row]:
        """The trial's figures, under the name of each way that it is scored."""
        scores = asdict(evaluation.scores)
        if self.kind not in ("oracle", "distances"):
            return {trial.method: scores}
        head: Any = run.head
        probabilities = torch.cat([head.probabilities(chunk.float()) for chunk in run.embeddings.split(8192)])
        is_known = evaluation.truth != UNKNOWN
        if self.kind == "distances":
            sides = probabilities[is_known], probabilities[~is_known]
            return {trial.method: scores | {"mmd": mmd(*sides), "pad": proxy_a_distance(*sides)}}
        told = score(evaluation.truth, np.where(is_known, probabilities.argmax(1).numpy(), UNKNOWN))
        measured = {f"{trial.method}, oracle": asdict(told)}
        return measured if trial.method == ZERO_SHOT else measured | {f"{UOTA}, oracle in training only": scores}


def _folder_name(trial: Trial, settings: Settings, images: Images, oracle: bool) -> str:
    """Readable, then a digest of all that decides the run, so that no two runs claim one folder."""
    digest = hashlib.sha256(ascii((settings, oracle and trial.split)).encode())
    for path in images.paths:
        digest.update(images.stamp(path))
    words = f"{Path(trial.model).name[-40:]} {trial.method} {'oracle' * oracle} {digest.hexdigest()[:10]}"
    return re.sub(r"\W+", "-", words)
