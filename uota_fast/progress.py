"""Progress bars and notices on standard error. The commands turn them on; the library is silent."""

import sys

from tqdm import tqdm

_shown = False


def show(shown: bool) -> None:
    global _shown
    _shown = shown


def bar(label: str, total: int | None, unit: str, done: int = 0) -> tqdm:
    seconds_between_updates = 0.2 if sys.stderr.isatty() else 10  # a log file keeps every update
    hidden = not _shown or done == total
    return tqdm(
        desc=label, total=total, initial=done, unit=f" {unit}", disable=hidden, mininterval=seconds_between_updates
    )


def notice(text: str) -> None:
    if _shown:
        tqdm.write(text, file=sys.stderr)
