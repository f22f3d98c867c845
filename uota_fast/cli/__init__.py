"""The `uota` command. Its modules import torch only when a command runs, so that --help answers at once."""

import click

from uota_fast import __version__
from uota_fast.cli.active import auan, query, teach
from uota_fast.cli.evaluate import evaluate, experiment, report
from uota_fast.cli.export import export
from uota_fast.cli.info import info
from uota_fast.cli.predict import predict
from uota_fast.cli.sort import sort
from uota_fast.cli.train import train


@click.group(
    commands=[train, predict, query, teach, auan, evaluate, report, sort, export, experiment, info],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="uota")
def main() -> None:
    """Adapt CLIP to a folder of unlabelled images, and get a classifier that also says "unknown"."""
