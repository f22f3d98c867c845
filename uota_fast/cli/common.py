"""What every command shares: --json, --config, one-sentence errors and exit codes."""

import functools
import json
import os
import signal
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import click

from uota_fast.errors import UotaError

EXIT_BAD_INPUT = 1  # click gives 2 to a wrong command line
EXIT_SYSTEM = 3  # the disk is full, or a file may not be written

device_option = click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
precision_option = click.option(
    "--precision",
    type=click.Choice(["auto", "fp32", "bf16", "fp8", "int8"]),
    default="auto",
    show_default=True,
    help="Of the image tower: fp8 needs Hopper or Ada, int8 is for the CPU.",
)
engine_option = click.option(
    "--engine",
    type=click.Choice(["auto", "plain", "fused"]),
    default="auto",
    show_default=True,
    help="The image tower through open_clip's own modules, or the fused ViT.",
)


class Result(NamedTuple):
    data: dict[str, Any]  # for --json
    text: str


class _Signalled(KeyboardInterrupt):
    pass


def command(function: Callable[..., Result] | None = None, /, **click_settings: Any) -> Any:
    """In place of `click.command`, for a function that returns a Result."""
    if function is None:
        return functools.partial(command, **click_settings)

    @functools.wraps(function)
    def run(as_json: bool, quiet: bool, **options: Any) -> None:
        from uota_fast import progress

        first_rank = os.environ.get("RANK", "0") == "0"
        progress.show(first_rank and not quiet)
        before = signal.signal(signal.SIGTERM, _terminate)
        try:
            result = function(**options)
        except UotaError as error:
            _fail(str(error), EXIT_BAD_INPUT, as_json)
        except OSError as error:
            _fail(_explain(error), EXIT_SYSTEM, as_json)
        except KeyboardInterrupt as stop:
            number = signal.SIGTERM if isinstance(stop, _Signalled) else signal.SIGINT
            _fail("Stopped; nothing is lost, and the same command carries on.", 128 + number, as_json)
        finally:
            signal.signal(signal.SIGTERM, before)
            progress.show(False)
        if first_rank:
            click.echo(json.dumps(result.data, default=str) if as_json else _printable(result.text))

    made = click.command(**click_settings)(run)
    made.params += [
        click.Option(
            ["--config"],
            type=click.Path(exists=True, dir_okay=False, path_type=Path),
            is_eager=True,
            expose_value=False,
            callback=_load_config,
            help="Take options from a TOML or JSON file, or from a run's run.json.",
        ),
        click.Option(["--json", "as_json"], is_flag=True, help="Print the result as one JSON object."),
        click.Option(["--quiet", "-q"], is_flag=True, help="Show no progress."),
    ]
    return made


def _terminate(number: int, frame: FrameType | None) -> NoReturn:
    raise _Signalled


def _explain(error: OSError) -> str:
    where = f" ({Path(error.filename).parent if '.partial-' in str(error.filename) else error.filename})"
    return f"{error.strerror or error}{where if error.filename else ''}; mend that, then run the same command again."


def _printable(text: str) -> str:
    """File names may hold bytes that are not UTF-8, and terminal control codes."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def _fail(message: str, code: int, as_json: bool) -> NoReturn:
    click.echo(f"Error: {_printable(message)}", err=True)
    if as_json:
        click.echo(json.dumps({"error": message}))
    sys.exit(code)


def _load_config(context: click.Context, option: click.Parameter, path: Path | None) -> None:
    """A table named after the command wins over the top level. The command line wins over both."""
    if path is None:
        return
    from uota_fast.data.tables import read_text

    try:
        config = (json.loads if path.suffix.lower() == ".json" else tomllib.loads)(read_text(path))
    except (ValueError, UotaError) as error:
        raise click.BadParameter(f"{path} cannot be read: {error}") from error
    if not isinstance(config, dict):
        raise click.BadParameter(f"{path} must hold option names and their values.")
    if "format" in config and "settings" in config:
        from uota_fast.run import Run

        try:
            run = Run.open(path.parent)
        except UotaError as error:
            raise click.BadParameter(str(error)) from error
        config = run.settings.as_dict() | {"images": run.source}
    shared = {name: value for name, value in config.items() if not isinstance(value, dict)}
    names = {
        spelling.lstrip("-"): parameter.name for parameter in context.command.params for spelling in parameter.opts
    }
    context.default_map = {}
    for key, value in (shared | config.get(str(context.command.name), {})).items():
        if (name := names.get(key) or names.get(key.replace("_", "-"))) is None:
            raise click.BadParameter(f"{path} sets {key!r}, which `uota {context.command.name}` does not take.")
        if value is not None:
            context.default_map[name] = value
