"""Each fused kernel with other tiles, beside the libraries' way to do its work: python -m bench.model.kernels

A tile that wins belongs in uota_fast/model/fused/tiles.py.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import torch
import triton
from torch.nn import functional as F

from bench.model.measure import row, table
from uota_fast.model.adapters import BlockAdapter
from uota_fast.model.fused import adapter, attention, mlp
from uota_fast.model.fused.stream import FP8, add_norm
from uota_fast.model.fused.tiles import TILES, Tile, architecture
from uota_fast.model.fused.weights import Product

IMAGES = 64
SHAPES = {"ViT-L-14": (257, 1024), "ViT-B-16": (197, 768), "ViT-B-32": (50, 768)}
_ATTENTION = [Tile(64, 64, 4, 3), Tile(64, 64, 4, 2, 168), Tile(128, 64, 8, 2), Tile(128, 64, 4, 2), Tile(64, 32, 4, 3)]
_ADAPTER = [Tile(64, 64, 4, 4), Tile(64, 128, 4, 2), Tile(64, 128, 8, 3), Tile(32, 128, 4, 3)]
ALTERNATIVES = {
    "mlp": [Tile(128, 128, 4, 3), Tile(128, 256, 8, 3), Tile(128, 256, 8, 4), Tile(256, 128, 8, 4)],
    "attention": [*_ATTENTION, Tile(64, 128, 4, 2)],
    "attention_backward": _ATTENTION,
    "adapter": _ADAPTER,
    "adapter_weights": _ADAPTER,
}
Work = Callable[[], object]


def cases(tokens: int, width: int, device: str) -> Iterator[tuple[str, str, Work, Work | None]]:
    """A name, its entry in TILES, our kernel, and the libraries' equivalent."""
    rows, heads = IMAGES * tokens, width // 64
    normal = partial(torch.randn, device=device, dtype=torch.bfloat16)
    x, qkv = normal(rows, width), normal(rows, 3 * width)

    q, k, v = (t.requires_grad_() for t in qkv.view(IMAGES, tokens, 3, heads, 64).permute(2, 0, 3, 1, 4).detach())
    forward = partial(F.scaled_dot_product_attention, q, k, v)
    out_grad = x.view(IMAGES, tokens, heads, 64).transpose(1, 2)
    backward = partial(torch.autograd.grad, forward(), (q, k, v), out_grad, retain_graph=True)
    lses = attention.attend(qkv, tokens)[1]
    yield "attention", "attention", partial(attention.attend, qkv, tokens), forward
    yield "its backward", "attention_backward", partial(attention.attend_backward, x, qkv, lses), backward

    activate = torch.compile(lambda h, dtype: (h * torch.sigmoid(1.702 * h)).to(dtype), dynamic=False)
    multiply = torch.compile(lambda g, slopes, dtype: (g * (slopes - 26.0) / 200).to(dtype), dynamic=False)
    slopes = torch.randint(256, (rows, 4 * width), dtype=torch.uint8, device=device)
    for name, dtype in [("bf16", torch.bfloat16), ("fp8", FP8)][: 1 + (architecture() >= 89)]:
        operand, fp8 = x.to(dtype), dtype == FP8
        up = Product(normal(4 * width, width).float() / 32, normal(4 * width), torch.bfloat16, fp8)
        back = Product(normal(width, 4 * width).float().T / 32, None, torch.bfloat16, fp8)
        yield (
            f"product and GELU, {name}",
            "mlp",
            partial(mlp.expand, operand, up, None, True, True),
            lambda operand=operand, up=up: activate(up(operand), operand.dtype),
        )
        yield (
            f"product and GELU's backward, {name}",
            "mlp",
            partial(mlp.contract_backward, operand, back, slopes),
            lambda operand=operand, back=back: multiply(back(operand), slopes, operand.dtype),
        )

    module = BlockAdapter(width).to(device, torch.bfloat16).requires_grad_(False)
    weights, stream = torch.nn.utils.parameters_to_vector(module.parameters()), add_norm(x, None, 1e-5, False)[0]
    compiled = torch.compile(lambda branch, residual: module(branch + residual), dynamic=False)
    yield "adapter", "adapter", partial(adapter.adapt, x, stream, weights), partial(compiled, x, stream.normed)
    narrows = adapter.adapt(x, stream, weights)[1]
    gradients = partial(adapter.adapt_backward, x, stream, narrows, weights, weights.float())
    yield "its backward", "adapter", gradients, None
    yield "its backward", "adapter_weights", gradients, None


def microseconds(work: Work) -> float | str:
    try:
        return 1000 * triton.testing.do_bench(work, return_mode="median")
    except triton.OutOfResources:
        return "does not fit"


def sweep(model: str, device: str = "cuda") -> None:
    table(f"{model}, {IMAGES} images", "work", "by", "microseconds")
    for name, entry, ours, library in cases(*SHAPES[model], device):
        if library:
            row(name, "libraries", microseconds(library))
        default = TILES[entry]
        for tile in (default, *ALTERNATIVES[entry]):
            TILES[entry] = tile
            row(name, f"{entry}: {tuple(tile)}{' (in use)' * (tile is default)}", microseconds(ours))
        TILES[entry] = default


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", choices=SHAPES, default="ViT-L-14")
    sweep(parser.parse_args().model)
