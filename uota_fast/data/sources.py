"""A collection of images, wherever they are kept."""

import hashlib
import os
import stat
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from uota_fast.data.decode import Unreadable, decode
from uota_fast.data.find import find, locate
from uota_fast.data.shards import SHARD_SUFFIX, members, read_member
from uota_fast.errors import UotaError


@dataclass(frozen=True)
class Images:
    root: Path
    paths: list[str]  # relative to root, with "/"; a shard's member is "shard.tar/name"
    source: Path | None = None  # the folder, list or shard that the user named

    def __len__(self) -> int:
        return len(self.paths)

    def subset(self, paths: Iterable[str]) -> "Images":
        return Images(self.root, list(paths), self.source)

    def open(self, path: str, size: int | None = None) -> Image.Image:
        """The upright RGB picture; perhaps reduced, where the `size` needed is given."""
        with self.open_bytes(path) as file:
            return decode(file, size)

    def open_bytes(self, path: str) -> IO[bytes]:
        try:
            file, member = locate(self.root, path)
            if member is not None:
                return read_member(file, member)
            status = file.stat()
            if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
                raise Unreadable("a folder that cannot be read as an image" if file.is_dir() else "not a regular file")
            if status.st_size == 0:
                raise Unreadable("empty file")
            if file.suffix.lower() == SHARD_SUFFIX:
                members(file)
            return file.open("rb")
        except OSError as error:
            raise Unreadable((error.strerror or str(error)).lower()) from error

    def stamp(self, path: str) -> bytes:
        """Names the file and its state, so it changes when the file does."""
        name = os.fsencode(os.path.join(self.root, path))  # noqa: PTH118 (called for a million files)
        try:
            status = locate(self.root, path)[0].stat()
        except OSError:
            return name
        return b"%s\0%d %d %d" % (name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def states(self) -> np.ndarray:
        """Each image's stamp, as one int64."""
        digests = b"".join(hashlib.blake2b(self.stamp(path), digest_size=8).digest() for path in self.paths)
        return np.frombuffer(digests, np.int64).copy()

    def match(self, text: str) -> str | None:
        """The path that `text` means, allowing for what Windows, macOS and spreadsheets do to paths."""
        if text in self._exact:
            return text
        loose = _loosen(text)
        return self._loose.get(loose) or self._loose.get(loose.removeprefix(_loosen(f"{self.root}/")))

    @cached_property
    def _exact(self) -> set[str]:
        return set(self.paths)

    @cached_property
    def _loose(self) -> dict[str, str | None]:
        index: dict[str, str | None] = {}
        for path in self.paths:
            key = _loosen(path)
            index[key] = None if key in index else path  # never guess between two
        return index


def _loosen(path: str) -> str:
    return unicodedata.normalize("NFC", path.strip()).replace("\\", "/").removeprefix("./").casefold()


def no_images(source: Path | str) -> UotaError:
    return UotaError(f"{source} holds no images; give a folder of JPEG, PNG, WebP, TIFF, BMP, GIF, AVIF or HEIC files.")


def none_readable(skipped: dict[str, str]) -> UotaError:
    path, reason = next(iter(skipped.items()))
    return UotaError(f"No image can be read ({path}: {reason}); check the files.")


def open_images(source: Path | str) -> Images:
    root, paths = find(Path(source))
    images = Images(root, list(paths), Path(source).absolute())
    if not images.paths:
        raise no_images(source)
    return images
