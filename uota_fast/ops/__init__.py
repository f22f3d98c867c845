"""Fused losses for CLIP trainers. They need torch alone."""

from uota_fast.ops.backends import backend_status
from uota_fast.ops.clip import ClipLoss
from uota_fast.ops.functional import Classified, OpenSetLoss, classify, clip_loss, nt_xent, open_set_loss
from uota_fast.ops.objective import UOTALoss
from uota_fast.ops.reference import ANCHOR_FREE, ANCHOR_KNOWN, ANCHOR_UNKNOWN

__all__ = [
    "ANCHOR_FREE",
    "ANCHOR_KNOWN",
    "ANCHOR_UNKNOWN",
    "Classified",
    "ClipLoss",
    "OpenSetLoss",
    "UOTALoss",
    "backend_status",
    "classify",
    "clip_loss",
    "nt_xent",
    "open_set_loss",
]
