"""Residual bottleneck adapters, and where they go in an open_clip image tower."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from uota_fast.errors import UotaError

BOTTLENECK = 64
# open_clip's ViTs, timm's ViTs and staged networks, and CLIP's ResNets.
_BLOCK_NAME = re.compile(r"(.*\.)?(resblocks|blocks|layer\d)\.\d+")


class BlockAdapter(nn.Module):
    """`x + up(gelu(down(x)))` along the channel axis. It starts as the identity."""

    def __init__(self, width: int, channel_axis: int = -1) -> None:
        super().__init__()
        self.channel_axis = channel_axis
        self.down = nn.Linear(width, BOTTLENECK)
        self.up = nn.Linear(BOTTLENECK, width)
        nn.init.zeros_(self.up.weight)
        nn.init.zeros_(self.up.bias)

    def forward(self, x: Tensor) -> Tensor:
        change = self.up(F.gelu(self.down(x.movedim(self.channel_axis, -1))))
        return x + change.movedim(-1, self.channel_axis)


class AdaptedBlock(nn.Module):
    """Stands in for a frozen block, so that the tower's own forward runs the adapter."""

    def __init__(self, block: nn.Module, adapter: nn.Module) -> None:
        super().__init__()
        self.block = block
        self.adapter = adapter
        self.checkpointing = False

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.checkpointing and torch.is_grad_enabled():
            return checkpoint(self._run, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
        return self._run(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.adapter(self.block(*args, **kwargs))


def block_names(visual: nn.Module) -> list[str]:
    """The tower's outermost repeated blocks, in the order in which they are declared."""
    names: list[str] = []
    for name, _ in visual.named_modules():
        if _BLOCK_NAME.fullmatch(name) and not (names and name.startswith(names[-1] + ".")):
            names.append(name)
    return names


def make_adapters(visual: nn.Module, size: int) -> nn.ModuleList:
    """One adapter for each block, sized by passing a blank image through the tower."""
    names = block_names(visual)
    if hasattr(visual, "transformer"):  # open_clip's ViT states its width, which saves the pass
        return nn.ModuleList(BlockAdapter(visual.get_submodule(names[0]).ln_2.weight.numel()) for _ in names)  # type: ignore

    outputs: dict[nn.Module, Any] = {}
    blocks = [visual.get_submodule(name) for name in names]
    hooks = [block.register_forward_hook(lambda block, _, out: outputs.update({block: out})) for block in blocks]
    try:
        with torch.no_grad():
            visual(torch.zeros(1, 3, size, size))
    finally:
        for hook in hooks:
            hook.remove()
    # An adapter on a block that the tower bypasses would never train.
    if not blocks or not all(isinstance(outputs.get(block), Tensor) for block in blocks):
        raise UotaError("This model's image tower has no blocks that can take adapters; use --adapter head.")
    return nn.ModuleList(_adapter_for(outputs[block].shape) for block in blocks)


def _adapter_for(shape: torch.Size) -> BlockAdapter:
    # Images are square, so a feature map is channels-first when its last two sides agree.
    axis = 1 if len(shape) == 4 and shape[2] == shape[3] else -1
    return BlockAdapter(shape[axis], axis)


def attach(visual: nn.Module, adapters: nn.ModuleList) -> None:
    """Put an adapter after every block of `visual`, in place."""
    for name, adapter in zip(block_names(visual), adapters, strict=True):
        visual.set_submodule(name, AdaptedBlock(visual.get_submodule(name), adapter))
