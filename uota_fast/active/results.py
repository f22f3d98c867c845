"""Tables and accuracy-against-budget curves of simulated rounds."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import mean
from typing import Any

from uota_fast.data.tables import write_table
from uota_fast.storage import atomic

Row = Mapping[str, Any]

PAPER_NOTE = (
    "The paper's mean class accuracy, with a fine-tuned ResNet-50 and a budget that its supplement does not state:\n"
    "cntge 81.18 (k-NN 81.22), random 79.15, margin 78.55, coreset 80.79, badge 80.51."
)
_MEASURES = {
    "accuracy": "Mean class accuracy",
    "accuracy_unasked": "Unasked images only",
    "accuracy_knn": "With k-NN",
    "h_score": "H-score",
    "new_classes_found": "New classes found",
}


def file_name(model: str) -> str:
    return re.sub(r"[^\w.-]+", "-", model)[-80:]


def write_rows(file: Path, rows: Sequence[Row]) -> None:
    cells = ([round(value, 2) if isinstance(value, float) else value for value in row.values()] for row in rows)
    write_table(file, list(rows[0]), cells)


def grouped(rows: Iterable[Row], key: str) -> dict[Any, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[key]].append(row)
    return groups


def average(rows: Iterable[Row], measure: str) -> float:
    return mean(row[measure] for row in rows)


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(header), *([f"{c:.1f}" if isinstance(c, float) else str(c) for c in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def summary(rows: Sequence[Row]) -> str:
    """AUAN's last round: every measure for each variant, then the accuracy of each transfer."""
    rounds = grouped(rows, "round")
    warmed = grouped(rounds[0], "variant")
    last = [{**row, "transfer": f"{row['source']}>{row['target']}"} for row in rounds[max(rounds)]]
    measures, transfers = [], []
    for name, own in grouped(last, "variant").items():
        seeds = len(grouped(own, "seed"))
        measures.append([name, seeds, *(average(own, key) for key in _MEASURES), average(warmed[name], "h_score")])
        transfers.append([name, *(average(part, "accuracy") for part in grouped(own, "transfer").values())])
    answers = {name: part[0]["answers"] for name, part in grouped(last, "transfer").items()}
    return "\n\n".join(
        [
            markdown(["Variant", "Seeds", *_MEASURES.values(), "H-score before any answer"], measures),
            markdown(["Mean class accuracy", *answers], [["(answers)", *answers.values()], *transfers]),
        ]
    )


def draw_auan(rows: Sequence[Row], file: Path, title: str) -> Path:
    panels = {_MEASURES[key]: (rows, key) for key in ("accuracy", "h_score", "new_classes_found")}
    return draw_curves(panels, "labelled", "Target images labelled (%)", title, file)


def draw_curves(
    panels: Mapping[str, tuple[Sequence[Row], str]], budget: str, axis: str, title: str, file: Path
) -> Path:
    """For each panel's rows and measure, a line a variant through the mean of each round."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.4 * len(panels) + 1.6, 3.6), layout="constrained")
    for name, plot in zip(panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True):
        rows, measure = panels[name]
        for position, (variant, own) in enumerate(grouped(rows, "variant").items()):
            points = [(average(part, budget), average(part, measure)) for part in grouped(own, "round").values()]
            plot.plot(*zip(*points, strict=True), label=variant, marker=".", lw=1 if position else 2.5)
        plot.set(title=name, xlabel=axis)
        plot.grid(alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle(title, parse_math=False)
    with atomic(file) as temporary, rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(temporary, metadata={"Date": None})
    return file
