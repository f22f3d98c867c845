"""Which device to run on."""

import os

import torch

from uota_fast.errors import UotaError


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        device = torch.device(name)
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UotaError(f"The device {name!r} is not available here; use --device cpu, or see `uota info`.") from error
    return device
