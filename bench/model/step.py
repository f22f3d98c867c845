"""The training step and embedding on a GPU, beside plain PyTorch: python -m bench.model.step [MODEL ...]

A step is augmentation, forward, loss, backward and AdamW, for 32 images x 2 views with an adapter after every block.
"""

import argparse
import gc
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.model.measure import against, milliseconds, row, synchronise, table
from bench.model.peers import PeerTower
from uota_fast.adapt.blocks import AugmentedViews
from uota_fast.adapt.graph import graphed
from uota_fast.adapt.objective import Objective
from uota_fast.data.augment import NOISE
from uota_fast.model.clip import Clip, load_clip
from uota_fast.model.device import choose_device
from uota_fast.model.tower import Tower
from uota_fast.ops import ANCHOR_FREE, UOTALoss

IMAGES, CLASSES = 32, 10
CONTENDERS = ("compiled bf16", "compiled fp8", "eager bf16", "fused bf16", "fused fp8")
SPEED_TARGETS = {
    ("step", "ViT-L-14", "fused fp8"): 1.7,
    ("step", "ViT-L-14", "fused bf16"): 1.35,
    ("step", "ViT-B-16", "fused fp8"): 1.6,
    ("step", "ViT-B-16", "fused bf16"): 1.3,
    ("embedding", "ViT-L-14", "fused fp8"): 1.8,
    ("embedding", "ViT-L-14", "fused bf16"): 1.25,
}
GIB_TARGETS = {("step", "ViT-L-14", "fused bf16"): 6.0}


def make_objective(views: nn.Module, clip: Clip, device: torch.device) -> Objective:
    return Objective(views, UOTALoss(CLASSES, 1000), F.normalize(torch.randn(CLASSES, clip.dim))).to(device)


def make_batch(clip: Clip) -> tuple[Tensor, ...]:
    images = torch.randint(256, (IMAGES, clip.size, clip.size, 3), dtype=torch.uint8)
    return torch.full((IMAGES,), ANCHOR_FREE), images, torch.rand(IMAGES, 2, NOISE)


def prepare(work: str, contender: str, clip: Clip, device: torch.device) -> Callable[[], Tensor]:
    """All but the eager contender replay a CUDA graph. The compiled ones compile the augmentation too."""
    torch.manual_seed(0)
    kind, precision = contender.split()
    if kind == "fused":
        tower = Tower(clip, adapters=work == "step", device=device, engine="fused", precision=precision)
    else:
        tower = PeerTower(clip, work == "step", device, fp8=precision == "fp8")
    module = AugmentedViews(tower) if work == "step" else tower
    if kind == "compiled":
        module = torch.compile(module, dynamic=False)

    if work == "embedding":
        call, inputs = torch.no_grad(module), (torch.rand(2 * IMAGES, 3, clip.size, clip.size),)
    else:
        objective = make_objective(module, clip, device)
        optimiser = torch.optim.AdamW(tower.adapters.parameters(), 1e-4, fused=True, capturable=device.type == "cuda")
        call, inputs = partial(_step, objective, optimiser), make_batch(clip)
    return partial(call if kind == "eager" else graphed(call), *(tensor.to(device) for tensor in inputs))


def _step(objective: Objective, optimiser: torch.optim.Optimizer, *batch: Tensor) -> Tensor:
    optimiser.zero_grad(set_to_none=True)
    loss = objective(*batch)["loss"]
    loss.backward()
    optimiser.step()
    return loss.detach()


def compare(work: str, model: str, contenders: list[str], profile: bool) -> None:
    clip, device = load_clip(model), choose_device()
    columns = "contender", "ms", f"speed against {contenders[0]}", "target", "GiB", "target", "first result differs by"
    table(f"{model}, {work}", *columns)
    baseline, profiles = None, []
    for contender in contenders:
        gc.collect()
        torch.compiler.reset()
        if device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        call = prepare(work, contender, clip, device)
        first, time = call().cpu(), milliseconds(call)
        baseline = baseline or (first, time)
        difference = ((first - baseline[0]).norm() / baseline[0].norm()).item()
        assert difference < 0.25 and call().isfinite().all(), f"{contender} gives other values ({difference:.0%})"
        speed, gib, key = baseline[1] / time, torch.cuda.max_memory_allocated() / 2**30, (work, model, contender)
        target = SPEED_TARGETS.get(key) if contenders[0] == CONTENDERS[0] else None
        memory_target = against(GIB_TARGETS.get(key), gib, at_most=True)
        row(contender, time, speed, against(target, speed), gib, memory_target, f"{difference:.2%}")
        if profile and contender.startswith("fused"):
            with torch.profiler.profile() as profiler:
                call()
                synchronise()
            profiles += [contender, profiler.key_averages().table("self_device_time_total", row_limit=25)]
        del call
    print(*profiles, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["ViT-L-14", "ViT-B-16", "ViT-B-32"])
    parser.add_argument("--work", nargs="+", choices=["step", "embedding"], default=["step", "embedding"])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--profile", action="store_true", help="list the fused engine's kernels by time")
    arguments = parser.parse_args()
    for model in arguments.models:
        for work in arguments.work:
            compare(work, model, arguments.contenders, arguments.profile)
