"""Time `uota query` and `uota teach`, start to exit, on made-up runs: python -m bench.active_scale [SIZE ...]

The embeddings are 40 clusters of 512 numbers, of which the head knows 20. Exits with 1 past 8 GiB or 5 minutes.
"""

import argparse
import json
import sys
import tempfile
from multiprocessing import get_context
from pathlib import Path

import torch
from torch.nn import functional as F

from bench.report import DIM, FILES, draw_files
from bench.streaming import timed
from uota_fast.data.classes import Concept
from uota_fast.data.decode import Resize
from uota_fast.data.sources import Images
from uota_fast.data.tables import read_table, write_table
from uota_fast.model.anchored_head import AnchoredHead
from uota_fast.model.clip import Clip
from uota_fast.run import Run, Trained
from uota_fast.settings import Settings

KNOWN, KINDS, BUDGET = 20, 40, 40
MOST_SECONDS, MOST_MIB = 300, 8192


def kind_of(path: str) -> str:
    return f"kind {int(Path(path).stem) % KINDS}"


def make_run(folder: Path, files: Path, size: int) -> None:
    """Links to one folder of pictures give every image a path of its own."""
    torch.manual_seed(0)
    (folder / "images").mkdir(parents=True)
    for link in range(-(-size // FILES)):
        (folder / "images" / str(link)).symlink_to(files)
    centres, kinds = F.normalize(torch.randn(KINDS, DIM)), torch.arange(size) % FILES % KINDS
    head = AnchoredHead(KNOWN, KINDS - KNOWN, DIM)
    head.columns.copy_(centres)
    chunks = [F.normalize(centres[rows] + torch.randn(len(rows), DIM) / 22).half() for rows in kinds.split(65536)]
    trained = Trained(
        settings=Settings(tuple(Concept(f"kind {kind}") for kind in range(KNOWN))).with_defaults(on_gpu=False),
        clip=Clip("none", None, "none", Resize(224), (0.5,) * 3, (0.5,) * 3, DIM),
        environment={},
        head=head,
        adapters=None,
        images=Images(folder / "images", [f"{row // FILES}/{row % FILES}.jpg" for row in range(size)]),
        embeddings=torch.cat(chunks),
        states=torch.arange(size),
        before=torch.rand(size),
        seems=["thing"] * size,
        history={},
        skipped={},
    )
    Run.write(folder, "made up", trained)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[10_000, 100_000, 1_000_000])
    sizes, missed = parser.parse_args().sizes, False
    with tempfile.TemporaryDirectory() as scratch:
        draw_files(Path(scratch))
        for size in sizes:
            run, todo = Path(scratch, f"run-{size}"), Path(scratch, f"todo-{size}.csv")
            # A child's peak memory starts from its parent's, so the run is made elsewhere.
            (maker := get_context("spawn").Process(target=make_run, args=(run, Path(scratch), size))).start()
            maker.join()
            costs = {"query": timed("query", run, "--budget", BUDGET, "--out", todo)}
            paths = [row.cells["path"] for row in read_table(todo)]
            write_table(todo, ("path", "label"), ((path, kind_of(path)) for path in paths))
            costs["teach"] = timed("teach", run, todo)
            with (run / "predictions.csv").open() as predictions:
                right = sum(line.split(",")[1] == kind_of(line.split(",")[0]) for line in list(predictions)[1:])
            figures = {name: {"seconds": round(s, 1), "MiB": round(mib)} for name, (s, mib) in costs.items()}
            print(json.dumps({"images": size, **figures, "accuracy": round(100 * right / size, 1)}), flush=True)
            missed |= any(seconds > MOST_SECONDS or mib > MOST_MIB for seconds, mib in costs.values())
    sys.exit(missed)


if __name__ == "__main__":
    main()
