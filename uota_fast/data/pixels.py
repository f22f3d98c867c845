"""Model-sized pixels, decoded in parallel and in order."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from uota_fast.data.decode import Resize, Unreadable
from uota_fast.data.pixel_cache import PixelCache
from uota_fast.data.sources import Images

Item = TypeVar("Item")
Made = TypeVar("Made")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
DECODERS = min(16, _CORES)


@dataclass(frozen=True)
class Pixels:
    images: Images
    resize: Resize
    cache: PixelCache | None = None

    def read(self, path: str) -> np.ndarray | Unreadable:
        """uint8 [size, size, 3], or why there are none."""
        stamp = self.images.stamp(path) if self.cache else b""
        if self.cache and (cached := self.cache.get(stamp)) is not None:
            return cached
        try:
            pixels = self.resize(self.images.open(path, self.resize.size))
        except Unreadable as reason:
            return Unreadable(str(reason))  # without the traceback, which holds the image
        if self.cache:
            self.cache.put(stamp, pixels)
        return pixels


def in_parallel(
    work: Callable[[Item], Made], items: Iterable[Item], ahead: int
) -> Generator[tuple[Item, Made], None, None]:
    """Each item with its result, in order, with at most `ahead` results held. Pillow works outside the GIL."""
    pool = ThreadPoolExecutor(DECODERS)
    pending: deque[tuple[Item, Future[Made]]] = deque()
    try:
        for item in items:
            pending.append((item, pool.submit(work, item)))
            if len(pending) > ahead:
                item, made = pending.popleft()
                yield item, made.result()
        for item, made in pending:
            yield item, made.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
