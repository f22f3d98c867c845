"""`uota query`, `uota teach` and `uota auan`."""

import shlex
from collections import Counter
from pathlib import Path
from typing import Any

import click

from uota_fast.cli.common import Result, command, device_option
from uota_fast.errors import UotaError

STRATEGIES = ("coverage", "cntge", "kmeans", "badge", "coreset", "margin", "random")
VARIANTS = (
    *("cntge", "random", "margin", "coreset", "badge", "coverage"),
    *("no-curricula", "no-spreading", "no-spreading-random"),
)
_NAMES_SHOWN = 20

_source_option = click.option(
    "--source",
    type=click.Path(path_type=Path),
    help="Labelled images from elsewhere, a subfolder a class: use AUAN. Later rounds remember them.",
)
_model_option = click.option("--model", help="For --source: where the run's CLIP weights are, if they have moved.")


@command(short_help="Pick the images whose labels would teach the most.")
@click.argument("run", type=click.Path(path_type=Path))
@click.option("--budget", type=click.IntRange(1), default=20, show_default=True, help="How many images to ask about.")
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    default="todo.csv",
    show_default=True,
    help="A CSV, with a contact sheet beside it; or a .json file of Label Studio tasks.",
)
@click.option("--strategy", type=click.Choice(STRATEGIES), help="[default: coverage; with source images, cntge]")
@_source_option
@_model_option
@device_option
def query(run: Path, budget: int, out: Path, strategy: str | None, source: Path | None, **tower: Any) -> Result:
    """Pick images of RUN to label, and suggest a name for each. No image is asked about twice."""
    from uota_fast.active import query as asking
    from uota_fast.run import Run

    opened = Run.open(run)
    with opened.lock():
        questions = asking.query(opened, budget, out, strategy=strategy, source=source, **tower)
    beside, then = asking.companion(out), f"uota teach {shlex.quote(str(run))}"
    lines = [f"{len(questions):,} images to label{', all that are left' if len(questions) < budget else ''}: {out}"]
    if beside.suffix == ".xml":
        lines += [f"Import it into a Label Studio project whose labelling interface is {beside}."]
        lines += [f"Then export as JSON, and run: {then} EXPORT.json"]
    else:
        lines += [f"Fill in its label column, or open {beside} in a browser and save the CSV from there."]
        lines += [f"Then run: {then} {shlex.quote(str(out))}"]
    data = {"out": out, "companion": beside, "questions": [question._asdict() for question in questions]}
    return Result(data, "\n".join(lines))


@command(short_help="Learn from answers: new classes, corrections and unknowns.")
@click.argument("run", type=click.Path(path_type=Path))
@click.argument("answers", nargs=-1, type=click.Path(path_type=Path))
@_source_option
@click.option("--no-source", is_flag=True, help="Forget the source images of earlier rounds.")
@_model_option
@device_option
def teach(run: Path, answers: tuple[Path, ...], source: Path | None, no_source: bool, **tower: Any) -> Result:
    """Teach RUN the ANSWERS: CSV files with the columns path and label, or Label Studio's JSON exports.

    A label is one of the classes, a new name or "unknown". Rows without one are left out. The latest answer for an
    image wins, and earlier rounds are kept. Updates the predictions, the report and what `uota predict` says.
    """
    if source is not None and no_source:
        raise click.UsageError("--source and --no-source contradict each other; give one.")
    if not answers and source is None and not no_source:
        raise click.UsageError("Missing argument 'ANSWERS...'.")

    from uota_fast.active import teach as teaching
    from uota_fast.active.answers import read_answers
    from uota_fast.active.source import embed_source, remembered_source
    from uota_fast.cli.summary import count_lines
    from uota_fast.model.taught import Source
    from uota_fast.model.verdict import UNKNOWN
    from uota_fast.run import PREDICTIONS, Run

    opened = Run.open(run)
    with opened.lock():
        given = {path: label for file in answers for path, label in read_answers(opened, file).items()}
        if source is not None:
            embedded: Source | None = embed_source(opened, source, **tower)
        else:
            embedded = None if no_source else remembered_source(opened)
        known_before = set(opened.labels)
        teaching.teach(opened, given, embedded)
    found = Counter(opened.verdict.label.tolist())
    counts = {opened.name(label): found[label] for label in (*range(len(opened.labels)), UNKNOWN)}
    new = [name for name in opened.labels if name not in known_before]
    lines = [f"{len(given):,} answers taught, {len(opened.answers):,} in all{', by AUAN' if embedded else ''}"]
    if new:
        lines.append(f"New classes: {', '.join(new[:_NAMES_SHOWN])}{', ...' if len(new) > _NAMES_SHOWN else ''}")
    lines += [*count_lines(counts), f"Predictions: {run / PREDICTIONS}", f"Report: {run / 'report.html'}"]
    data = {"taught": len(given), "answers": len(opened.answers), "new_classes": new, "counts": counts}
    return Result(data | {"source": embedded and embedded.config["folder"]}, "\n".join(lines))


