"""Class names as users type or save them."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from uota_fast.data.tables import read_text, split_rows
from uota_fast.errors import UotaError

UNKNOWN_LABEL = "unknown"
MAX_CLASSES = 100_000
MAX_NAME_LENGTH = 1000
_NAME_HEADERS = {"class", "classes", "class name", "class names", "classname", "name", "names", "label", "labels"}
_NAME_HEADERS |= {"category", "categories"}
_ALIAS_HEADERS = {"alias", "aliases", "description", "synonym", "synonyms", "other names"}
_NOT_A_NAME = re.compile(r"\s*(#(\s|$)|sep=.$|```)")
_FILE_SUFFIXES = {".txt", ".csv", ".tsv", ".names", ".xlsx", ".json"}


class Concept(NamedTuple):
    name: str  # as the user spelled it
    aliases: tuple[str, ...] = ()  # other names or descriptions


def fold(name: str) -> str:
    """The form in which names are compared: `Back_Pack` is `back pack`."""
    return " ".join(re.sub(r"[_-]", " ", unicodedata.normalize("NFKC", name)).casefold().split())


def read_classes(source: str | Path) -> list[Concept]:
    """The classes in a file, one a line, or in a comma-separated list. `|` comes before each alias."""
    if os.path.exists(source):  # noqa: PTH110 (Path.exists raises on a long list of names)
        concepts = _read_file(Path(source)) if not Path(source).is_dir() else _parse_list(str(source))
    elif isinstance(source, Path) or Path(source).suffix.lower() in _FILE_SUFFIXES:
        raise UotaError(f"The class file {source} does not exist; check its path.")
    else:
        concepts = _parse_list(source)
    check_classes(concepts)
    return concepts


def check_classes(concepts: Sequence[Concept]) -> None:
    if not concepts:
        raise UotaError("No class names were given; pass a file with a name a line, or a list such as cat,dog.")
    if len(concepts) > MAX_CLASSES:
        raise UotaError(f"{len(concepts):,} classes are past the limit of {MAX_CLASSES:,}; use fewer.")
    seen = set()
    for concept in concepts:
        name = fold(concept.name)
        if name == UNKNOWN_LABEL:
            raise UotaError(f"{concept.name!r} is the label of images that fit no class; remove it from the list.")
        if name in seen:
            raise UotaError(f"The name {concept.name!r} is given twice; remove one, or tell them apart.")
        if not name or max(map(len, (name, *concept.aliases))) > MAX_NAME_LENGTH:
            raise UotaError(f"The name {concept.name[:40]!r} must have 1 to {MAX_NAME_LENGTH} characters; reword it.")
        seen.add(name)


def parse_concept(cells: Sequence[str]) -> Concept:
    name, *aliases = [" ".join(name.split()) for cell in cells for name in cell.split("|") if name.strip()] or [""]
    return Concept(name, tuple(aliases))


def _concepts(rows: Sequence[Sequence[str]]) -> list[Concept]:
    return [concept for concept in map(parse_concept, rows) if concept.name]


def _parse_list(text: str) -> list[Concept]:
    if os.sep in text and "," not in text and (text.startswith((os.sep, ".", "~")) or Path(text).is_dir()):
        raise UotaError(f"{text} is not a class file; pass a file with a name a line, or a list such as cat,dog.")
    delimiter = "," if "," in text else ";"
    return _concepts([[cell] for _, cells in split_rows(text, delimiter) for cell in cells])


def _read_file(path: Path) -> list[Concept]:
    text = read_text(path)
    if text.lstrip().startswith(("[", "{")):
        raise UotaError(f"{path} looks like JSON; save the classes as plain text, a name a line.")
    lines = ["" if _NOT_A_NAME.match(line) else line.rstrip(",;\t ") for line in text.splitlines()]
    delimiter = max("|\t;,", key=lambda mark: sum(mark in line for line in lines))
    numbered = list(split_rows("\n".join(lines), delimiter))
    rows = [cells for _, cells in numbered]
    if len(rows) == 1 and delimiter != "|":  # the whole list on one line
        return _concepts([[cell] for cell in rows[0]])
    if (below_header := _below_header(rows)) is not None:
        return _concepts(below_header)
    if all(cells[0].isdigit() and any(cells[1:]) for cells in rows):
        return _concepts([cells[1:] for cells in rows])
    if delimiter != ",":
        return _concepts(rows)
    for line, cells in numbered:
        if sum(map(bool, cells)) > 1 and ", " not in lines[line - 1]:
            raise UotaError(
                f"Line {line} of {path} has several names; give each class its own line, with | before its aliases."
            )
    return _concepts([[", ".join(filter(None, cells))] for cells in rows])  # "Washington, D.C." is one name


def _below_header(rows: list[list[str]]) -> list[list[str]] | None:
    """The name and alias cells of a table that has a header."""
    for position, cells in enumerate(rows[:-1]):
        header = [fold(cell) for cell in cells]
        names = [column for column, title in enumerate(header) if title in _NAME_HEADERS]
        # Further down, a lone "label" or "name" is a class like any other.
        if names and (position == 0 or _ALIAS_HEADERS.intersection(header)):
            columns = names[-1:] + [column for column, title in enumerate(header) if title in _ALIAS_HEADERS]
            return [[row[column] for column in columns if column < len(row)] for row in rows[position + 1 :]]
    return None
