"""report.html: one self-contained page about a run, without scripts, of bounded size."""

import hashlib
import re
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2
from torch import Tensor

from uota_fast.data.sources import Images
from uota_fast.evaluate import charts
from uota_fast.evaluate.confusion import confusion, worst_mistakes
from uota_fast.evaluate.galleries import MAX_GROUPS, class_galleries, unknown_galleries
from uota_fast.evaluate.thumbnails import MISSING, thumbnails
from uota_fast.model.verdict import UNKNOWN
from uota_fast.run import Run
from uota_fast.storage import atomic

if TYPE_CHECKING:  # importing it loads the image tower, which the report does not need
    from uota_fast.evaluate.evaluation import Evaluation

PICTURE_SIZE = 128
LISTED_CLASSES = 2000
LISTED_SKIPPED = 200


class Picture(NamedTuple):
    path: str
    key: str
    uri: str


def write_report(run: Run, evaluation: "Evaluation | None" = None) -> Path:
    """Write the run's report.html, with a section on the evaluation if one is given, and return its path."""
    path = run.folder / "report.html"
    earlier = _earlier_pictures(path)
    context = _about_run(run, earlier)
    if evaluation is not None:
        context |= _about_evaluation(evaluation, run.labels, earlier)
    page = _environment().get_template("report.html").render(context)
    with atomic(path) as temporary:
        temporary.write_text(page.lstrip(), encoding="utf-8", errors="replace")  # a file name may not be valid text
    return path


def _about_run(run: Run, earlier: dict[str, str]) -> dict[str, Any]:
    label, confidence, known = (values.numpy() for values in run.verdict)
    classes = class_galleries(run.labels, label, confidence)
    groups = unknown_galleries(run.seems, label, confidence)
    shown = [row for gallery in classes + groups for row in gallery.surest + gallery.doubtful]
    pictures = _pictures(run.images, run.embeddings, shown, earlier)
    before_and_after = {"Before: zero-shot CLIP": run.before.float().numpy(), "After adapting": known}
    return {
        "title": run.folder.resolve().name,
        "settings": run.settings,
        "steps": max(map(len, run.history.values()), default=0),
        "answers": len(run.answers),
        "total": len(label),
        "unknown": int((label == UNKNOWN).sum()),
        "names": [*run.labels, "unknown"],  # UNKNOWN indexes the last
        "taught": set(run.labels[len(run.classes) :]),
        "paths": run.paths,
        "confidence": confidence,
        "classes": classes,
        "groups": groups,
        "largest": max(gallery.count for gallery in classes + groups),
        "pictures": pictures,
        "missing": sum(picture.uri == MISSING for picture in pictures.values()),
        "histograms": charts.histograms(before_and_after, label != UNKNOWN),
        "clouds": charts.clouds(run.embeddings, label, run.labels, run.seems),
        "curves": charts.curves(run.history),
        "skipped": run.skipped,
        "skipped_shown": list(islice(run.skipped.items(), LISTED_SKIPPED)),
        "limits": {
            "classes": LISTED_CLASSES,
            "groups": MAX_GROUPS,
            "points": charts.CURVE_POINTS,
            "caption": charts.CAPTION_LETTERS,
        },
        "evaluation": None,
    }


def _about_evaluation(evaluation: "Evaluation", names: list[str], earlier: dict[str, str]) -> dict[str, Any]:
    mistakes = worst_mistakes(evaluation.given, evaluation.truth, evaluation.label, evaluation.confidence)
    return {
        "evaluation": evaluation,
        "matrix": confusion(names, evaluation.truth, evaluation.label),
        "separation": charts.histograms({"Known against unknown": evaluation.known}, evaluation.truth != UNKNOWN)[0],
        "mistakes": mistakes,
        "mistake_pictures": _pictures(evaluation.images, evaluation.embeddings, mistakes, earlier),
    }


def _pictures(images: Images, embeddings: Tensor, rows: Iterable[int], earlier: dict[str, str]) -> dict[int, Picture]:
    paths = images.paths
    # The embedding is in the key, so that a changed file under an old name gets a new picture.
    keys = {
        row: hashlib.blake2b(ascii(paths[row]).encode() + embeddings[row].numpy().tobytes(), digest_size=8).hexdigest()
        for row in rows
    }
    fresh = thumbnails(images, (paths[row] for row, key in keys.items() if key not in earlier), PICTURE_SIZE)
    return {row: Picture(paths[row], key, earlier.get(key) or fresh[paths[row]]) for row, key in keys.items()}


def _earlier_pictures(report: Path) -> dict[str, str]:
    """The pictures in the page being replaced. They save decoding, and outlive images that have moved away."""
    if not report.is_file():
        return {}
    page = report.read_text(encoding="utf-8", errors="replace")
    return dict(re.findall(r'<img data-key="(\w+)" src="(data:image/jpeg;base64,[\w+/=]+)"', page))


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("uota_fast.evaluate", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"short": _short, "counted": _counted, "number": "{:,}".format, "percent": "{:.0%}".format}
    return environment


def _short(text: str, most: int = 160) -> str:
    """Cut out the middle of a long text: both ends of a path say something."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def _counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"
