"""HOS and wall time of `uota train`, from image files to exit, on the development tasks.

python -m bench.default_command DATA [--tasks amazon,webcam,dslr] [-- any options of uota train]
"""

import csv
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from bench.devdata import tasks


def uota(*arguments: object) -> dict:
    command = [sys.executable, "-m", "uota_fast", *map(str, arguments), "--json", "--quiet"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def measure(data: Path, task: dict, options: tuple[str, ...], scratch: Path) -> tuple[dict, dict, float]:
    folder = (data / task["folder"]).resolve()
    rows = [(path, name) for name in task["known"] + task["unknown"] for path in sorted((folder / name).iterdir())]
    (scratch / "images.txt").write_text("".join(f"{path}\n" for path, _ in rows))
    with (scratch / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *rows])
    start = time.perf_counter()
    run = uota(
        "train", scratch / "images.txt", "--classes", ",".join(task["known"]), "--out", scratch / "run", *options
    )
    seconds = time.perf_counter() - start
    return run, uota("evaluate", scratch / "run", scratch / "labels.csv", "--no-report"), seconds


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("options", nargs=-1)
@click.option("--tasks", "names", default="amazon,webcam,dslr", show_default=True)
def main(data: Path, options: tuple[str, ...], names: str) -> None:
    scores = []
    for name in names.split(","):
        with tempfile.TemporaryDirectory() as scratch:
            run, scored, seconds = measure(data, tasks(data)[name], options, Path(scratch))
        scores.append(scored["os_star"] if scored["hos"] is None else scored["hos"])
        what = f"{run['images']} images, {run['model']}, {run['recipe']}, {run['adapter']}"
        print(f"{name:<14} {scores[-1]:5.1f} {seconds:6.1f} s  {what}", flush=True)
    print(f"{'mean':<14} {statistics.mean(scores):5.1f}")


if __name__ == "__main__":
    main()
