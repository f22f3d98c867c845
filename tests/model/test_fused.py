"""The fused engine against open_clip's modules. Without a GPU, test_fused_off_gpu.py runs this in the interpreter."""

import copy
import math
import os

import pytest
import torch
from torch.nn import functional as F

from uota_fast.model.adapters import make_adapters
from uota_fast.model.plain import PlainEngine

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
CAPABILITY = (9, 0) if INTERPRETED else torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
pytestmark = pytest.mark.skipif(CAPABILITY < (8, 0), reason="needs an Ampere GPU or later (also run interpreted)")
FP8 = pytest.param(True, marks=pytest.mark.skipif(CAPABILITY < (8, 9), reason="fp8 needs an Ada GPU or later"))


def error(actual, exact):
    return ((actual.double() - exact).norm() / exact.norm()).item()


def fused(clip, adapters, fp8=False, dtype=torch.bfloat16):
    from uota_fast.model.fused.engine import FusedEngine

    return FusedEngine(clip, adapters, DEVICE, dtype, fp8)


def outcome(engine, adapters, pixels, checkpointing=False):
    """The features, then the gradient of each adapter parameter."""
    features = engine(pixels, checkpointing)
    direction = torch.randn(features.shape, generator=torch.Generator().manual_seed(2)).to(features)
    return [features, *torch.autograd.grad(features, list(adapters.parameters()), direction)]


@pytest.fixture
def setting(make_clip, perturb):
    def make(images=2, **changes):
        clip = make_clip(**changes)
        adapters = make_adapters(clip.model.visual, clip.size)
        perturb(adapters)
        pixels = torch.rand(images, 3, clip.size, clip.size).to(DEVICE)
        exact = copy.deepcopy(adapters).to(DEVICE, torch.float64)
        expected = outcome(PlainEngine(clip, exact, DEVICE).double(), exact, pixels.double())
        return clip, adapters.to(DEVICE), pixels, expected

    return make


@pytest.mark.parametrize("tokens", [5, 50, 64, 100, 197, 257] + ([] if INTERPRETED else [577]))
@pytest.mark.parametrize("sink", [False, True])
def test_attention_is_as_exact_as_torchs(tokens, sink):
    from uota_fast.model.fused.attention import attend, attend_backward

    torch.manual_seed(tokens)
    images, heads = (2, 2) if tokens < 100 or not INTERPRETED else (1, 1)
    qkv = torch.randn(images, tokens, 3, heads, 64) * torch.tensor([0.3, 1, 1]).view(3, 1, 1)
    if sink:  # every score is far below zero, and the first key takes most of the weight
        qkv[:, :, 0, :, 0], qkv[:, :, 1, :, 0] = 4, -50
        qkv[:, 0, 1, :, 0] = -48
    qkv, out_grad = qkv.to(DEVICE, torch.bfloat16), torch.randn(images * tokens, heads * 64).to(DEVICE, torch.bfloat16)

    def reference(dtype):
        packed = qkv.to(dtype).requires_grad_()
        out = F.scaled_dot_product_attention(*packed.permute(2, 0, 3, 1, 4), scale=math.log(2))
        out = out.transpose(1, 2).reshape(out_grad.shape)
        return out, torch.autograd.grad(out, packed, out_grad.to(dtype))[0]

    exact, rounded = reference(torch.float64), reference(torch.bfloat16)
    packed = qkv.detach().view(images * tokens, -1)
    out, lses = attend(packed, tokens)
    assert error(out, exact[0]) <= 2 * error(rounded[0], exact[0])
    grad = attend_backward(out_grad, packed, lses).view(qkv.shape)
    assert error(grad, exact[1]) <= 2 * error(rounded[1], exact[1]) + 2**-9


@pytest.mark.parametrize("architecture", [89, 90][: 1 + (CAPABILITY >= (9, 0))])
@pytest.mark.parametrize("fp8", [False, FP8])
def test_the_mlp_epilogues_on_ragged_tiles(monkeypatch, architecture, fp8):
    from uota_fast.model.fused import mlp
    from uota_fast.model.fused.weights import Product

    monkeypatch.setattr(mlp, "architecture", lambda: architecture)
    torch.manual_seed(0)
    x = torch.randn(131, 192).to(DEVICE, torch.float8_e4m3fn if fp8 else torch.bfloat16)
    rounding = 2**-4 if fp8 else 2**-8

    def multiply(product):
        return x.double() @ product.weight.double().T * (product.scale if fp8 else 1)

    forward = Product(torch.randn(272, 192).to(DEVICE) / 8, torch.randn(272).to(DEVICE), torch.bfloat16, fp8)
    before = (multiply(forward) + forward.bias).requires_grad_()
    after = F.gelu(before)
    hidden, slopes = mlp.expand(x, forward, None, quick_gelu=False, save=True)
    assert error(hidden, after) < rounding

    backward = Product(torch.randn(192, 272).to(DEVICE).T / 8, None, torch.bfloat16, fp8)
    (expected,) = torch.autograd.grad(after, before, multiply(backward))
    assert error(mlp.contract_backward(x, backward, slopes), expected) < rounding


