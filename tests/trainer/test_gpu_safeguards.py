"""The logic that guards a GPU run, driven on the CPU."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from uota_fast.adapt import backend_check
from uota_fast.adapt.blocks import fit_to_memory
from uota_fast.errors import UotaError
from uota_fast.model.embed import embed_pixels
from uota_fast.ops import UOTALoss


class SmallTower(torch.nn.Module):
    """Runs out of memory past `room` images, or past four times as many with checkpointing."""

    def __init__(self, room):
        super().__init__()
        self.room, self.checkpointing, self.device = room, False, torch.device("cpu")
        self.clip = SimpleNamespace(size=2, dim=1)
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, images):
        if len(images) > self.room * (4 if self.checkpointing else 1):
            raise torch.OutOfMemoryError
        return self.weight * images.flatten(1)[:, :1]

    def embed(self, images):
        return self(images).detach()


@pytest.mark.parametrize(("room", "batch", "checkpointing"), [(100, 32, False), (30, 32, True), (5, 8, True)])
def test_training_recomputes_before_it_shrinks_the_batch(room, batch, checkpointing):
    tower = SmallTower(room)
    assert (fit_to_memory(tower, 32), tower.checkpointing, tower.weight.grad) == (batch, checkpointing, None)


def test_a_model_that_never_fits_says_so():
    with pytest.raises(UotaError, match="does not fit"):
        fit_to_memory(SmallTower(0), 32)


def test_embedding_splits_a_batch_that_does_not_fit():
    pixels = [np.full((2, 2, 3), number, np.uint8) for number in range(11)]
    assert embed_pixels(SmallTower(2), pixels).flatten().tolist() == list(range(11))


def test_a_wrong_kernel_gives_way_to_the_reference(monkeypatch):
    class Wrong(UOTALoss):
        def forward(self, *args):
            return super().forward(*args) * (1 if self.backend == "reference" else 1.1)

    arguments = "auto", torch.device("cpu"), 16, torch.randn(5, 32, generator=torch.Generator().manual_seed(1))
    assert backend_check.checked_backend(*arguments) == "auto"
    monkeypatch.setattr(backend_check, "UOTALoss", Wrong)
    assert backend_check.checked_backend(*arguments) == "reference"
