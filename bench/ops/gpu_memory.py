"""python -m bench.ops.gpu_memory: the large GPU cases' peak memory, counted from their allocations without a GPU.

The ops run on meta tensors with the kernel launches left out. cuBLAS's workspace and the allocator's rounding are
not counted; on a GPU the sweep measures the real figure.
"""

import weakref
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import uota_fast
from bench.ops.cases import ON_GPU, targets
from uota_fast.ops import functional, strips
from uota_fast.ops.strips import Strips
from uota_fast.ops.triton import tiles


class Allocations(TorchDispatchMode):
    def __init__(self, *inputs):
        super().__init__()
        self.live, self.peak = {id(value.untyped_storage()): 0 for value in inputs}, 0

    def __torch_dispatch__(self, function, types, arguments, options=None):
        result = function(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor) and id(storage := result.untyped_storage()) not in self.live:
            self.live[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self.live.pop, id(storage))
            self.peak = max(self.peak, sum(self.live.values()))
        return result


def peak_mebibytes(op, batch, classes, features=768, dtype=torch.bfloat16):
    view1, view2 = (torch.empty(batch, features, dtype=dtype, device="meta", requires_grad=True) for _ in range(2))
    text, threshold = torch.empty(classes, features, dtype=dtype, device="meta"), torch.empty(classes, device="meta")
    with (
        patch.object(tiles, "_launch", lambda *arguments, **options: None),
        patch.object(strips, "_product", lambda *arguments, **options: None),  # it allocates nothing
        patch.multiple(functional, is_fused=lambda *_: True, choose=lambda *_: Strips(tiles)),
        Allocations(view1, view2, text, threshold) as allocations,
    ):
        if op == "open_set_loss":
            loss = sum(uota_fast.open_set_loss(view1, view2, text, 100.0, threshold, threshold)[:2])
        else:
            loss = getattr(uota_fast, op)(view1, view2, 1.0)
        torch.autograd.grad(loss, [view1, view2])
    return allocations.peak / 2**20


if __name__ == "__main__":
    for case in ON_GPU:
        if limit := targets(case).get("MiB"):
            print(f"{case}: {peak_mebibytes(*case[1:]):.0f} MiB, target {limit}")
