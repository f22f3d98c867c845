"""The processes of a `torchrun` job. Each function also works in a lone process."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from uota_fast.errors import UotaError

Value = TypeVar("Value")


def join(device: torch.device) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not distributed.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        # The others wait while the first rank finds anchors among perhaps a million images.
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=2))


def leave() -> bool:
    """End the shared work. True on the first rank, which carries on alone."""
    first = index() == 0
    if distributed.is_initialized():
        distributed.barrier()
        distributed.destroy_process_group()
    return first


def count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def index() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def gather(value: Value) -> list[Value]:
    """Every rank's value, on every rank."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    distributed.all_gather_object(values, value)
    return values


def mean(values: torch.Tensor) -> torch.Tensor:
    if count() > 1:
        distributed.all_reduce(values := values / count())
    return values


def from_first(make: Callable[[], Value]) -> Value:
    """Run `make` on the first rank alone, and give every rank its result or its UotaError."""
    if count() == 1:
        return make()
    outcome: list[Any] = [None]
    if index() == 0:
        try:
            outcome = [make()]
        except UotaError as error:
            outcome = [error]
    distributed.broadcast_object_list(outcome)
    if isinstance(outcome[0], UotaError):
        raise outcome[0]
    return outcome[0]