@pytest.mark.skipif(not INTERPRETED, reason="a GPU would round the fp32 products to tf32")
@pytest.mark.parametrize("changes", [{}, {"quick_gelu": False, "ls_init_value": 0.5, "width": 192, "layers": 2}])
def test_in_fp32_only_the_coded_slopes_differ(setting, changes):
    clip, adapters, pixels, expected = setting(**changes)
    actual = outcome(fused(clip, adapters, dtype=torch.float32), adapters, pixels)
    errors = [error(a, b) for a, b in zip(actual, expected, strict=True)]
    assert max(errors[0], *errors[-8:]) < 1e-5  # no MLP of the trunk lies after the last two adapters
    assert max(errors) < 2e-3


SHAPES = [{"image_size": 56, "patch_size": 14, "images": 4}, {"image_size": 24, "quick_gelu": False, "width": 192}]
if not INTERPRETED:
    SHAPES += [
        {"image_size": 224, "patch_size": patch, "width": width, "images": 33, "layers": 4}
        for patch, width in [(32, 768), (16, 768), (14, 1024)]
    ]


@pytest.mark.parametrize("changes", SHAPES)
def test_bf16_is_within_twice_the_error_of_autocast(setting, changes):
    clip, adapters, pixels, expected = setting(**changes)
    autocast = outcome(PlainEngine(clip, adapters, DEVICE, torch.bfloat16), adapters, pixels)
    actual = outcome(fused(clip, adapters), adapters, pixels)
    for ours, theirs, exact in zip(actual, autocast, expected, strict=True):
        assert error(ours, exact) <= 2 * error(theirs, exact)


@pytest.mark.parametrize("changes", SHAPES)
@pytest.mark.parametrize("fp8", [FP8])
def test_fp8_is_within_the_rounding_of_its_operands(setting, changes, fp8):
    clip, adapters, pixels, expected = setting(**changes)
    actual = outcome(fused(clip, adapters, fp8), adapters, pixels)
    for ours, exact in zip(actual, expected, strict=True):
        assert error(ours, exact) <= 2 * 2**-4  # half a step of e4m3 in each operand


@pytest.mark.parametrize("fp8", [False, FP8])
def test_checkpointing_a_second_backward_and_inference_change_no_bit(setting, fp8):
    clip, adapters, pixels, _ = setting(image_size=16)
    engine, weights = fused(clip, adapters, fp8), list(adapters.parameters())
    features = engine(pixels)
    first = torch.autograd.grad(features.sum(), weights, retain_graph=True)
    assert all(map(torch.equal, torch.autograd.grad(features.sum(), weights), first))
    assert all(map(torch.equal, torch.autograd.grad(engine(pixels, checkpointing=True).sum(), weights), first))
    with torch.no_grad():
        assert torch.equal(engine(pixels), features)


@pytest.mark.parametrize("fp8", [False, FP8])
def test_a_frozen_tower_embeds_any_layout_of_pixels(make_clip, fp8):
    clip = make_clip()
    pixels = torch.rand(3, 32, 32, 3, device=DEVICE).permute(0, 3, 1, 2)
    assert error(fused(clip, None, fp8)(pixels), PlainEngine(clip, None, DEVICE)(pixels)) < (2**-4 if fp8 else 2**-7)


@pytest.mark.parametrize("fp8", [FP8])
def test_fp8_gradients_follow_the_scale_of_the_loss(setting, fp8):
    clip, adapters, pixels, _ = setting(image_size=16)
    loss, weight = fused(clip, adapters, fp8)(pixels).sum(), adapters[0].up.weight
    (expected,) = torch.autograd.grad(loss, weight, retain_graph=True)
    for scale in (0.0, 2.0**-30, 2.0**16):
        assert torch.equal(torch.autograd.grad(loss * scale, weight, retain_graph=True)[0], expected * scale)
