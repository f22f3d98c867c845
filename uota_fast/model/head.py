"""The adapter on cached embeddings, and the paper's decision rule."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uota_fast.model.verdict import UNKNOWN, Verdict

CLIP_SCALE = 100.0


class HeadAdapter(nn.Module):
    """`z + MLP(√D·(z - mean)) / √D` on unit embeddings. It starts as the identity; set `mean` before training."""

    mean: Tensor

    def __init__(self, dim: int, hidden: int = 256) -> None:
        super().__init__()
        self.gain = dim**0.5  # brings a unit vector's entries to about 1
        self.register_buffer("mean", torch.zeros(dim))
        self.down = nn.Linear(dim, hidden)
        self.up = nn.Linear(hidden, dim)
        nn.init.zeros_(self.up.weight)
        nn.init.zeros_(self.up.bias)

    def forward(self, embeddings: Tensor) -> Tensor:
        return embeddings + self.up(F.gelu(self.down(self.gain * (embeddings - self.mean)))) / self.gain


class ThresholdHead(nn.Module):
    """The softmax over class texts, and "unknown" where its peak is below `delta_ood`."""

    text: Tensor
    scale: Tensor

    def __init__(self, classes: int, dim: int, adapter: bool = False, delta_ood: float = 0.6) -> None:
        super().__init__()
        self.config = {"classes": classes, "dim": dim, "adapter": adapter, "delta_ood": delta_ood}
        self.delta_ood = delta_ood
        self.adapter = HeadAdapter(dim) if adapter else nn.Identity()
        self.register_buffer("text", torch.zeros(classes, dim))
        self.register_buffer("scale", torch.tensor(CLIP_SCALE))

    def probabilities(self, embeddings: Tensor) -> Tensor:
        return (self.scale * F.normalize(self.adapter(embeddings), dim=1) @ self.text.T).softmax(1)

    def forward(self, embeddings: Tensor) -> Verdict:
        peak, label = self.probabilities(embeddings).max(1)
        rejected = peak < self.delta_ood
        return Verdict(torch.where(rejected, UNKNOWN, label), torch.where(rejected, 1 - peak, peak), peak)
