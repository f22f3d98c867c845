"""Which files a folder, a list or a shard holds."""

import os
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from uota_fast.data.decode import IMAGE_NAME, Unreadable, is_image
from uota_fast.data.shards import SHARD_SUFFIX, members
from uota_fast.data.tables import lines_of, parse_table, read_text, split_line
from uota_fast.errors import UotaError

IGNORE_MARKER = ".uota-ignore"  # a subfolder that holds this file is passed over
PATH_COLUMNS = ("path", "file", "filename", "file_name", "filepath", "file_path", "image", "image_path")
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "system volume information"}
_NUMBERED_LINE = re.compile(r"(.*\.\w+)\s+(-?\d+)")


def find(source: Path) -> tuple[Path, Iterator[str]]:
    """The folder that paths are relative to, and the paths, lazily and in a fixed order."""
    source = Path(os.path.abspath(source))  # noqa: PTH100 (resolving links would rename a linked file)
    if source.is_dir():
        return source, _walk(source)
    if not source.is_file():
        raise UotaError(f"{source} does not exist; give a folder of images, a list of paths or a .tar shard.")
    if source.name.lower().endswith((".tar.gz", ".tgz", ".zip")):
        raise UotaError(f"{source} is compressed; unpack it to a folder or a plain .tar first.")
    if _is_shard(source.name) or _looks_like_image(source):
        return source.parent, _expand(source.parent, source.name)
    root, entries = read_list(source)
    return root, (found for path, _ in entries for found in _expand(root, path))


def read_list(source: Path, also_in: Path | None = None) -> tuple[Path, Iterator[tuple[str, dict[str, str]]]]:
    """The root and the paths of a list or CSV, each with its row's cells. A line `path 7` has the cell `index`."""
    text = read_text(source)
    first = [path for path, _ in islice(_entries(text), 1000)]
    for root in filter(None, (source.parent, also_in, Path.cwd(), source.parent.parent)):
        if not first or any(os.path.exists(locate(root, path)[0]) for path in first):  # noqa: PTH110 (long lines)
            return root, _entries(text)
    raise UotaError(
        f"The paths in {source}, such as {first[0][:80]!r}, lead to no file; "
        "make them absolute or relative to that list's folder."
    )


def _entries(text: str) -> Iterator[tuple[str, dict[str, str]]]:
    rows = (_parse_line(line.strip()) for line in lines_of(text) if not line.startswith("# "))
    for column in PATH_COLUMNS:
        if (table := parse_table(text, [column])) is not None:
            rows = ((row.cells[column], row.cells) for row in table)
            break
    seen = {""}
    for written, cells in rows:
        if (path := written.replace("\\", "/").removeprefix("./")) not in seen:
            seen.add(path)
            yield path, cells


def locate(root: Path, path: str) -> tuple[Path, str | None]:
    """The file on disk that holds `path`, and the member's name if that file is a shard."""
    for match in re.finditer(r"\.tar/", path, re.IGNORECASE):
        if (shard := root / path[: match.end() - 1]).is_file():
            return shard, path[match.end() :]
    return root / path, None


def _parse_line(line: str) -> tuple[str, dict[str, str]]:
    if match := _NUMBERED_LINE.fullmatch(line):
        return match[1], {"index": match[2]}
    if not IMAGE_NAME.search(line):  # a CSV with no header, or a quoted path
        for delimiter in ",;\t":
            if (cells := split_line(line, delimiter)) and IMAGE_NAME.search(cells[0]):
                return cells[0], {"label": cells[1]} if len(cells) > 1 else {}
    return line.strip(",;"), {}


def _is_shard(name: str) -> bool:
    return name.lower().endswith(SHARD_SUFFIX)


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def _looks_like_image(file: Path) -> bool:
    """By name, so that a damaged image is reported, or else by content, so that a misnamed one is found."""
    if IMAGE_NAME.search(file.name):
        return True
    if not (file.is_file() and os.access(file, os.R_OK)):
        return False
    with file.open("rb") as opened:
        return is_image(opened)


def _expand(root: Path, path: str) -> Iterator[str]:
    if not _is_shard(path):
        yield path
        return
    try:
        names = members(root / path)
    except (OSError, Unreadable):
        yield path  # reading it then gives the reason
        return
    for name in names:
        if not any(map(_is_clutter, name.split("/"))):
            yield f"{path}/{name}"


def _walk(root: Path) -> Iterator[str]:
    """Linked folders come last, so that a folder that can be reached twice is listed once, under its own name."""
    visited = set(root.resolve().parents)
    linked = deque([""])

    def visit(prefix: str) -> Iterator[str]:
        folder = root / prefix
        if (real := folder.resolve()) in visited:
            return
        visited.add(real)
        try:
            names = sorted(os.listdir(folder))  # noqa: PTH208 (names take a fraction of the memory of paths)
        except OSError:
            yield prefix.rstrip("/")  # reading it then gives the reason
            return
        if prefix and IGNORE_MARKER in names:
            return
        for name in names:
            if _is_clutter(name):
                continue
            if os.path.isdir(entry := f"{folder}/{name}"):  # noqa: PTH112 (several times faster)
                if Path(entry).is_symlink():
                    linked.append(f"{prefix}{name}/")
                else:
                    yield from visit(f"{prefix}{name}/")
            elif IMAGE_NAME.search(name) or _is_shard(name) or _looks_like_image(Path(entry)):
                yield from _expand(root, prefix + name)

    while linked:
        yield from visit(linked.popleft())
