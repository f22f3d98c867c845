"""`uota export`."""

from pathlib import Path

import click

from uota_fast.cli.common import Result, command
from uota_fast.errors import UotaError


@command(short_help="Write a run as one ONNX file.")
@click.argument("run", type=click.Path(path_type=Path))
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default="model.onnx", show_default=True)
@click.option(
    "--precision",
    type=click.Choice(["auto", "fp32", "int8"]),
    default="auto",
    show_default=True,
    help="auto is what predict uses on a CPU; take fp32 for a GPU runtime.",
)
@click.option("--model", help="Where the run's CLIP weights are, if they have moved.")
@click.option("--overwrite", is_flag=True, help="Replace the file if it exists.")
def export(run: Path, out: Path, precision: str, model: str | None, overwrite: bool) -> Result:
    """Write the classifier in RUN, with all that it was taught, as one ONNX file."""
    if out.suffix.lower() != ".onnx":
        raise UotaError(f"{out} does not end in .onnx; give --out a name such as model.onnx.")
    if out.exists() and not overwrite:
        raise UotaError(f"{out} exists; choose another --out, or pass --overwrite to replace it.")

    from uota_fast.classifier import load
    from uota_fast.export import export as write

    metadata = write(load(run, device="cpu", precision=precision, model=model), out)
    size, side = out.stat().st_size, metadata["preprocessing"]["size"]
    lines = [
        f"{out}: {size / 1e6:,.0f} MB, {metadata['precision']}, {len(metadata['classes']):,} classes",
        f"Input: images, uint8 RGB [batch, {side}, {side}, 3]",
        "Outputs: label (an index into the metadata's classes, or -1 for unknown), confidence, known, embedding",
    ]
    return Result({"file": out, "bytes": size, **metadata}, "\n".join(lines))
