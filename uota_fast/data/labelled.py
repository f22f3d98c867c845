"""Images with their true labels, for scoring and for AUAN's source domain."""

import os
from collections import defaultdict
from pathlib import Path, PurePosixPath

from uota_fast.data.find import read_list
from uota_fast.data.sources import Images, no_images, open_images
from uota_fast.errors import UotaError

_LABEL_COLUMNS = ("label", "class", "category")


def open_labelled(source: Path | str, also_in: Path | None = None) -> tuple[Images, dict[str, str]]:
    """From a folder with a subfolder a class, a CSV of `path,label`, or a list of `class/file.jpg 7` lines.

    `also_in` is another folder that a list's paths may be relative to.
    """
    source = Path(source)
    if not source.is_file():
        images = open_images(source)
        labels = _by_folder(images.paths)
    else:
        root, rows = read_list(source.absolute(), also_in)
        if not (entries := dict(rows)):
            raise no_images(source)
        images = Images(root, list(entries), source.absolute())
        if any(column in cells for cells in entries.values() for column in _LABEL_COLUMNS):
            named = {path: next(filter(None, map(row.get, _LABEL_COLUMNS)), "") for path, row in entries.items()}
            labels = {path: label for path, label in named.items() if label}
        else:
            labels = _by_index(entries)
    if not labels:
        raise UotaError(f"{source} gives no labels; put each class in a subfolder, or use a CSV of path,label.")
    return images.subset(labels), labels


def _by_folder(paths: list[str]) -> dict[str, str]:
    """The class is the first folder, below any such as `images/` that holds everything."""
    folders = {path: PurePosixPath(path).parent.parts for path in paths if "/" in path}
    shared = len(os.path.commonprefix(list(folders.values())))  # noqa: RUF071 (compares whole parts)
    depth = min(shared, min(map(len, folders.values()), default=1) - 1)
    return {path: parts[depth] for path, parts in folders.items()}


def _by_index(entries: dict[str, dict[str, str]]) -> dict[str, str]:
    """Each image's own folder names its class; the numbers do where the folders do not tell the classes apart."""
    folders = {path: PurePosixPath(path).parent.name for path in entries}
    numbers = defaultdict(set)
    for path, cells in entries.items():
        numbers[folders[path]].add(cells.get("index"))
    if all(len(found) == 1 for found in numbers.values()):
        return {path: folder for path, folder in folders.items() if folder}
    return {path: cells["index"] for path, cells in entries.items() if "index" in cells}
