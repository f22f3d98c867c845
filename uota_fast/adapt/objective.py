"""The UOTA objective over trainable views, and the order in which images are drawn."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from uota_fast import ranks
from uota_fast.model.head import CLIP_SCALE
from uota_fast.ops import UOTALoss

CONTRAST_TEMPERATURE = 0.01


class Objective(nn.Module):
    """`views(*inputs)` gives the two views' features. The anchors are the batch's first tensor."""

    text: Tensor

    def __init__(self, views: nn.Module, criterion: UOTALoss, text: Tensor, learn_temperatures: bool = False) -> None:
        super().__init__()
        self.views = views
        self.criterion = criterion
        self.register_buffer("text", text, persistent=False)
        logs = torch.tensor([math.log(CLIP_SCALE), math.log(CONTRAST_TEMPERATURE)])
        self.log_temperatures = nn.Parameter(logs) if learn_temperatures else None

    def temperatures(self) -> tuple[Tensor, Tensor] | tuple[float, float]:
        """The logit scale and NT-Xent's temperature."""
        if self.log_temperatures is None:
            return CLIP_SCALE, CONTRAST_TEMPERATURE
        scale, temperature = self.log_temperatures.exp()
        return scale, temperature

    def forward(self, anchors: Tensor, *inputs: Tensor) -> dict[str, Tensor]:
        view1, view2 = self.views(*inputs)
        scale, temperature = self.temperatures()
        loss = self.criterion(view1, view2, self.text, scale, anchors, temperature)
        values = {
            "loss": loss,
            **dict(zip(("loss_in", "loss_out", "loss_contrast"), self.criterion.parts, strict=True)),
        }
        values["threshold_in"] = self.criterion.threshold_in.mean()
        values["threshold_out"] = self.criterion.threshold_out.mean()
        if isinstance(scale, Tensor) and isinstance(temperature, Tensor):
            values |= {"scale": scale.detach(), "temperature": temperature.detach()}
        return values


class CleanViews(nn.Module):
    """Both views are the adapted, cached embedding."""

    def __init__(self, adapter: nn.Module) -> None:
        super().__init__()
        self.adapter = adapter

    def forward(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        adapted = self.adapter(embeddings.float())
        return adapted, adapted


class Sampler:
    """Shuffled epochs of whole batches. Ranks split each batch, so their number does not change what is drawn."""

    def __init__(self, size: int, batch_size: int, seed: int) -> None:
        self.size, self.seed = size, seed
        per_rank = max(1, min(batch_size, size) // ranks.count())
        self.batch_size = per_rank * ranks.count()
        self.share = slice(ranks.index() * per_rank, (ranks.index() + 1) * per_rank)

    def rows(self, step: int) -> Tensor:
        epoch, batch = divmod(step, max(1, self.size // self.batch_size))
        positions = torch.arange(batch * self.batch_size, (batch + 1) * self.batch_size) % self.size
        return _shuffled(self.size, self.seed, epoch)[positions[self.share]]

    def noise(self, step: int, *shape: int) -> Tensor:
        """Uniform numbers for each of this rank's rows."""
        numbers = np.random.default_rng([self.seed, step, 1]).random((self.batch_size, *shape), np.float32)
        return torch.from_numpy(numbers[self.share])


@lru_cache(maxsize=4)
def _shuffled(size: int, seed: int, epoch: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng([seed, epoch]).permutation(size))
