"""Asking: picking a run's next questions, and writing them for a spreadsheet, a browser or Label Studio."""

from pathlib import Path
from typing import Any

import torch

from uota_fast.active import label_studio
from uota_fast.active.answers import check_replaceable, not_ours
from uota_fast.active.learning import choose
from uota_fast.active.questions import COLUMNS, MARK, Question, picture_size
from uota_fast.active.sheet import contact_sheet
from uota_fast.active.source import embed_source, remembered_source
from uota_fast.active.teach import fit
from uota_fast.data.classes import UNKNOWN_LABEL, fold
from uota_fast.data.tables import write_table
from uota_fast.errors import UotaError
from uota_fast.evaluate.thumbnails import thumbnails
from uota_fast.model.taught import Source, Taught
from uota_fast.model.verdict import UNKNOWN
from uota_fast.run import Run
from uota_fast.storage import atomic

MAX_BUDGET = 5000
MOST_NAMES_OFFERED = 1000


def companion(out: Path) -> Path:
    """Label Studio's configuration beside its tasks, or the contact sheet beside a CSV."""
    return out.with_suffix(".xml" if label_studio.is_json(out) else ".html")


def query(
    run: Run, budget: int, out: Path, *, strategy: str | None = None, source: Path | None = None, **tower: Any
) -> list[Question]:
    """Write the questions to `out` and its companion. Predictions stay as they are. The caller holds the run's lock."""
    _check_outputs(run, out)
    asked = torch.tensor([path in run.asked for path in run.paths])
    if not (budget := min(budget, int((~asked).sum()))):
        raise UotaError("Every image of the run has been asked about; to change an answer, teach its row again.")
    if budget > MAX_BUDGET:
        raise UotaError(f"A round has at most {MAX_BUDGET:,} questions; lower --budget, and ask again afterwards.")

    embedded = remembered_source(run) if source is None else embed_source(run, source, **tower)
    auan, labels, verdict = run.taught, run.labels, run.verdict
    if embedded is not None and (source is not None or auan is None or auan.network is None):
        auan, new_names = fit(run, embedded)
        labels = run.classes + new_names
    seed = run.settings.seed + len(run.asked)
    rows = choose(run.embeddings, verdict, asked, budget, seed=seed, strategy=strategy, auan=auan)

    spelling = {fold(name): name for name in labels}
    questions = []
    for row, label in zip(rows.tolist(), verdict.label[rows].tolist(), strict=True):
        seems = run.seems[row] or UNKNOWN_LABEL
        suggestion = spelling.get(fold(seems), seems) if label == UNKNOWN else run.name(label)
        questions.append(Question(run.paths[row], suggestion))
    _write(run, questions, labels, out)
    run.record_asked(question.path for question in questions)
    if embedded is not None and (run.taught is None or source is not None):
        _remember(run, embedded)
    return questions


def _remember(run: Run, source: Source) -> None:
    taught = run.taught or Taught(run.embeddings.shape[1])
    run.save_taught(taught.replaced(source=source), run.labels[len(run.classes) :])


def _check_outputs(run: Run, out: Path) -> None:
    if out.suffix.lower() not in (".csv", ".json"):
        raise UotaError(f"--out must end in .csv, or in .json for Label Studio, and {out.name} does not; rename it.")
    if label_studio.is_json(out) and out.resolve().parent == run.folder.resolve():
        raise UotaError(f"{run.folder} keeps the run's own JSON files; choose an --out elsewhere.")
    check_replaceable(run, out)
    if (beside := companion(out)).exists():
        with beside.open("rb") as file:
            if MARK.encode() not in file.read(200):
                raise not_ours(beside)


def _write(run: Run, questions: list[Question], labels: list[str], out: Path) -> None:
    pictures = thumbnails(run.images, (question.path for question in questions), picture_size(len(questions)))
    offered = labels if len(labels) <= MOST_NAMES_OFFERED else labels[len(run.classes) :][:MOST_NAMES_OFFERED]
    names = list(dict.fromkeys([*offered, *(question.suggestion for question in questions), UNKNOWN_LABEL]))
    if label_studio.is_json(out):
        _write_text(companion(out), label_studio.interface(names))
        _write_text(out, label_studio.tasks(questions, pictures))
    else:
        _write_text(companion(out), contact_sheet(questions, pictures, names, out.name, str(run.folder.resolve())))
        write_table(out, COLUMNS, ((path, "", suggestion) for path, suggestion in questions))


def _write_text(file: Path, text: str) -> None:
    with atomic(file) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="replace")  # a file's name need not be UTF-8
