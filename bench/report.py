"""Time `uota report` on made-up runs of growing size: python -m bench.report

The pictures are 640-pixel JPEG files, the embeddings are clusters of 512 numbers, and half of the images are unknown.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
from PIL import Image
from torch.nn import functional as F

from uota_fast.data.classes import Concept
from uota_fast.data.decode import Resize
from uota_fast.data.sources import Images
from uota_fast.evaluate.report import write_report
from uota_fast.model.clip import Clip
from uota_fast.model.head import ThresholdHead
from uota_fast.run import Run, Trained
from uota_fast.settings import Settings

DIM, FILES = 512, 1000


def draw_files(folder: Path) -> None:
    for index in range(FILES):
        pixels = torch.randint(256, (24, 32, 3), dtype=torch.uint8).numpy()
        Image.fromarray(pixels).resize((640, 480), Image.Resampling.BILINEAR).save(folder / f"{index}.jpg")


def make_run(folder: Path, files: Path, images: int, classes: int) -> None:
    centres = F.normalize(torch.randn(2 * classes, DIM))
    group = torch.randint(2 * classes, (images,))
    head = ThresholdHead(classes, DIM)
    head.text.copy_(0.1 * centres[:classes])
    head.scale.fill_(250 if classes > 100 else 100)
    chunks = [F.normalize(centres[rows] + torch.randn(len(rows), DIM) / 22).half() for rows in group.split(65536)]
    settings = Settings(tuple(Concept(f"class {index}") for index in range(classes))).with_defaults(on_gpu=False)
    trained = Trained(
        settings=settings,
        clip=Clip("none", None, "none", Resize(224, "shortest", "bicubic"), (0.5,) * 3, (0.5,) * 3, DIM),
        environment={},
        head=head,
        adapters=None,
        images=Images(files, [f"{row % FILES}.jpg" for row in range(images)]),
        states=torch.arange(images),
        embeddings=torch.cat(chunks),
        before=torch.rand(images),
        seems=[f"noun {index}" for index in group.tolist()],
        history={name: torch.rand(5000).tolist() for name in ("loss", "loss_in", "loss_out", "threshold_in")},
        skipped={},
    )
    Run.write(folder, "made up", trained)


def measure(folder: Path) -> dict[str, float]:
    run = Run.open(folder)
    seconds = {}
    # `train` and `teach` have classified the images by the time they write the report, so that is timed apart.
    for name, work in (
        ("classify", lambda: run.verdict),
        ("first", lambda: write_report(run)),
        ("again", lambda: write_report(run)),
    ):
        start = time.perf_counter()
        work()
        seconds[f"{name}_seconds"] = round(time.perf_counter() - start, 2)
    return seconds | {"megabytes": round((folder / "report.html").stat().st_size / 1e6, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["2000x10", "100000x5000", "1000000x100"], help="IMAGESxCLASSES")
    sizes = parser.parse_args().sizes
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        draw_files(Path(scratch))
        for size in sizes:
            images, classes = map(int, size.split("x"))
            folder = Path(scratch, size)
            folder.mkdir()
            make_run(folder, Path(scratch), images, classes)
            print(json.dumps({"images": images, "classes": classes} | measure(folder)), flush=True)


if __name__ == "__main__":
    main()
