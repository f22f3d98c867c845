"""The state of unfinished training."""

import json
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor, nn

from uota_fast import ranks
from uota_fast.storage import atomic

History = dict[str, list[float]]


@dataclass
class Checkpoint:
    path: Path
    seconds: float = 15.0  # between saves
    _saved_at: float = field(default_factory=time.monotonic)

    def due(self) -> bool:
        return time.monotonic() - self._saved_at >= self.seconds

    def save(self, objective: nn.Module, optimiser: torch.optim.Optimizer, history: History) -> None:
        if ranks.index() == 0:
            tensors = {f"objective/{name}": value for name, value in objective.state_dict().items()}
            for number, state in optimiser.state_dict()["state"].items():
                tensors |= {f"{number}/{name}": value for name, value in state.items()}
            tensors = {name: value.cpu().contiguous() for name, value in tensors.items()}
            with atomic(self.path) as temporary:
                temporary.write_bytes(save(tensors, {"history": json.dumps(history)}))
        self._saved_at = time.monotonic()

    def restore(self, objective: nn.Module, optimiser: torch.optim.Optimizer) -> History:
        """Load the last save, if there is one. The history has an entry for each step that is done."""
        groups, history = ranks.from_first(self._read)
        if history:
            # Another release may find other rivals. The counts for its columns then stay as they were started.
            saved, fresh = groups.pop("objective"), objective.state_dict()
            recounted = [
                name for name in fresh if name.startswith("criterion.") and saved[name].shape != fresh[name].shape
            ]
            objective.load_state_dict(saved | {name: fresh[name] for name in recounted})
            state = {int(number): values for number, values in groups.items()}
            optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
        return history

    def _read(self) -> tuple[dict[str, dict[str, Tensor]], History]:
        groups: dict[str, dict[str, Tensor]] = {}
        if not self.path.exists():
            return groups, {}
        with safe_open(self.path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (not a dict)
                group, _, name = key.partition("/")
                groups.setdefault(group, {})[name] = file.get_tensor(key).clone()
            return groups, json.loads(file.metadata()["history"])
