"""`uota sort`."""

from pathlib import Path

import click

from uota_fast.cli.common import Result, command


@command(short_help="Lay predictions out as class folders.")
@click.argument("predictions", type=click.Path(path_type=Path), metavar="RUN_OR_CSV")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), required=True, help="The folder to fill.")
@click.option("--images", type=click.Path(path_type=Path), help="The IMAGES that a CSV was predicted from.")
@click.option("--copy/--link", default=False, help="Copy the images, or link to them.  [default: link]")
def sort(predictions: Path, out: Path, images: Path | None, copy: bool) -> Result:
    """Put each image of a run, or of a CSV from `uota predict`, in OUT/its label/. Originals are never touched."""
    from uota_fast.data.find import find
    from uota_fast.data.layout import lay_out
    from uota_fast.data.sources import Images
    from uota_fast.data.tables import read_table

    root = find(images)[0] if images else None
    if not predictions.is_file():
        from uota_fast.run import Run

        run = Run.open(predictions)
        root = root or run.root
        labels = dict(zip(run.paths, map(run.name, run.verdict.label.tolist()), strict=True))
    elif root is not None:
        labels = {row.cells["path"]: row.cells["label"] for row in read_table(predictions, ("path", "label"))}
    else:
        raise click.UsageError("A CSV needs --images, the folder that its paths are relative to.")
    placed, missing = lay_out(Images(root, list(labels)), labels, out, copy)
    lines = [f"{'Copied' if copy else 'Linked'} {placed:,} images into {out}"]
    if missing:
        lines.append(f"{len(missing):,} were not found, such as {missing[0]}")
    return Result({"out": out, "images": placed, "missing": missing}, "\n".join(lines))
