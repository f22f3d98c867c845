"""An experiment's rows as a Markdown table, which also reads well in a terminal."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any


def results_table(rows: Sequence[Mapping[str, Any]], measure: str, digits: int = 1) -> str:
    """A line for each trial, a column for each domain and their mean. The paper's figures follow ours in brackets."""
    varying = [key for key in ("model", "known", "unknown") if len({row[key] for row in rows}) > 1]
    lines: dict[tuple[str, ...], list[Mapping[str, Any]]] = {}
    for row in rows:
        lines.setdefault(tuple(str(row[key]) for key in (*varying, "method")), []).append(row)
    domains = list(dict.fromkeys(row["domain"] for row in rows))

    def cell(pooled: list[Mapping[str, Any]]) -> str:
        ours, theirs = ([row.get(key) for row in pooled] for key in (measure, f"paper_{measure}"))
        text = "-" if None in ours else f"{fmean(map(float, ours)):.{digits}f}"
        return text if None in theirs else f"{text} ({fmean(map(float, theirs)):.{digits}f})"

    table = [[*varying, measure.upper(), *domains, "mean"]]
    table += [[*key, *(cell([row]) for row in line), cell(line)] for key, line in lines.items()]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in table)
