"""Images laid out as a folder a label."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath

from uota_fast import progress
from uota_fast.data.decode import Unreadable
from uota_fast.data.find import IGNORE_MARKER, locate
from uota_fast.data.sources import Images
from uota_fast.errors import UotaError
from uota_fast.storage import atomic

_NAME_BYTES = 200


def lay_out(images: Images, labels: Mapping[str, str], out: Path, copy: bool) -> tuple[int, list[str]]:
    """Fill a new folder, or complete one that the same call began. Returns the number placed and the paths missing."""
    folders = _folder_names(labels.values())
    plan = hashlib.sha256(ascii((images.root, labels, copy)).encode()).hexdigest()
    if not any(locate(images.root, path)[0].exists() for path in labels):
        raise UotaError(f"None of the images is in {images.root}; say where they are with --images.")
    marker = out / IGNORE_MARKER  # also keeps the copies out of later runs, should `out` be inside the image folder
    if not (marker.is_file() and marker.read_text() == plan):
        if out.exists() and any(not entry.name.startswith(".") for entry in out.iterdir()):
            raise UotaError(f"{out} is not empty; choose a new --out, or remove that folder.")
        with atomic(marker) as temporary:
            temporary.write_text(plan)
    missing, taken = [], set[str]()
    with progress.bar("Sorting", len(labels), "images") as bar:
        for path, label in labels.items():
            target = out / _unused(f"{folders[label]}/{_inside(path)}", taken)
            try:
                _place(images, path, target, copy)
            except Unreadable:
                missing.append(path)
            bar.update()
    return len(labels) - len(missing), missing


def _place(images: Images, path: str, target: Path, copy: bool) -> None:
    if os.path.lexists(target):
        return
    file, member = locate(images.root, path)
    with images.open_bytes(path) as original:
        if copy or member is not None:  # nothing can link into a shard
            with atomic(target) as temporary, temporary.open("wb") as written:
                shutil.copyfileobj(original, written)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.symlink_to(file.absolute())


def _folder_names(labels: Iterable[str]) -> dict[str, str]:
    """A label is any text, so it is made safe as one folder name."""
    names, taken = {}, set[str]()
    for label in dict.fromkeys(labels):
        safe = re.sub(r'[\x00-\x1f/\\:*?"<>|]|^\.', "_", label).encode(errors="replace")[:_NAME_BYTES]
        names[label] = _unused(safe.decode(errors="ignore") or "_", taken)
    return names


def _inside(path: str) -> str:
    """The image's own subfolders are kept, without whatever would lead out of the label's folder."""
    return "/".join(part for part in PurePosixPath(path).parts if part not in ("/", "//", ".."))


def _unused(name: str, taken: set[str]) -> str:
    """Also on a disk that ignores letter case."""
    stem, suffix = os.path.splitext(name)  # noqa: PTH122 (keeps the folders)
    number = 1
    while name.casefold() in taken:
        number += 1
        name = f"{stem} ({number}){suffix}"
    taken.add(name.casefold())
    return name
