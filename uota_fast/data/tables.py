"""CSV files as spreadsheets save and open them."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, product
from pathlib import Path
from typing import NamedTuple

import ftfy

from uota_fast.errors import UotaError
from uota_fast.storage import atomic

DELIMITERS = ",;\t|"
_END = "\0"  # follows the text, to show whether a quoted cell ran past its end
_HEADER_WITHIN_LINES = 50  # titles and notes may stand above the header
_FORMULA = re.compile(r"'*\s*[=+\-@]")
_SURROGATE = re.compile(r"\\u(dc[89a-f][0-9a-f])")  # a byte of a file name that is not UTF-8


class Row(NamedTuple):
    line: int
    cells: dict[str, str]  # by lower-case column name; a cell that the row lacks is ""


def escape(text: str) -> str:
    """`text` in a form that a spreadsheet will not run as a formula; `unescape` gives it back."""
    text = text.encode(errors="backslashreplace").decode()
    return f"'{text}" if _FORMULA.match(text) else text


def unescape(text: str) -> str:
    text = _SURROGATE.sub(lambda match: chr(int(match[1], 16)), text)
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def read_text(path: Path) -> str:
    data = Path(path).read_bytes()
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"{\\rtf")):
        raise UotaError(f"{path} is an office document or an archive; save it as CSV or plain text.")
    text = ftfy.guess_bytes(data)[0].lstrip("\ufeff").rstrip("\x1a")
    if "\0" in text:
        raise UotaError(f"{path} is not a text file; save it as UTF-8 text.")
    return text


def lines_of(text: str) -> Iterator[str]:
    """Lazily, with their endings: a list may have a million."""
    return (match[0] for match in re.finditer(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text))


def split_line(line: str, delimiter: str) -> list[str]:
    """The cleaned cells of one line, whatever its quotes."""
    return _clean(next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), []))


def split_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cleaned cells of each row that is not blank."""
    reader = csv.reader(chain(lines_of(text), [_END]), delimiter=delimiter, skipinitialspace=True)
    line = 1
    with suppress(csv.Error):  # a cell too long to be anything but the rest of the file
        for row in reader:
            if row == [_END]:
                return
            if row and row[-1].endswith(_END):
                break
            if any(cells := _clean(row)):
                yield line, cells
            line = reader.line_num + 1
    raise UotaError(f"Line {line} has a quote that is never closed; close or remove it.")


def _clean(row: list[str]) -> list[str]:
    return [unescape(cell.strip()) for cell in row]


def parse_table(text: str, required: Sequence[str]) -> Iterator[Row] | None:
    """The rows below the first header that has the required columns, or None where there is no such header."""
    top = islice(lines_of(text), _HEADER_WITHIN_LINES)
    for (number, line), delimiter in product(enumerate(top, 1), DELIMITERS):
        header = [cell.casefold() for cell in split_line(line, delimiter)]
        if not set(required) <= set(header):
            continue
        if twice := [name for name in required if header.count(name) > 1]:
            raise UotaError(f"Line {number} has two columns called {twice[0]!r}; remove or rename one.")
        return (
            _row(start, header, cells)
            for start, cells in split_rows(text, delimiter)
            if start > number and [cell.casefold() for cell in cells] != header  # pasting files together repeats it
        )
    return None


def _row(line: int, header: list[str], cells: list[str]) -> Row:
    if any(cells[len(header) :]):
        raise UotaError(f"Line {line} has more cells than the header; put quotes around a value that holds a comma.")
    return Row(line, dict(zip(header, cells + [""] * len(header), strict=False)))


def read_table(path: Path, required: Sequence[str] = ("path",)) -> list[Row]:
    rows = parse_table(read_text(path), required)
    if rows is None:
        raise UotaError(f"{path} has no header row with the columns {', '.join(required)}; add one above the data.")
    return list(rows)


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Stream `rows` to `path`, which keeps its old content until the last row is on disk."""
    with atomic(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows([escape(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
