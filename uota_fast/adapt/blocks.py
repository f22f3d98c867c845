"""Training block adapters on augmented pixels."""

from contextlib import closing

import numpy as np
import torch
from torch import Tensor, nn

from uota_fast import progress, ranks
from uota_fast.adapt.checkpoint import Checkpoint, History
from uota_fast.adapt.loop import optimise
from uota_fast.adapt.objective import Objective, Sampler
from uota_fast.data.augment import NOISE, augment
from uota_fast.data.decode import Unreadable
from uota_fast.data.pixels import Pixels, in_parallel
from uota_fast.errors import UotaError
from uota_fast.model.tower import Tower

_BATCHES_AHEAD = 4


class AugmentedViews(nn.Module):
    def __init__(self, tower: Tower) -> None:
        super().__init__()
        self.tower = tower

    def forward(self, images: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
        """uint8 images [B, S, S, 3] and noise [B, 2, NOISE], to the features of two views."""
        views = augment(images.repeat(2, 1, 1, 1), noise.transpose(0, 1).flatten(0, 1), self.tower.clip.size)
        return self.tower(views).chunk(2)


class Feed:
    """Consecutive batches, decoded ahead of the step that needs them."""

    def __init__(self, pixels: Pixels, anchors: Tensor, sampler: Sampler, steps: int, pinned: bool) -> None:
        self.pixels, self.anchors, self.sampler, self.steps, self.pinned = pixels, anchors, sampler, steps, pinned
        self._first_step: int | None = None

    def __call__(self, step: int) -> tuple[Tensor, ...]:
        rows = self.sampler.rows(step)
        if self._first_step is None:
            self._first_step = step
            upcoming = (row for later in range(step, self.steps) for row in self.sampler.rows(later).tolist())
            self._decoded = in_parallel(self._read, upcoming, ahead=_BATCHES_AHEAD * len(rows))
        side = self.pixels.resize.size
        images = torch.empty(len(rows), side, side, 3, dtype=torch.uint8, pin_memory=self.pinned)
        np.stack([next(self._decoded)[1] for _ in range(len(rows))], out=images.numpy())
        batch = self.anchors[rows], images, self.sampler.noise(step, 2, NOISE)
        return tuple(tensor.pin_memory() if self.pinned else tensor for tensor in batch)

    def close(self) -> None:
        if self._first_step is not None:
            self._decoded.close()

    def _read(self, row: int) -> np.ndarray:
        """A file that has become unreadable since it was embedded gives way to another with the same anchor."""
        paths = self.pixels.images.paths
        if not isinstance(pixels := self.pixels.read(paths[row]), Unreadable):
            return pixels
        alike = (self.anchors == self.anchors[row]).nonzero().flatten()
        for other in alike.roll(-int((alike < row).sum()))[:100].tolist():
            if not isinstance(stand_in := self.pixels.read(paths[other]), Unreadable):
                return stand_in
        raise UotaError(f"{paths[row]} and others can no longer be read ({pixels}); restore them and run this again.")


def train_blocks(
    objective: Objective,
    tower: Tower,
    pixels: Pixels,
    anchors: Tensor,
    *,
    steps: int,
    batch_size: int,
    learning_rate: float,
    seed: int,
    checkpoint: Checkpoint,
) -> History:
    if tower.device.type == "cuda":
        per_rank = max(1, min(batch_size, len(anchors)) // ranks.count())
        batch_size = min(ranks.gather(fit_to_memory(tower, per_rank))) * ranks.count()
    sampler = Sampler(len(anchors), batch_size, seed)
    with closing(Feed(pixels, anchors, sampler, steps, pinned=tower.device.type == "cuda")) as feed:
        return optimise(
            objective.to(tower.device),
            feed,
            steps=steps,
            learning_rate=learning_rate,
            label="Training block adapters",
            checkpoint=checkpoint,
            graph=tower.engine == "fused",
        )


def fit_to_memory(tower: Tower, batch_size: int) -> int:
    """The batch size that fits. Recomputing activations comes first, as it leaves the result unchanged."""
    while not _fits(tower, batch_size):
        torch.cuda.empty_cache()
        if not tower.checkpointing:
            tower.checkpointing = True
            progress.notice("GPU memory is short: activations will be recomputed.")
        elif batch_size > 2:
            batch_size //= 2
            progress.notice(f"GPU memory is short: the batch size is now {batch_size}.")
        else:
            raise UotaError("The model does not fit this GPU; use --adapter head, or a smaller --model.")
    return batch_size


def _fits(tower: Tower, batch_size: int) -> bool:
    views = 2 * batch_size + max(1, batch_size // 4)  # headroom for the optimiser and for fragmentation
    try:
        tower(torch.rand(views, 3, tower.clip.size, tower.clip.size, device=tower.device)).sum().backward()
    except torch.OutOfMemoryError:
        return False
    finally:
        tower.zero_grad(set_to_none=True)
    return True
