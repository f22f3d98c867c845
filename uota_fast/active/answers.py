"""Reading answers from a CSV or from Label Studio, all or nothing."""

from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from uota_fast.active import label_studio
from uota_fast.active.questions import Entry
from uota_fast.data.classes import MAX_NAME_LENGTH, UNKNOWN_LABEL, fold
from uota_fast.data.tables import read_table, read_text
from uota_fast.errors import UotaError

if TYPE_CHECKING:
    from uota_fast.run import Run


def read_entries(file: Path) -> list[Entry]:
    if not file.is_file():
        raise UotaError(f"{file} is not a file; give the CSV or the Label Studio export that holds the answers.")
    if label_studio.is_json(file):
        return label_studio.parse(read_text(file), file)
    return [
        Entry(f"Row {row.line}", row.cells["path"], label_studio.flat_answer(row.cells), "suggestion" in row.cells)
        for row in read_table(file, ("path", "label"))
    ]


def read_answers(run: "Run", file: Path) -> dict[str, str]:
    """The label of each answered image, spelt as the run spells it. Of two rows for an image, the later wins."""
    spelling, answers = _spellings(run), {}
    for entry in read_entries(file):
        label = _label(entry)
        if not entry.path and not label:
            continue
        if (path := _find(run, entry)) is None:
            raise UotaError(f"{entry.where} of {file}: {_not_found(run, entry.path)}, and teach again.")
        if "\n" in entry.label:
            raise UotaError(f"{entry.where} of {file}: the label spans several lines; look for a quote left open.")
        if len(label) > MAX_NAME_LENGTH:
            raise UotaError(f"{entry.where} of {file}: the label is past {MAX_NAME_LENGTH} characters; shorten it.")
        if label:
            answers[path] = spelling.setdefault(fold(label), label)
    if not answers:
        where = "annotate some tasks and export again" if label_studio.is_json(file) else "fill in its label column"
        raise UotaError(f"{file} holds no answers; {where}.")
    return answers


def check_replaceable(run: "Run", file: Path) -> None:
    """Only earlier questions may be overwritten, and only once every answer in them has been taught."""
    if not file.exists() or (file.is_file() and not file.stat().st_size):
        return
    try:
        entries = read_entries(file)
    except UotaError:
        entries = []
    spelling = _spellings(run)
    for path, label in {_find(run, entry): label for entry in entries if (label := _label(entry))}.items():
        if fold(spelling.get(fold(label), label)) != fold(run.answers.get(path or "", "")):
            raise UotaError(f"{file} holds answers that are not taught yet; run `uota teach`, or choose another --out.")
    if not entries or not all(entry.from_query for entry in entries):
        raise not_ours(file)


def not_ours(file: Path) -> UotaError:
    return UotaError(f"{file} exists and was not written by `uota query`; choose another --out, or remove it.")


def _label(entry: Entry) -> str:
    """Empty for an unanswered row, which people also mark with a dash or a question mark."""
    label = " ".join(entry.label.split())
    return label if fold(label).strip("? \N{EN DASH}\N{EM DASH}") else ""


def _spellings(run: "Run") -> dict[str, str]:
    aliases = {fold(alias): concept.name for concept in run.settings.classes for alias in concept.aliases}
    return aliases | {fold(name): name for name in (*run.answers.values(), *run.labels, UNKNOWN_LABEL)}


def _find(run: "Run", entry: Entry) -> str | None:
    """The run's path, which may be given from a folder above the images, as Label Studio's local files are."""
    parts = PurePosixPath(entry.path).parts
    below_root = ("/".join(parts[n:]) for n in range(1, len(parts)) if run.root.parts[-n:] == parts[:n])
    return run.images.match(entry.path) or next(filter(None, map(run.images.match, below_root)), None)


def _not_found(run: "Run", path: str) -> str:
    if not path:
        return "the label has no path; add the path or remove the row"
    if path in run.skipped:
        return f"{path!r} is not in the run, which skipped it ({run.skipped[path]}); remove the row"
    return f"{path[:200]!r} is not in the run, whose paths look like {run.paths[0]!r}; mend or remove the row"
