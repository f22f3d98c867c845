"""The few lines that end `train` and `predict`."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from uota_fast.cli.common import Result
from uota_fast.data.classes import UNKNOWN_LABEL
from uota_fast.model.verdict import UNKNOWN
from uota_fast.run import PREDICTIONS, SKIPPED, Run

_MOST_CLASSES = 20
_MOST_GROUPS = 8
_MOST_SKIPPED = 3


def summarise(run: Run, demo: bool) -> Result:
    labels, settings = run.verdict.label.tolist(), run.settings
    counts = dict.fromkeys([*run.labels, UNKNOWN_LABEL], 0) | Counter(map(run.name, labels))
    groups = Counter(noun for noun, label in zip(run.seems, labels, strict=True) if label == UNKNOWN)
    seem = dict(groups.most_common(_MOST_GROUPS))
    lines = [f"{len(labels):,} images, {settings.model}, {settings.recipe} recipe, {settings.adapter} adapter"]
    lines += count_lines(counts)
    if seem:
        lines.append("The unknowns seem to be: " + ", ".join(f"{noun} ({count:,})" for noun, count in seem.items()))
    lines += skipped_lines(run.skipped, run.folder / SKIPPED)
    lines.append(f"Predictions: {run.folder / PREDICTIONS}\nReport:      {run.folder / 'report.html'}")
    if demo:
        lines.append("This was a demo on drawn symbols, not a measure of accuracy. For your own images:")
        lines.append("  uota train IMAGES --classes cat,dog --out RUN")
    data = {"run": run.folder, "images": len(labels), "counts": counts, "unknowns_seem_to_be": seem}
    data |= {"model": settings.model, "recipe": settings.recipe, "adapter": settings.adapter}
    return Result(data | {"skipped": len(run.skipped), "demo": demo}, "\n".join(lines))


def count_lines(counts: Mapping[str, int]) -> list[str]:
    classes = {name: count for name, count in counts.items() if name != UNKNOWN_LABEL}
    rows = list(classes.items())
    if len(rows) > _MOST_CLASSES:
        rows = Counter(classes).most_common(_MOST_CLASSES)
        rows.append((f"{len(classes) - len(rows):,} more classes", sum(classes.values()) - sum(dict(rows).values())))
    rows.append((UNKNOWN_LABEL, counts[UNKNOWN_LABEL]))
    width = len(f"{max(count for _, count in rows):,}")
    return [f"  {count:>{width},}  {name}" for name, count in rows]


def skipped_lines(skipped: Mapping[str, str], listed_in: Path) -> list[str]:
    if not skipped:
        return []
    shown = [f"  {path}: {reason}" for path, reason in list(skipped.items())[:_MOST_SKIPPED]]
    return [f"Skipped {len(skipped):,} unreadable file{'s' * (len(skipped) > 1)}, listed in {listed_in}:", *shown]
