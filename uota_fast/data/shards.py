"""Random access to the members of WebDataset shards."""

import io
import tarfile
import threading
from functools import lru_cache
from pathlib import Path

from uota_fast.data.decode import IMAGE_NAME, Unreadable

SHARD_SUFFIX = ".tar"
_indexing = threading.Lock()  # otherwise every decoding thread indexes a new shard at once


def members(shard: Path) -> dict[str, tuple[int, int]]:
    """The offset and size of each image in the shard. A shard that is cut short gives those before the cut."""
    status = shard.stat()
    with _indexing:
        return _index(shard, status.st_size, status.st_mtime_ns)


@lru_cache(maxsize=256)
def _index(shard: Path, size: int, modified: int) -> dict[str, tuple[int, int]]:
    found = {}
    try:
        with tarfile.open(shard, "r:") as archive:
            for member in archive:
                if member.isfile() and IMAGE_NAME.search(member.name):
                    found[member.name.removeprefix("./").lstrip("/")] = (member.offset_data, member.size)
    except tarfile.TarError as error:
        if not found:
            raise Unreadable(f"not an uncompressed tar shard ({error})") from error
    return found


def read_member(shard: Path, name: str) -> io.BytesIO:
    if name not in (index := members(shard)):
        raise Unreadable("not in the shard")
    offset, size = index[name]
    with shard.open("rb") as file:
        file.seek(offset)
        return io.BytesIO(file.read(size))
