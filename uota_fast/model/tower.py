"""CLIP's frozen image tower, with or without adapters, on the engine that suits the device."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uota_fast.errors import UotaError
from uota_fast.model.adapters import make_adapters
from uota_fast.model.fused.support import obstacle
from uota_fast.model.int8.runtime import GRAPH_VERSION, Int8Embedder, frozen_embedder, int8_graph
from uota_fast.model.plain import PlainEngine

if TYPE_CHECKING:
    from uota_fast.model.clip import Clip

ENGINES = ("auto", "plain", "fused")
PRECISIONS = ("auto", "fp32", "bf16", "fp8", "int8")
# Set this once the fused engine has passed its tests and benchmarks on a GPU (docs/speed.md has the command).
FUSED_BY_DEFAULT = False
# And this once that command has also measured fp8 within 0.5 HOS of bf16.
FP8_BY_DEFAULT = False


class Tower(nn.Module):
    """Its parameters, and so its state_dict, are the adapters alone.

    int8 applies to `embed` on the CPU; `forward`, which needs gradients, then runs in fp32.
    """

    def __init__(
        self,
        clip: Clip,
        *,
        adapters: bool = False,
        device: str | torch.device = "cpu",
        engine: str = "auto",
        precision: str = "auto",
    ) -> None:
        super().__init__()
        for kind, choice, choices in (("engine", engine, ENGINES), ("precision", precision, PRECISIONS)):
            if choice not in choices:
                raise UotaError(f"There is no {kind} called {choice!r}; choose from {', '.join(choices)}.")
        self.clip = clip
        self.device = torch.device(device)
        self.checkpointing = False
        self.engine = _choose_engine(clip, self.device, engine, precision)
        self._asked_precision = precision
        self._adapted_int8: tuple[Tensor, Int8Embedder] | None = None
        self.adapters = make_adapters(clip.model.visual, clip.size).to(self.device) if adapters else None
        if precision == "int8" and (self.device.type != "cpu" or self._frozen_int8 is None):
            raise UotaError("int8 needs the CPU and a CLIP ViT that stays accurate in 8 bits; use --precision auto.")

    @cached_property
    def precision(self) -> str:
        if self._asked_precision != "auto":
            return self._asked_precision
        if self.device.type == "cpu":
            return "fp32" if self._frozen_int8 is None else "int8"
        if FP8_BY_DEFAULT and self.engine == "fused" and obstacle(self.clip, self.device, "fp8") is None:
            return "fp8"
        return "bf16" if _has_bf16(self.device) else "fp32"

    @property
    def key(self) -> str:
        """Names the embeddings of a tower without adapters, for caches."""
        return f"{self.clip.key}-{self.engine}-{self.precision}" + f"v{GRAPH_VERSION}" * (self.precision == "int8")

    def forward(self, pixels: Tensor) -> Tensor:
        """Unnormalised fp32 features [B, D] of pixels [B, 3, S, S] in 0..1."""
        return self._features(pixels, self.checkpointing)

    @torch.no_grad()
    def embed(self, images: Tensor) -> Tensor:
        """Unit fp32 embeddings [B, D] of uint8 images [B, S, S, 3], both on the CPU."""
        if self.precision == "int8":
            return self._int8()(images)
        return _embed(self, images.to(self.device))

    # Engines are made on first use, so that a cached int8 graph needs no torch model. A cached property is not
    # registered as a submodule either, which keeps the frozen weights out of checkpoints and DDP.
    @cached_property
    def _features(self) -> Callable[[Tensor, bool], Tensor]:
        with torch.inference_mode(False):
            if self.engine == "fused":
                from uota_fast.model.fused.engine import FusedEngine

                return FusedEngine(self.clip, self.adapters, self.device, torch.bfloat16, fp8=self.precision == "fp8")
            precision = self._asked_precision if self.device.type == "cpu" else self.precision
            dtype = torch.bfloat16 if precision == "bf16" else torch.float32
            return PlainEngine(self.clip, self.adapters, self.device, dtype)

    @cached_property
    def _frozen_int8(self) -> Int8Embedder | None:
        with torch.no_grad():
            return frozen_embedder(self.clip, lambda images: _embed(PlainEngine(self.clip), images))

    def _int8(self) -> Int8Embedder:
        if self.adapters is None:
            assert self._frozen_int8 is not None
            return self._frozen_int8
        weights = nn.utils.parameters_to_vector(self.adapters.parameters())
        if self._adapted_int8 is None or not torch.equal(weights, self._adapted_int8[0]):
            self._adapted_int8 = weights, Int8Embedder(int8_graph(self.clip, self.adapters).SerializeToString())
        return self._adapted_int8[1]


def _embed(features: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    return F.normalize(features(images.permute(0, 3, 1, 2) / 255), dim=-1).cpu()


def _has_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def _choose_engine(clip: Clip, device: torch.device, engine: str, precision: str) -> str:
    if engine == "plain" and precision == "fp8":
        raise UotaError("fp8 needs the fused engine; leave out --engine plain.")
    required = engine == "fused" or precision == "fp8"
    if not required and not (engine == "auto" and FUSED_BY_DEFAULT and _has_bf16(device)):
        return "plain"
    reason = obstacle(clip, device, precision)
    if reason and required:
        raise UotaError(f"The fused engine {reason}; leave out --engine and --precision.")
    return "plain" if reason else "fused"
