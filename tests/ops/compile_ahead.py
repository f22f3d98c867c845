"""Compiles, without a GPU, exactly the Triton kernels that the ops launch, and prints a line of JSON for each.

python -m tests.ops.compile_ahead 90:bfloat16 80:float32
"""

import json
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.model.compile_ahead import describe
from uota_fast.ops import strips
from uota_fast.ops.strips import Strips
from uota_fast.ops.task import BOTH_WAYS, CLASSIFY, NONE, ONE_WAY, OPEN_SET, Fused, Rule, Task
from uota_fast.ops.triton import tiles


def run_every_op(batch, classes, dtype):
    """On meta tensors, which have sizes, strides and alignment but no memory."""

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)

    view1, view2, text, engine = empty(batch, 768), empty(batch, 768), empty(classes, 768), Strips(tiles)
    threshold, counts = empty(classes, dtype=torch.float32), empty(2, classes, dtype=torch.int64)
    rule = Rule(threshold, threshold, 0.95, 0.5, empty(batch, dtype=torch.int64), counts)
    learned = empty(dtype=torch.float32)
    for task, *inputs in [
        (Task(OPEN_SET, rule=rule), view1, view2, text, learned, 1.0),
        (Task(OPEN_SET, rule=rule._replace(anchors=None)), view1, view2, text.detach(), 100.0, 1.0),
        (Task(NONE, contrast=True), view1, view2, None, 1.0, 0.01),
        (Task(BOTH_WAYS), view1, None, view2, learned, 1.0),
        (Task(ONE_WAY, normalise=False, offset=batch), view1, None, empty(2 * batch, 768), learned, 1.0),
    ]:
        sum(Fused.apply(engine, task, *inputs)).backward()
    engine.classify(Task(CLASSIFY), view1, text, 100.0)


def kernels_for(architecture, dtype):
    compiled, launch = {}, triton.JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **options):
        assert all(0 < size < (1 << 16 if axis else 1 << 31) for axis, size in enumerate(grid))
        kernel = launch(function, *arguments, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: architecture,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
    )
    # cuBLAS's products are left out: torch 2.11 cannot run them on meta tensors.
    with patch.object(triton.JITFunction, "run", compile_only), patch.object(strips, "_product"):
        for classes in (1000, 3000):  # Directions are in half precision for the first, and fp32 for the second.
            run_every_op(512, classes, dtype)
        first = len(compiled)
        for batch, classes in [(1, 1), (4001, 16), (8200, 21888)]:
            run_every_op(batch, classes, dtype)
    assert len(compiled) == first, "a new batch size or number of classes compiled a new kernel"
    return compiled.values()


if __name__ == "__main__":
    for target in sys.argv[1:]:
        architecture, dtype = target.split(":")
        for kernel in kernels_for(int(architecture), getattr(torch, dtype)):
            print(json.dumps({"target": target, "kernel": kernel.name, **describe(kernel)}), flush=True)
