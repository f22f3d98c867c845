"""Timing, and printing results as they come."""

import platform
import statistics
import time
from collections.abc import Callable
from importlib.metadata import version

import torch


def synchronise() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def milliseconds(work: Callable[[], object], calls: int = 10, warm_up: int = 6) -> float:
    """The median, over five rounds, of the wall time of one call."""
    for _ in range(warm_up):
        work()
    rounds = []
    for _ in range(5):
        synchronise()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        synchronise()
        rounds.append(1000 * (time.perf_counter() - start) / calls)
    return statistics.median(rounds)


def table(title: str, *columns: str) -> None:
    processor = torch.cuda.get_device_name() if torch.cuda.is_available() else platform.machine()
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "onnxruntime"))
    print(f"\n{title} ({processor}, {torch.get_num_threads()} threads, {versions})\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells: object) -> None:
    print(
        "| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def against(target: float | None, value: float, *, at_most: bool = False) -> str:
    if target is None:
        return ""
    return f"{target:g}: {'met' if (value <= target if at_most else value >= target) else 'MISSED'}"
