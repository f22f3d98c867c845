"""The default recipe on embeddings: describe the classes, discover anchors, train the head, name the unknowns."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from uota_fast.adapt.discovery import Discovery, discover
from uota_fast.adapt.loop import History, optimise
from uota_fast.adapt.naming import name_images
from uota_fast.adapt.objective import CleanViews, Objective
from uota_fast.adapt.texts import Texts, describe
from uota_fast.model.anchored_head import AnchoredHead
from uota_fast.ops import ANCHOR_FREE, ANCHOR_UNKNOWN, UOTALoss

__all__ = ["Discovery", "Texts", "describe", "discover", "fit_head", "name_images"]

H = dict(steps=400, batch=64, lr=1e-3, noise=0.0, power=0.5, free=1.0, omega=1.0, imag=0, reach=0.5)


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
    columns = discovery.columns
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        head = AnchoredHead(texts.classes, len(columns) - texts.classes, columns.shape[1])
    head.columns.copy_(columns)
    head.adapter.mean.copy_(sum(chunk.float().sum(0) for chunk in embeddings.split(4096)) / len(embeddings))
    criterion = UOTALoss(
        len(columns), len(embeddings), delta_out=delta_out, omega=omega * H["omega"], beta=0.9, terms=terms, backend=backend
    )
    anchors = discovery.anchors.masked_fill(discovery.anchors == ANCHOR_UNKNOWN, len(columns) - 1)
    _, group, sizes = anchors.unique(return_inverse=True, return_counts=True)
    weights = sizes[group].double() ** -H["power"] * torch.where(anchors == ANCHOR_FREE, H["free"], 1)
    cumulative = (weights / weights.sum()).cumsum(0)
    mean = head.adapter.mean.clone()
    nouns = texts.nouns.embeddings
    foreign = torch.ones(len(nouns), dtype=torch.bool)
    foreign[[row for family in texts.families for row in family]] = False
    directions = F.normalize(nouns[foreign & (texts.nouns.rarity == 0)] - nouns.mean(0), dim=1)
    directions = directions[(directions @ F.normalize(columns[: texts.classes] - nouns.mean(0), dim=1).T).amax(1) < 0.3]

    def batch_at(step: int) -> tuple[Tensor, Tensor]:
        random = np.random.default_rng([seed, step])
        rows = torch.searchsorted(cumulative, torch.from_numpy(random.random(batch_size or H["batch"]))).clamp_max(len(anchors) - 1)
        batch, labels = embeddings[rows].float(), anchors[rows]
        if H["noise"]:
            others = embeddings[torch.from_numpy(random.integers(len(anchors), size=(2, len(rows))))].float()
            batch = F.normalize(batch + H["noise"] * (others[0] - others[1]), dim=1)
        if H["imag"]:
            picked = directions[torch.from_numpy(random.integers(len(directions), size=(2, H["imag"])))].sum(0)
            batch = torch.cat([batch, F.normalize(mean + H["reach"] * picked, dim=1)])
            labels = F.pad(labels, (0, H["imag"]), value=len(columns) - 1)
        return labels, batch

    history = optimise(
        Objective(CleanViews(head.adapter), criterion, columns).to(device),
        batch_at,
        steps=H["steps"] if steps is None else steps,
        learning_rate=learning_rate or H["lr"],
        label="Training the head",
    )
    return head.cpu().eval(), history
