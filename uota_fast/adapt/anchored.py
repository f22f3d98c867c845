"""The default recipe on embeddings: describe the classes, discover anchors, train the head, name the unknowns."""

from collections.abc import Iterable

import torch
from torch import Tensor

from uota_fast.adapt.batches import HeadBatches
from uota_fast.adapt.discovery import Discovery, discover
from uota_fast.adapt.loop import History, optimise
from uota_fast.adapt.naming import name_images
from uota_fast.adapt.objective import CleanViews, Objective
from uota_fast.adapt.sample import take_sample
from uota_fast.adapt.texts import Texts, describe
from uota_fast.model.anchored_head import AnchoredHead
from uota_fast.ops import UOTALoss
from uota_fast.settings import SCHEDULES

__all__ = ["Discovery", "Texts", "describe", "discover", "fit_head", "name_images", "take_sample"]

STEPS, BATCH_SIZE, LEARNING_RATE = SCHEDULES["anchored", "head"]
COLUMN_LENGTH = 1.25  # in the stored head; it sets how sure the head is, and this fits how often it is right


def fit_head(
    embeddings: Tensor,
    texts: Texts,
    discovery: Discovery,
    *,
    seed: int,
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    omega: float = 1.0,
    delta_out: float = 0.5,
    terms: Iterable[str] = ("in", "out", "contrast"),
    backend: str = "auto",
    device: str | torch.device = "cpu",
) -> tuple[AnchoredHead, History]:
    """Train the head adapter against the discovery's columns, with the UOTA objective."""
    columns = discovery.columns
    batches = HeadBatches(embeddings, texts, discovery, batch_size or BATCH_SIZE, seed)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        head = AnchoredHead(texts.classes, len(columns) - texts.classes, columns.shape[1])
    head.columns.copy_(COLUMN_LENGTH * columns)
    head.adapter.mean.copy_(batches.mean)
    criterion = UOTALoss(
        len(columns), len(embeddings), delta_out=delta_out, omega=omega, beta=0.9, terms=terms, backend=backend
    )
    history = optimise(
        Objective(CleanViews(head.adapter), criterion, columns).to(device),
        batches,
        steps=STEPS if steps is None else steps,
        learning_rate=learning_rate or LEARNING_RATE,
        label="Training the head",
    )
    return head.cpu().eval(), history
