"""The geometry of the report's charts, which the page draws as SVG.

The browser then sets names in any script as plain text, follows the reader's theme, and no plotting library is loaded.
Positions are fractions of the plot area, from its bottom left.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from uota_fast.evaluate.layout import lay_out
from uota_fast.model.verdict import UNKNOWN

BINS = 25
CURVE_POINTS = 160
MAP_POINTS = 800
MAP_CAPTIONS = 40
CAPTION_LETTERS = 24

Ticks = list[tuple[float, str]]


@dataclass
class Histogram:
    title: str
    bars: list[tuple[int, int]]  # known and unknown images in each bin of [0, 1]
    top: float
    x_ticks: Ticks
    y_ticks: Ticks


@dataclass
class Curves:
    title: str
    lines: dict[str, list[tuple[float, float]]]
    x_ticks: Ticks
    y_ticks: Ticks


@dataclass
class Cloud:
    """The images of one class, or of one group of unknowns, on the map."""

    label: int
    name: str
    points: list[tuple[float, float, int]]  # x, y and the image's row
    caption_at: tuple[float, float] | None = None


def histograms(values: dict[str, np.ndarray], is_known: np.ndarray) -> list[Histogram]:
    """A stacked histogram for each title's values in [0, 1], all on one scale."""
    counts = {}
    for title, value in values.items():
        bins = np.clip(np.nan_to_num(value) * BINS, 0, BINS - 1).astype(int)
        counts[title] = np.stack([np.bincount(bins[side], minlength=BINS) for side in (is_known, ~is_known)], 1)
    _, top, y_ticks = _axis(0, max(4, *(count.sum(1).max() for count in counts.values())))
    return [Histogram(title, count.tolist(), top, _axis(0, 1)[2], y_ticks) for title, count in counts.items()]


def curves(history: dict[str, list[float]]) -> list[Curves]:
    """One chart for the losses, one for the thresholds, and one for anything else that training logged."""
    families: dict[str, dict[str, np.ndarray]] = {}
    for name, values in sorted(history.items(), key=lambda item: not item[0].startswith(("loss", "threshold"))):
        if len(points := _condense(values)):
            families.setdefault(name.split("_")[0], {})[name] = points
    charts = []
    for title, lines in families.items():
        values = np.concatenate([points[:, 1] for points in lines.values()]).tolist()
        low, high, y_ticks = _axis(min(values), max(values))
        _, last, x_ticks = _axis(0, max(4, *(len(history[name]) for name in lines)))
        scaled = {name: ((points - (0, low)) / (last, high - low)).tolist() for name, points in lines.items()}
        charts.append(Curves(title, scaled, x_ticks, y_ticks))
    return charts


def clouds(embeddings: Tensor, label: np.ndarray, names: Sequence[str], seems: Sequence[str]) -> list[Cloud]:
    """The map of at most MAP_POINTS images. The sample favours small classes, so that they show."""
    weight = np.bincount(label - UNKNOWN)[label - UNKNOWN] ** -0.5
    rows = np.random.default_rng(0).choice(len(label), min(len(label), MAP_POINTS), False, weight / weight.sum())
    rows.sort()
    found: dict[tuple[int, str], Cloud] = {}
    for row, value, (x, y) in zip(rows.tolist(), label[rows].tolist(), lay_out(embeddings[rows]).tolist(), strict=True):
        name = seems[row] if value == UNKNOWN else names[value]
        found.setdefault((value, name), Cloud(value, name, [])).points.append((x, y, row))
    ranked = sorted(found.values(), key=lambda cloud: (cloud.label == UNKNOWN, -len(cloud.points)))
    _place_captions([cloud for cloud in ranked if cloud.label != UNKNOWN or len(cloud.points) > len(rows) / 100])
    return ranked[::-1]  # the unknown images are drawn first, under the classes


def _place_captions(ranked: list[Cloud]) -> None:
    """Put each caption above or below its cloud's most central point, wherever the earlier ones leave room."""
    taken: list[tuple[float, float, float]] = []
    for cloud in ranked[:MAP_CAPTIONS]:
        points = np.array(cloud.points)[:, :2]
        x, centre = points[np.abs(points[:, None] - points).sum((1, 2)).argmin()].tolist()
        reach = 0.005 * min(len(cloud.name), CAPTION_LETTERS)
        for y in (centre - 0.025, centre + 0.04):
            if all(abs(x - at) > reach + other or abs(y - up) > 0.03 for at, up, other in taken):
                taken.append((x, y, reach))
                cloud.caption_at = (x, y)
                break


def _condense(values: list[float]) -> np.ndarray:
    """At most CURVE_POINTS rows of (step, value), each the mean of a stretch of the finite values."""
    points = np.stack([np.arange(1, len(values) + 1), np.asarray(values, dtype=float)], 1)
    points = points[np.isfinite(points[:, 1])]
    if not len(points):
        return points
    return np.stack([part.mean(0) for part in np.array_split(points, min(len(points), CURVE_POINTS))])


def _axis(low: float, high: float) -> tuple[float, float, Ticks]:
    """Round ends that hold the range, and the ticks between them."""
    if high - low <= 1e-4 * abs(high):
        margin = 0.05 * abs(high) or 1
        low, high = low - margin, high + margin
    rough = (high - low) / 5
    step = next(size for m in (1, 2, 5, 10) if (size := m * 10 ** math.floor(math.log10(rough))) >= rough)
    first, last = math.floor(low / step), math.ceil(high / step)
    ticks = [((i - first) / (last - first), f"{i * step:,.7g}") for i in range(first, last + 1)]
    return first * step, last * step, ticks
