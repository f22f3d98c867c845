"""The one training loop."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from uota_fast import progress, ranks
from uota_fast.adapt.checkpoint import Checkpoint, History
from uota_fast.adapt.graph import graphed
from uota_fast.errors import UotaError

__all__ = ["History", "optimise"]

_GPU_STEPS_PER_READ = 20  # reading a value makes the host wait for the GPU


def optimise(
    objective: nn.Module,
    batch_at: Callable[[int], tuple[Tensor, ...]],
    *,
    steps: int,
    learning_rate: float,
    label: str = "Training",
    checkpoint: Checkpoint | None = None,
    graph: bool = False,
) -> History:
    """Minimise `objective(*batch_at(step))["loss"]` by AdamW, and return every named value of every step.

    `batch_at` depends on the step alone, so that a resumed run sees the same batches.
    """
    parameters = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    device = parameters[0].device
    graph = graph and device.type == "cuda" and ranks.count() == 1
    optimiser = torch.optim.AdamW(parameters, learning_rate, fused=True, capturable=graph)
    history = checkpoint.restore(objective, optimiser) if checkpoint else {}
    forward = DistributedDataParallel(objective, broadcast_buffers=False) if ranks.count() > 1 else objective

    def take_step(*batch: Tensor) -> Tensor:
        optimiser.zero_grad(set_to_none=True)
        values = forward(*batch)
        values["loss"].backward()
        optimiser.step()
        history.update({name: [] for name in values if name not in history})
        return torch.stack([values[name].detach().float() for name in history])

    run_step = graphed(take_step) if graph else take_step
    done, unread = len(history.get("loss", ())), []
    with progress.bar(label, steps, "steps", done) as bar:
        for step in range(done + 1, steps + 1):
            unread.append(run_step(*(tensor.to(device, non_blocking=True) for tensor in batch_at(step - 1))))
            if device.type != "cpu" and step % _GPU_STEPS_PER_READ and step < steps:
                continue
            read = _finite(ranks.mean(torch.stack(unread)))
            for series, values in zip(history.values(), read.T.tolist(), strict=True):
                series.extend(values)
            if step == steps or (checkpoint and checkpoint.due()):
                for parameter in parameters:
                    _finite(parameter)
                if checkpoint:
                    checkpoint.save(objective, optimiser, history)
            bar.update(len(unread))
            unread.clear()
    return history


def _finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise UotaError("The loss became non-finite, so these weights were not saved; lower --learning-rate.")
    return values
