"""Open-set adaptation of CLIP, and fused losses for any CLIP trainer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uota_fast.classifier import load
    from uota_fast.errors import UotaError
    from uota_fast.ops import ClipLoss, UOTALoss, classify, clip_loss, nt_xent, open_set_loss

__version__ = "0.1.0"
__all__ = ["ClipLoss", "UOTALoss", "UotaError", "classify", "clip_loss", "load", "nt_xent", "open_set_loss"]

_HOMES = {"load": "classifier", "UotaError": "errors"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `uota --help` does not wait for torch nor the ops for open_clip."""
    if name not in __all__:
        raise AttributeError(f"module 'uota_fast' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"uota_fast.{_HOMES.get(name, 'ops')}"), name)
    return value
