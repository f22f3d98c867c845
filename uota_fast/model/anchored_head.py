"""The default recipe's classifier."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uota_fast.model.head import CLIP_SCALE, HeadAdapter
from uota_fast.model.verdict import UNKNOWN, Verdict


class AnchoredHead(nn.Module):
    """A softmax over the classes and over background columns, which stand for the things that are none of them."""

    columns: Tensor

    def __init__(self, classes: int, backgrounds: int, dim: int) -> None:
        super().__init__()
        self.config = {"classes": classes, "backgrounds": backgrounds, "dim": dim}
        self.classes = classes
        self.adapter = HeadAdapter(dim)
        self.register_buffer("columns", torch.zeros(classes + backgrounds, dim))

    def probabilities(self, embeddings: Tensor) -> Tensor:
        """[N, classes]. What a row lacks of 1 is the probability of unknown."""
        logits = CLIP_SCALE * F.normalize(self.adapter(embeddings), dim=1) @ self.columns.T
        return logits.softmax(1)[:, : self.classes]

    def forward(self, embeddings: Tensor) -> Verdict:
        probabilities = self.probabilities(embeddings)
        peak, label = probabilities.max(1)
        known = probabilities.sum(1).clamp(max=1)
        rejected = known < 0.5
        return Verdict(torch.where(rejected, UNKNOWN, label), torch.where(rejected, 1 - known, peak), known)
