"""`uota evaluate`, `uota report` and `uota experiment`."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from uota_fast.cli.common import Result, command, device_option, engine_option, precision_option
from uota_fast.errors import UotaError
from uota_fast.evaluate.protocols import PROTOCOLS

_SCORES = {
    "hos": ("HOS", "the harmonic mean of OS* and UNK"),
    "os_star": ("OS*", "the mean accuracy of the classes"),
    "unk": ("UNK", "the share of unknown images that were rejected"),
    "auroc": ("AUROC", "how well known images rank above unknown ones"),
}
_EXPERIMENTS = ("benchmark", "zero-shot", "oracle", "ablation", "openness", "backbones", "distances")


@command(short_help="Score a run against labelled images.")
@click.argument("run", type=click.Path(path_type=Path))
@click.argument("labelled", type=click.Path(path_type=Path))
@click.option("--report/--no-report", "with_report", default=True, help="Add the results to RUN/report.html.")
@click.option("--model", help="Where the run's CLIP weights are, if they have moved.")
@device_option
@precision_option
@engine_option
def evaluate(run: Path, labelled: Path, with_report: bool, **options: Any) -> Result:
    """Score RUN on LABELLED: a folder with a subfolder a class, a CSV of path,label, or a list of "class/file 7" lines.

    Images whose label names none of the run's classes should come out unknown.
    """
    from uota_fast.classifier import load
    from uota_fast.data.labelled import open_labelled
    from uota_fast.evaluate import evaluation
    from uota_fast.evaluate.report import write_report

    classifier = load(run, **options)
    found = evaluation.evaluate(classifier, *open_labelled(labelled, also_in=classifier.run.root))
    scores = asdict(found.scores)
    lines = [f"{len(found.images):,} images, {found.wrong:,} labelled wrongly"]
    for key, (name, meaning) in _SCORES.items():
        if scores[key] is not None:
            lines.append(f"  {name:<5} {scores[key]:5.1f}  {meaning}")
    if found.scores.hos is None:
        lines.append("HOS and AUROC need both known and unknown images.")
    lines += found.notes
    page = None
    if with_report:
        try:
            page = write_report(classifier.run, found)
            lines.append(f"Report: {page}")
        except OSError as error:  # a run that can only be read can still be scored
            lines.append(f"The report could not be written: {error.strerror}.")
    data = scores | {
        "images": len(found.images),
        "wrong": found.wrong,
        "labels": {label: classifier.run.name(index) for label, index in found.matched.items()},
        "skipped": len(found.skipped),
        "notes": found.notes,
        "report": page,
    }
    return Result(data, "\n".join(lines))


@command(short_help="Write a run's report.html again.")
@click.argument("run", type=click.Path(path_type=Path))
def report(run: Path) -> Result:
    """Write RUN/report.html again, from the run alone. `uota evaluate` writes it with scores."""
    from uota_fast.evaluate.report import write_report
    from uota_fast.run import Run

    page = write_report(Run.open(run))
    return Result({"report": page}, f"Report: {page}")


@command(short_help="Run one of the paper's experiments.")
@click.argument("kind", metavar="KIND", type=click.Choice(_EXPERIMENTS))
@click.argument("dataset", metavar="DATASET", type=click.Choice(list(PROTOCOLS), case_sensitive=False))
@click.argument("data", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default="experiments", show_default=True)
@click.option("--model", "models", multiple=True, help="Repeat for several.  [default: ViT-L-14; for backbones, three]")
@click.option("--recipe", type=click.Choice(["paper", "anchored"]), default="paper", show_default=True)
@click.option("--adapter", type=click.Choice(["blocks", "head"]), help="[default: the recipe's]")
@click.option("--steps", type=click.IntRange(1), help="[default: the recipe's]")
@click.option("--learning-rate", type=click.FloatRange(0, 1, min_open=True), help="[default: the recipe's]")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True)
@device_option
@precision_option
def experiment(
    kind: str, dataset: str, data: tuple[Path, ...], out: Path, models: tuple[str, ...], **options: Any
) -> Result:
    """Run the experiment KIND on DATASET (office31, officehome, visda or domainnet), with the paper's settings.

    DATA is the folder that holds the domains, or the folders or list files of some of them. Finished runs in --out
    are reused, and an interrupted one resumes.

    \b
    benchmark  zero-shot CLIP and UOTA on every domain
    zero-shot  without training
    oracle     with the true split into known and unknown images
    ablation   every combination of the three losses
    openness   more and fewer known and unknown classes
    backbones  ViT-B-32, ViT-B-16 and ViT-L-14
    distances  MMD and proxy A-distance between known and unknown images
    """
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UotaError("An experiment is many runs in one process; start it without torchrun.")

    from uota_fast import progress
    from uota_fast.data.tables import write_table
    from uota_fast.evaluate.experiments import Experiment
    from uota_fast.evaluate.results import results_table

    plan = Experiment(kind, dataset, data, out, options)
    protocol, split = plan.protocol, plan.protocol.split(plan.classes)
    changed = "".join(f", {name} {options[name]}" for name in ("adapter", "steps", "learning_rate") if options[name])
    lines = [f"{protocol.title}, {len(split.known)} known and {len(split.unknown)} unknown classes"]
    if kind != "zero-shot":
        lines[0] += f"; recipe {options['recipe']}{changed}"
    if not plan.is_complete:
        lines.append(
            f"The data has {len(plan.classes)} classes and {protocol.title} has {protocol.classes}, "
            "so the paper's figures are left out."
        )
    progress.notice("\n".join(lines))
    table = out / f"{dataset}-{kind}-{options['recipe']}.csv"
    rows = []
    for row in plan.rows(models):
        rows.append(row)
        cells = [[round(value, 3) if isinstance(value, float) else value for value in done.values()] for done in rows]
        write_table(table, list(row), cells)
    for measure, digits in (("mmd", 3), ("pad", 2)) if kind == "distances" else (("hos", 1),):
        lines += ["", results_table(rows, measure, digits)]
    lines.append("")
    if kind != "distances" and any(row["paper_hos"] for row in rows):
        lines.append("The paper's figures are in brackets.")
    if skipped := max(row["skipped"] for row in rows):
        lines.append(f"Up to {skipped:,} unreadable images a run were skipped; each run's skipped.csv lists them.")
    lines.append(f"OS*, UNK, AUROC and each run's folder: {table}")
    data_out = {"dataset": dataset, "experiment": kind, "known": split.known, "unknown": split.unknown}
    return Result(data_out | {"rows": rows, "table": table}, "\n".join(lines))
