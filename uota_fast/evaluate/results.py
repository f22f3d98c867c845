"""An experiment's rows as a Markdown table, which also reads well in a terminal."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from uota_fast.active.results import markdown


def results_table(rows: Sequence[Mapping[str, Any]], measure: str, digits: int = 1) -> str:
    """A line for each trial, a column for each domain and their mean. The paper's figures follow ours in brackets."""
    varying = [key for key in ("model", "known", "unknown") if len({row[key] for row in rows}) > 1]
    lines: dict[tuple[str, ...], list[Mapping[str, Any]]] = {}
    for row in rows:
        lines.setdefault(tuple(str(row[key]) for key in (*varying, "method")), []).append(row)
    domains = list(dict.fromkeys(row["domain"] for row in rows))

    def mean(pooled: list[Mapping[str, Any]], key: str) -> str | None:
        return None if any(row.get(key) is None for row in pooled) else f"{fmean(r[key] for r in pooled):.{digits}f}"

    def cell(pooled: list[Mapping[str, Any]]) -> str:
        ours, theirs = mean(pooled, measure) or "-", mean(pooled, f"paper_{measure}")
        return f"{ours} ({theirs})" if theirs else ours

    table = [[*key, *(cell([row]) for row in line), cell(line)] for key, line in lines.items()]
    header = [*varying, measure.upper(), *domains] + ["mean"] * (len(domains) > 1)
    return markdown(header, [cells[: len(header)] for cells in table])
