"""Compile, without a GPU, exactly the kernels that a real step of the fused engine launches.

    python -m tests.model.compile_ahead 90:ViT-L-14:fp8 80:ViT-B-16:bf16

prints a line of JSON for each kernel. The engine runs on meta tensors, against a driver that only names a target.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import open_clip
import torch
import triton
from triton.backends.compiler import GPUTarget

from uota_fast.model.adapters import make_adapters
from uota_fast.model.fused.engine import FusedEngine

INSTRUCTIONS = ["HGMMA", "QGMMA", "HMMA", "QMMA", "UTMALDG", "LDGSTS"]


def describe(kernel):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin]
        dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", dump).groups()
    counts = {name: len(re.findall(rf"\b{name}\b", dump)) for name in INSTRUCTIONS}
    return {"shared": kernel.metadata.shared, "registers": int(registers), "stack": int(stack), **counts}


def kernels_of_a_step(architecture, model_name, fp8):
    compiled = {}

    def compile_only(function, *args, grid, warmup, **kwargs):
        kernel = launch(function, *args, grid=grid, warmup=True, **kwargs)
        work = [argument.__name__ for argument in args if isinstance(argument, triton.JITFunction)]
        compiled[kernel.hash] = function.__name__ + "".join(work), kernel

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: architecture,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
    )
    config = open_clip.get_model_config(model_name)
    config["vision_cfg"]["layers"] = 3
    config["text_cfg"] |= {"layers": 1, "vocab_size": 8}
    model = open_clip.CLIP(**config, quick_gelu=True).requires_grad_(False)
    clip, size = SimpleNamespace(model=model, mean=(0.5,) * 3, std=(0.3,) * 3), config["vision_cfg"]["image_size"]
    engine = FusedEngine(clip, make_adapters(model.visual, size).to("meta"), torch.device("meta"), torch.bfloat16, fp8)

    launch, triton.JITFunction.run = triton.JITFunction.run, compile_only
    try:
        for batch in (64, 7):  # another batch size must add no kernel
            engine(torch.empty(batch, 3, size, size, device="meta")).sum().backward()
    finally:
        triton.JITFunction.run = launch
    return compiled.values()


if __name__ == "__main__":
    for case in sys.argv[1:]:
        architecture, model_name, precision = case.split(":")
        for name, kernel in kernels_of_a_step(int(architecture), model_name, precision == "fp8"):
            print(json.dumps({"case": case, "kernel": name, **describe(kernel)}), flush=True)
