"""Image files to embeddings: streamed for prediction, or cached, resumable and sharded for training."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from uota_fast import progress, ranks
from uota_fast.data.decode import Unreadable
from uota_fast.data.embedding_cache import EmbeddingCache
from uota_fast.data.pixel_cache import PixelCache
from uota_fast.data.pixels import Pixels, in_parallel
from uota_fast.data.sources import Images
from uota_fast.errors import UotaError
from uota_fast.model.tower import Tower
from uota_fast.storage import cache_dir


class Embedded(NamedTuple):
    paths: list[str]
    embeddings: Tensor  # [len(paths), D] fp16, unit length
    skipped: dict[str, str]  # the reason for each path that gave no picture


def batch_size(tower: Tower) -> int:
    return 32 if tower.device.type == "cpu" else 128


def embed_pixels(tower: Tower, pixels: list[np.ndarray]) -> Tensor:
    """Rounded to fp16 as the cache stores them, so that training and prediction see the same numbers."""
    if not pixels:
        return torch.empty(0, tower.clip.dim, dtype=torch.float16)
    try:
        embeddings = tower.embed(torch.from_numpy(np.stack(pixels))).half()
    except torch.OutOfMemoryError:
        if len(pixels) == 1:
            raise
    else:
        if not embeddings.isfinite().all():
            raise UotaError(f"The model gave non-finite embeddings in {tower.precision}; try --precision fp32.")
        return embeddings
    half = len(pixels) // 2  # outside the handler, whose traceback holds the memory
    return torch.cat([embed_pixels(tower, pixels[:half]), embed_pixels(tower, pixels[half:])])


def stream_embeddings(pixels: Pixels, paths: Iterable[str], tower: Tower) -> Iterator[Embedded]:
    """A batch at a time. Batches hold a fixed number of readable images, so a resumed pass repeats them exactly."""
    size = batch_size(tower)
    batch: list[tuple[str, np.ndarray]] = []
    skipped: dict[str, str] = {}

    def flush() -> Embedded:
        return Embedded([path for path, _ in batch], embed_pixels(tower, [array for _, array in batch]), skipped)

    for path, result in in_parallel(pixels.read, paths, ahead=2 * size):
        if isinstance(result, Unreadable):
            skipped[path] = str(result)
        else:
            batch.append((path, result))
        if len(batch) == size:
            yield flush()
            batch, skipped = [], {}
    if batch or skipped:
        yield flush()


def embed_images(
    images: Images,
    tower: Tower,
    *,
    label: str = "Embedding",
    cache_file: Path | None = None,
    pixel_cache: PixelCache | None = None,
) -> Embedded:
    """Each rank takes a share, and all get the whole. A tower with adapters is cached only given a `cache_file`."""
    if cache_file is None and tower.adapters is None:
        cache_file = cache_dir() / "embeddings" / f"{tower.key}.sqlite"
    share = images.subset(images.paths[ranks.index() :: ranks.count()])
    shares = ranks.gather(_embed_share(Pixels(share, tower.clip.resize, pixel_cache), tower, label, cache_file))
    embeddings = shares[0][0]
    if len(shares) > 1:
        embeddings = np.empty((len(images), tower.clip.dim), np.float16)
        for rank, (part, _) in enumerate(shares):
            embeddings[rank :: len(shares)] = part
    skipped = {path: reason for _, reasons in shares for path, reason in reasons.items()}
    if not skipped:
        return Embedded(images.paths, torch.from_numpy(embeddings), {})
    rows = [row for row, path in enumerate(images.paths) if path not in skipped]
    in_order = {path: skipped[path] for path in images.paths if path in skipped}
    return Embedded([images.paths[row] for row in rows], torch.from_numpy(embeddings[rows]), in_order)


def _embed_share(
    pixels: Pixels, tower: Tower, label: str, cache_file: Path | None
) -> tuple[np.ndarray, dict[str, str]]:
    images = pixels.images
    embeddings = np.zeros((len(images), tower.clip.dim), np.float16)
    missing: dict[str, tuple[int, bytes]] = {}
    skipped: dict[str, str] = {}
    with ExitStack() as stack:
        cache = stack.enter_context(closing(EmbeddingCache(cache_file))) if cache_file else None
        for row, path in enumerate(images.paths):
            stamp = images.stamp(path)  # before reading, so that a file changed meanwhile is noticed next time
            if cache and (vector := cache.get(stamp)) is not None:
                embeddings[row] = vector
            else:
                missing[path] = row, stamp
        bar = stack.enter_context(progress.bar(label, len(images), "images", len(images) - len(missing)))
        for batch in stream_embeddings(pixels, missing, tower):
            vectors = batch.embeddings.numpy()
            embeddings[[missing[path][0] for path in batch.paths]] = vectors
            if cache:
                cache.put(zip((missing[path][1] for path in batch.paths), vectors, strict=True))
            skipped |= batch.skipped
            bar.update(len(batch.paths) + len(batch.skipped))
    return embeddings, skipped
