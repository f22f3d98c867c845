"""Small pictures for self-contained pages."""

import base64
import io
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from uota_fast.data.decode import Unreadable
from uota_fast.data.sources import Images

# A crossed grey square.
MISSING = "data:image/svg+xml;base64," + base64.b64encode(
    b'<svg xmlns="http://www.w3.org/2000/svg" width="96" height="96"><rect width="96" height="96" fill="#8883"/>'
    b'<path d="M36 36l24 24m0-24L36 60" stroke="#888" stroke-width="3"/></svg>'
).decode("ascii")


def thumbnail(images: Images, path: str, size: int) -> str:
    """A data URI of the image, at most `size` pixels a side; MISSING if it can no longer be read."""
    try:
        image = images.open(path, size)
    except Unreadable:
        return MISSING
    image.thumbnail((size, size))
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=75)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode("ascii")


def thumbnails(images: Images, paths: Iterable[str], size: int) -> dict[str, str]:
    """`thumbnail` for many paths, in parallel."""
    paths = list(dict.fromkeys(paths))
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(paths, pool.map(lambda path: thumbnail(images, path, size), paths), strict=True))