@command(short_help="Run AUAN's Office-31 experiment.")
@click.argument("data", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default="experiments", show_default=True)
@click.option("--model", default="ViT-B-32", show_default=True, help="The frozen backbone: resnet50, or a CLIP model.")
@click.option("--variant", "variants", type=click.Choice(VARIANTS), multiple=True, help="Repeat it.  [default: all]")
@click.option(
    "--labelled",
    type=click.FloatRange(0, 0.9, min_open=True),
    default=0.1,
    show_default=True,
    help="The share of the target that is asked about.",
)
@click.option("--rounds", type=click.IntRange(1, 200), default=5, show_default=True)
@click.option("--steps", type=click.IntRange(10), default=250, show_default=True)
@click.option("--seeds", type=click.IntRange(1), default=3, show_default=True, help="How many.")
@device_option
def auan(
    data: tuple[Path, ...],
    out: Path,
    model: str,
    variants: tuple[str, ...],
    labelled: float,
    rounds: int,
    steps: int,
    seeds: int,
    device: str,
) -> Result:
    """Run AUAN on every transfer between Office-31's domains, with a share of the target --labelled from its folders.

    DATA is the folder that holds amazon, dslr and webcam, or the folders or list files of two or three of them.
    """
    from uota_fast.data.labelled import open_labelled
    from uota_fast.evaluate.protocols import PROTOCOLS, find_domains

    labelled_images = {name: open_labelled(path) for name, path in find_domains(PROTOCOLS["office31"], data).items()}
    if len(labelled_images) < 2:
        raise UotaError("A transfer needs two domains; give the folder that holds amazon, dslr and webcam.")

    from uota_fast import progress
    from uota_fast.active import backbone, experiment, results

    for _, labels in labelled_images.values():
        experiment.class_order(list(labels.values()))
    plan = experiment.Plan(tuple(dict.fromkeys(variants or VARIANTS)), range(seeds), labelled, rounds, steps)
    domains = backbone.embed_domains(labelled_images, model, device)
    total = len(domains) * (len(domains) - 1) * seeds * len(plan.variants) * (rounds + 1)
    table, rows = out / f"office31-auan-{results.file_name(model)}.csv", []
    with progress.bar("AUAN", total, "rounds") as bar:
        for row in experiment.run_transfers(domains, plan):
            rows.append(row)
            bar.update()
            if row["round"] == rounds:
                results.write_rows(table, rows)
    curves = results.draw_auan(rows, table.with_suffix(".svg"), f"Office-31, frozen {model}")
    title = f"Office-31, frozen {model}, {labelled:.0%} of the target labelled in {rounds} rounds, {seeds} seeds"
    lines = [title, "", results.summary(rows), "", results.PAPER_NOTE, f"Every round: {table}", f"Curves: {curves}"]
    return Result({"rows": rows, "table": table, "curves": curves}, "\n".join(lines))
