"""Time the default recipe, the report and `query` on growing collections: python -m bench.scale DATA [SIZE ...]

A collection is one task's real embeddings, each blended at random with others of its label, so that no two are alike.
The head is scored on the real ones. Exits with 1 past 8 GiB or 15 minutes, or 2 points below the task's own score.
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from bench.accuracy import Bench, Task, grown, judged
from bench.report import FILES, draw_files
from uota_fast.active.query import query
from uota_fast.adapt.anchored import discover, fit_head, name_images, take_sample
from uota_fast.data.sources import Images
from uota_fast.evaluate.report import write_report
from uota_fast.run import Run, Trained
from uota_fast.settings import Settings

MOST_SECONDS, MOST_GIB, MOST_LOSS = 900, 8, 2


def measure(bench: Bench, task: Task, size: int, folder: Path, pictures: Path) -> dict[str, float]:
    seconds: dict[str, float] = {}

    @contextmanager
    def timed(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds[name] = round(time.perf_counter() - start, 1)

    embeddings, texts = grown(task, size), bench.texts(task)
    with timed("anchors"):
        sample = take_sample(embeddings, texts, 0)
        found = discover(sample, texts)
    with timed("head"):
        head, history = fit_head(embeddings, texts, found, seed=0)
    with timed("names"):
        seems = name_images(sample, texts)
    (folder / "images").mkdir(parents=True)
    for link in range(-(-size // FILES)):
        (folder / "images" / str(link)).symlink_to(pictures)
    trained = Trained(
        Settings(tuple(task.classes)).with_defaults(on_gpu=False),
        bench.clip,
        {},
        head,
        None,
        Images(folder / "images", [f"{row // FILES}/{row % FILES}.jpg" for row in range(size)]),
        embeddings,
        states=torch.arange(size),
        before=torch.rand(size),
        seems=seems,
        history=history,
        skipped={},
    )
    with timed("store"):
        run = Run.write(folder, "grown", trained)
        run.write_predictions()
    with timed("report"):
        write_report(run)
    with timed("query"):
        query(run, 40, folder.with_suffix(".csv"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    totals = {"seconds": sum(seconds.values()), "GiB": peak, "score": judged(head, task)}
    return seconds | {name: round(value, 1) for name, value in totals.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("sizes", nargs="*", type=int, default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--task", default="amazon")
    options = parser.parse_args()
    bench = Bench(options.data, "ViT-B-32")
    task, missed = bench.task(options.task), False
    own = judged(bench.train(task), task)
    print(json.dumps({"images": len(task.labels), "score": round(own, 1)}), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        draw_files(Path(scratch))
        for size in sorted(options.sizes):  # peak memory only rises
            found = measure(bench, task, size, Path(scratch, f"run-{size}"), Path(scratch))
            print(json.dumps({"images": size} | found), flush=True)
            missed |= found["seconds"] > MOST_SECONDS or found["GiB"] > MOST_GIB or found["score"] < own - MOST_LOSS
    sys.exit(missed)


if __name__ == "__main__":
    main()
