"""The trainer's step rate from JPEG files against synthetic data: python -m bench.model.feed IMAGES"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import torch
from torch import Tensor

from bench.model.measure import against, row, synchronise, table
from bench.model.step import IMAGES, make_batch, make_objective
from uota_fast.adapt.blocks import AugmentedViews, Feed
from uota_fast.adapt.loop import optimise
from uota_fast.adapt.objective import Sampler
from uota_fast.data.pixel_cache import PixelCache
from uota_fast.data.pixels import Pixels, in_parallel
from uota_fast.data.sources import open_images
from uota_fast.model.clip import load_clip
from uota_fast.model.device import choose_device
from uota_fast.model.tower import Tower
from uota_fast.ops import ANCHOR_FREE

TARGET = 0.95
WARM_UP = 10


def steps_per_second(tower: Tower, batch_at: Callable[[int], tuple[Tensor, ...]], steps: int) -> float:
    started = []

    def timed_batch_at(step: int) -> tuple[Tensor, ...]:
        if step == WARM_UP:
            synchronise()
            started.append(time.perf_counter())
        return batch_at(step)

    objective = make_objective(AugmentedViews(tower), tower.clip, tower.device)
    optimise(objective, timed_batch_at, steps=steps, learning_rate=1e-5, graph=tower.engine == "fused")
    return (steps - WARM_UP) / (time.perf_counter() - started[0])


def compare(folder: Path, tower: Tower, steps: int) -> None:
    images, resize = open_images(folder), tower.clip.resize
    table(f"{tower.clip.name}, {tower.engine} engine", "data", "steps a second", "share of synthetic", "target")
    batch = tuple(tensor.to(tower.device) for tensor in make_batch(tower.clip))
    row("synthetic", synthetic := steps_per_second(tower, lambda step: batch, steps), 1.0, "")
    with closing(PixelCache(images, resize, 2**35)) as cache:
        cached = Pixels(images, resize, cache)
        for _ in in_parallel(cached.read, images.paths, ahead=64):  # as the trainer's embedding pass does
            pass
        for name, pixels in [("files, through the cache", cached), ("files, past its cap", Pixels(images, resize))]:
            anchors, sampler = torch.full((len(images),), ANCHOR_FREE), Sampler(len(images), IMAGES, seed=0)
            with closing(Feed(pixels, anchors, sampler, steps, pinned=tower.device.type == "cuda")) as feed:
                rate = steps_per_second(tower, feed, steps)
            row(name, rate, rate / synthetic, against(TARGET, rate / synthetic))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--model", default="ViT-L-14")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--steps", type=int, default=210)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["UOTA_CACHE"] = scratch
        options = {"device": choose_device(), "engine": arguments.engine, "precision": arguments.precision}
        compare(arguments.images, Tower(load_clip(arguments.model), adapters=True, **options), arguments.steps)
