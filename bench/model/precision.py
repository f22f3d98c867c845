"""What lower precision costs in HOS: python -m bench.model.precision DATA [--precisions bf16 fp8]

Trains with the device's defaults in each precision. The first is the yardstick for the others.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch

from bench.devdata import tasks
from bench.model.commands import task_files
from bench.model.measure import against, row, table
from uota_fast import pipeline
from uota_fast.data.classes import Concept
from uota_fast.data.sources import Images
from uota_fast.evaluate.metrics import score
from uota_fast.model.verdict import UNKNOWN
from uota_fast.settings import Settings

TARGET = 0.5


def train_and_score(data: Path, task: str, **settings: object) -> tuple[float, torch.Tensor]:
    """HOS, and the embeddings."""
    known = tasks(data)[task]["known"]
    images = Images(data.resolve(), [str(file.relative_to(data)) for file in task_files(data, task)])
    with tempfile.TemporaryDirectory() as folder:
        run = pipeline.train(images, Settings(tuple(map(Concept, known)), **settings), Path(folder))
        names = [Path(path).parent.name for path in run.paths]
        truth = [known.index(name) if name in known else UNKNOWN for name in names]
        return score(truth, run.verdict.label).headline, run.embeddings.float()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8"])
    parser.add_argument("--tasks", nargs="+", default=["amazon", "webcam", "dslr"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--engine", default="auto")
    arguments = parser.parse_args()
    columns = "precision", *arguments.tasks, "mean", "loss of at most", "mean cosine", "least cosine"
    table(f"HOS, mean of {arguments.seeds} seeds", *columns)
    yardstick = None
    for precision in arguments.precisions:
        engine = "plain" if precision in ("fp32", "int8") else arguments.engine
        runs = [
            [
                train_and_score(arguments.data, task, precision=precision, engine=engine, seed=seed)
                for seed in range(arguments.seeds)
            ]
            for task in arguments.tasks
        ]
        scores = [statistics.mean(hos for hos, _ in seeds) for seeds in runs]
        mean, embeddings = statistics.mean(scores), torch.cat([seeds[0][1] for seeds in runs])
        target = against(TARGET, yardstick[0] - mean, at_most=True) if yardstick else ""
        yardstick = yardstick or (mean, embeddings)
        cosine = torch.cosine_similarity(embeddings, yardstick[1])
        row(precision, *scores, mean, target, f"{cosine.mean():.4f}", f"{cosine.min():.4f}")
