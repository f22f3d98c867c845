"""`uota train`."""

import math
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from uota_fast.cli.common import Result, command, device_option, engine_option, precision_option

if TYPE_CHECKING:
    from uota_fast.data.classes import Concept
    from uota_fast.run import Run

DEMO_FOLDER = Path("uota-demo")
DEMO_IMAGES_PER_SYMBOL = 20


class _Number(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


@command(short_help="Adapt CLIP to a folder of unlabelled images.")
@click.argument("images", required=False, type=click.Path(path_type=Path))
@click.option("--classes", type=click.UNPROCESSED, help="A file with a name a line, or a list such as cat,dog|puppy.")
@click.option("--reject", type=click.UNPROCESSED, help="Names of things that must come out unknown, in the same form.")
@click.option("--out", type=click.Path(path_type=Path), help="The run folder to write.")
@click.option("--overwrite", is_flag=True, help="Replace the run in --out. Its answers are kept.")
@click.option("--model", help="An open_clip name or a local path.  [default: ViT-B-32 on a CPU, ViT-L-14 on a GPU]")
@click.option("--pretrained", help="The model's weights: an open_clip tag or a file.  [default: openai]")
@click.option("--recipe", type=click.Choice(["anchored", "paper"]), default="anchored", show_default=True)
@click.option("--adapter", type=click.Choice(["head", "blocks"]), help="[default: head on a CPU, blocks on a GPU]")
@click.option("--steps", type=click.IntRange(0), help="[default: the recipe's]")
@click.option("--batch-size", type=click.IntRange(1), help="Images a step, over all ranks.  [default: the recipe's]")
@click.option("--learning-rate", type=_Number(0, min_open=True), help="[default: the recipe's]")
@click.option("--delta-out", type=_Number(0, 1), default=0.5, show_default=True, help="The paper's δ_out.")
@click.option("--omega", type=_Number(0), default=1.0, show_default=True, help="The contrastive loss's weight.")
@click.option(
    "--terms",
    type=click.Choice(["in", "out", "contrast"]),
    multiple=True,
    default=["in", "out", "contrast"],
    help="A loss to train on; repeat for several.  [default: all]",
)
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True)
@device_option
@precision_option
@engine_option
@click.option(
    "--backend", type=click.Choice(["auto", "native", "triton", "reference"]), default="auto", help="Of the loss."
)
@click.option("--cache-gib", type=_Number(0), default=20.0, show_default=True, help="Disk for decoded images.")
@click.option("--checkpoint-seconds", type=_Number(0), default=15.0, show_default=True, help="Time between saves.")
@click.option("--tensorboard", is_flag=True, help="Write the training curves to RUN/tensorboard.")
def train(
    images: Path | None,
    classes: Any,
    reject: Any,
    out: Path | None,
    overwrite: bool,
    cache_gib: float,
    checkpoint_seconds: float,
    tensorboard: bool,
    **options: Any,
) -> Result:
    """Adapt CLIP to IMAGES: a folder, a list or CSV of paths, or WebDataset shards.

    With no IMAGES, run a small demo on symbols that it draws itself. After an interruption, the same command resumes.
    """
    from uota_fast.data.sources import open_images
    from uota_fast.settings import Settings

    demo = images is None
    if images is None:
        if classes:
            raise click.UsageError("--classes needs IMAGES, the folder to train on.")
        images, classes, out = *_draw_demo(), out or DEMO_FOLDER / "run"
        options |= {"model": options["model"] or "ViT-B-32"}
    if not classes or out is None:
        raise click.UsageError("Give the class names and a run folder: --classes classes.txt --out RUN.")
    settings = Settings(_concepts(classes), _concepts(reject), **options)
    found = open_images(images)

    from uota_fast import pipeline
    from uota_fast.cli.summary import summarise
    from uota_fast.evaluate.tensorboard import require_tensorboard

    if tensorboard:
        require_tensorboard()
    run = pipeline.train(
        found,
        settings,
        out,
        overwrite=overwrite,
        finish=partial(_finish, tensorboard=tensorboard),
        cache_gib=cache_gib,
        checkpoint_seconds=checkpoint_seconds,
    )
    return Result({}, "") if run is None else summarise(run, demo)


def _concepts(value: str | Sequence[Any] | None) -> tuple["Concept", ...]:
    """From the command line's text, a config file's list of names, or a run's (name, aliases) pairs."""
    from uota_fast.data.classes import Concept, parse_concept, read_classes

    if not value:
        return ()
    if isinstance(value, str):
        return tuple(read_classes(os.path.expanduser(value)))  # noqa: PTH111 (a list of names is no Path)
    return tuple(Concept(*item) if isinstance(item, list | tuple) else parse_concept([str(item)]) for item in value)


def _draw_demo() -> tuple[Path, list[str]]:
    from filelock import FileLock

    from uota_fast.data.drawn import KNOWN, draw_symbols

    DEMO_FOLDER.mkdir(exist_ok=True)
    with FileLock(DEMO_FOLDER / ".lock"):  # under torchrun, every rank comes here
        draw_symbols(DEMO_FOLDER / "images", DEMO_IMAGES_PER_SYMBOL)
    return DEMO_FOLDER / "images", list(KNOWN)


def _finish(run: "Run", tensorboard: bool) -> None:
    from uota_fast.evaluate.report import write_report
    from uota_fast.evaluate.tensorboard import write_curves

    if run.answers:
        from uota_fast.active.teach import refit

        refit(run)
    run.write_predictions()
    write_report(run)
    if tensorboard:
        write_curves(run)
