"""`uota predict`."""

from collections.abc import Iterator
from pathlib import Path

import click

from uota_fast.cli.common import Result, command, device_option, engine_option, precision_option
from uota_fast.errors import UotaError


@command(short_help="Label new images with a trained run.")
@click.argument("run", type=click.Path(path_type=Path))
@click.argument("images", type=click.Path(path_type=Path))
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default="predictions.csv", show_default=True)
@click.option("--model", help="Where the run's CLIP weights are, if they have moved.")
@device_option
@precision_option
@engine_option
def predict(run: Path, images: Path, out: Path, model: str | None, device: str, precision: str, engine: str) -> Result:
    """Label IMAGES (a folder, an image, a list or CSV of paths, or shards) with the classifier in RUN."""
    from uota_fast.data.find import find
    from uota_fast.data.sources import no_images, none_readable

    if not (total := sum(1 for _ in find(images)[1])):
        raise no_images(images)

    from uota_fast import progress
    from uota_fast.classifier import load
    from uota_fast.cli.summary import count_lines, skipped_lines
    from uota_fast.data.classes import UNKNOWN_LABEL
    from uota_fast.data.tables import write_table
    from uota_fast.run import PREDICTION_COLUMNS, write_skipped

    _check_output(out, images, PREDICTION_COLUMNS)
    classifier = load(run, device=device, precision=precision, engine=engine, model=model)
    counts = dict.fromkeys([*classifier.classes, UNKNOWN_LABEL], 0)
    skipped: dict[str, str] = {}

    def rows() -> Iterator[tuple[object, ...]]:
        with progress.bar("Predicting", total, "images") as bar:
            for predictions, unreadable in classifier.stream(images):
                for label, confidence, path in predictions:
                    counts[label] += 1
                    yield path, label, round(confidence, 4)
                skipped.update(unreadable)
                bar.update(len(predictions) + len(unreadable))
        if len(skipped) == total:
            raise none_readable(skipped)

    write_table(out, PREDICTION_COLUMNS, rows())
    write_skipped(skipped_file := out.with_suffix(".skipped.csv"), skipped)
    lines = [f"{total - len(skipped):,} images", *count_lines(counts), *skipped_lines(skipped, skipped_file)]
    data = {"predictions": out, "images": total - len(skipped), "counts": counts, "skipped": len(skipped)}
    return Result(data, "\n".join([*lines, f"Predictions: {out}"]))


def _check_output(out: Path, images: Path, columns: tuple[str, ...]) -> None:
    """Earlier predictions may be replaced; nothing else may, a run's own predictions included."""
    if not out.exists():
        return
    if out.is_file() and not out.samefile(images):
        with out.open("rb") as file:
            if file.readline(100).strip() in (b"", ",".join(columns).encode()):
                return
    raise UotaError(f"{out} exists and was not written by `uota predict`; choose another --out, or remove it.")
