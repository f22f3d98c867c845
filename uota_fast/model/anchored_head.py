"""The default recipe's classifier."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uota_fast.model.head import CLIP_SCALE, HeadAdapter
from uota_fast.model.verdict import UNKNOWN, Verdict

# Training on its own anchors makes the head too sure. This changes confidences, never labels.
SOFTENING = 3.0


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
        return self._logits(embeddings).softmax(1)[:, : self.classes]

    def forward(self, embeddings: Tensor) -> Verdict:
        logits = self._logits(embeddings)
        of_classes, of_backgrounds = logits[:, : self.classes], logits[:, self.classes :]
        known = logits.softmax(1)[:, : self.classes].sum(1).clamp(max=1)
        rejected = known < 0.5
        softened = (torch.cat([of_classes, of_backgrounds.logsumexp(1, keepdim=True)], 1) / SOFTENING).softmax(1)
        confidence = torch.where(rejected, softened[:, -1], softened[:, :-1].amax(1))
        return Verdict(torch.where(rejected, UNKNOWN, of_classes.argmax(1)), confidence, known)

    def _logits(self, embeddings: Tensor) -> Tensor:
        return CLIP_SCALE * F.normalize(self.adapter(embeddings), dim=1) @ self.columns.T
