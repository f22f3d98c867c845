"""Whole commands, from start to exit: python -m bench.model.commands DATA --sizes 50 50000 [options of uota train]

The folders are copies of the amazon task's JPEG files, repeated where it has too few; size 1836 is the task itself.
The weights must be on disk already. Every other cache starts empty, so the first `train` pays for what is made once
for a model, unless --cache names a folder that has it.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from bench.devdata import tasks
from bench.model.measure import against, row, table

PREDICT_TARGET = 1.5
GPU_TRAIN_TARGET_SECONDS = 45.0


def task_files(data: Path, name: str) -> list[Path]:
    task = tasks(data)[name]
    return sorted(
        file for label in task["known"] + task["unknown"] for file in (data / task["folder"] / label).iterdir()
    )


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    gib: float  # the peak of resident memory


def timed(*command: object) -> Cost:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20)


def time_commands(data: Path, size: int, scratch: Path, peer: bool, options: list[str]) -> None:
    files, classes = task_files(data, "amazon"), ",".join(tasks(data)["amazon"]["known"])
    random.Random(0).shuffle(files)
    images, run = scratch / "images", scratch / "run"
    images.mkdir()
    for index, file in enumerate(islice(cycle(files), size)):
        shutil.copyfile(file, images / f"{index}.jpg")

    train = timed("-m", "uota_fast", "train", images, "--classes", classes, "--out", run, "-q", *options)
    has_target = size == len(files) and "ViT-L-14" in (run / "run.json").read_text()
    target = against(GPU_TRAIN_TARGET_SECONDS if has_target else None, train.seconds, at_most=True)
    row("train", size, *train, size / train.seconds, target)
    ours = timed("-m", "uota_fast", "predict", run, images, "--out", scratch / "predictions.csv", "-q")
    row("predict", size, *ours, size / ours.seconds, "")
    if peer:
        theirs = timed(Path(__file__).with_name("open_clip_loop.py"), images, classes)
        ratio = theirs.seconds / ours.seconds
        verdict = f"predict is {ratio:.2f} times as fast; {against(PREDICT_TARGET, ratio)}"
        row("open_clip loop", size, *theirs, size / theirs.seconds, verdict)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[50, 50_000])
    parser.add_argument("--peer", action="store_true", help="also time an open_clip loop, with ViT-B-32 on the CPU")
    parser.add_argument("--cache", type=Path)
    arguments, options = parser.parse_known_args()
    table(
        " ".join(["Whole commands", *options]),
        "command",
        "images",
        "seconds",
        "CPU seconds",
        "GiB",
        "images a second",
        "target",
    )
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"UOTA_CACHE": str(arguments.cache or cache), "TRITON_CACHE_DIR": f"{cache}/triton"}
        for size in arguments.sizes:
            with tempfile.TemporaryDirectory() as scratch:
                time_commands(arguments.data, size, Path(scratch), arguments.peer, options)
