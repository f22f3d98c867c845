"""Count the tensors alive in a fused step, without a GPU: python -m bench.model.memory

The engine runs on meta tensors with its launches left out. Library workspaces and the optimiser are not counted.
"""

import weakref
from types import SimpleNamespace
from typing import Any

import open_clip
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench.model.measure import row, table
from uota_fast.model.adapters import make_adapters
from uota_fast.model.fused.engine import FusedEngine


class Tally(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.alive: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.peak = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        storages = (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        self.alive.update(storage for storage in storages if storage.device.type == "meta")
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return result


def peak_gib(clip: Any, fp8: bool, checkpointing: bool) -> float:
    with Tally() as tally:
        adapters = make_adapters(clip.model.visual, 224).to("meta")
        engine = FusedEngine(clip, adapters, torch.device("meta"), torch.bfloat16, fp8)
        engine(pixels := torch.empty(64, 3, 224, 224, device="meta"), checkpointing).sum().backward()
        del pixels
    return tally.peak / 2**30


if __name__ == "__main__":
    triton.JITFunction.run = lambda *args, **kwargs: None
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: SimpleNamespace(arch=90)))
    table("Peak GiB of tensors, 64 views", "model", "bf16", "fp8", "bf16, recomputing")
    for name in ("ViT-L-14", "ViT-B-16", "ViT-B-32"):
        model = open_clip.CLIP(**open_clip.get_model_config(name)).requires_grad_(False)
        clip = SimpleNamespace(model=model, mean=(0.5,) * 3, std=(0.3,) * 3)
        row(name, peak_gib(clip, False, False), peak_gib(clip, True, False), peak_gib(clip, False, True))
