import pytest
import torch
from torchvision.transforms.functional import normalize

from uota_fast.errors import UotaError
from uota_fast.model.tower import Tower

BLOCKS = {"vit": 3, "pooled_vit": 2, "resnet": 5, "convnext": 9, "siglip": 9}


@pytest.mark.parametrize("name", BLOCKS)
def test_every_adapter_of_every_tower_trains(make_clip, perturb, name):
    clip = make_clip(name)
    pixels = torch.rand(3, 3, clip.size, clip.size)
    frozen = clip.model.encode_image(normalize(pixels, clip.mean, clip.std))
    tower = Tower(clip, adapters=True).train()
    assert len(tower.adapters) == BLOCKS[name]
    assert len(tower.state_dict()) == 4 * BLOCKS[name]
    torch.testing.assert_close(tower(pixels), frozen)

    perturb(tower.adapters)
    gradients = torch.autograd.grad(tower(pixels).square().sum(), list(tower.parameters()))
    assert all(gradient.abs().sum() > 0 for gradient in gradients)

    tower.checkpointing = True
    torch.testing.assert_close(torch.autograd.grad(tower(pixels).square().sum(), list(tower.parameters())), gradients)
    assert torch.equal(clip.model.encode_image(normalize(pixels, clip.mean, clip.std)), frozen)


@pytest.mark.parametrize("name", BLOCKS)
def test_bf16_stays_close(make_clip, name):
    clip = make_clip(name)
    images = torch.randint(256, (2, clip.size, clip.size, 3), dtype=torch.uint8)
    exact, rounded = Tower(clip, precision="fp32"), Tower(clip, precision="bf16")
    assert exact.key != rounded.key
    assert (exact.embed(images) * rounded.embed(images)).sum(1).min() > 0.999


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "fast"}, "no engine called"),
        ({"precision": "fp16"}, "no precision called"),
        ({"engine": "fused"}, "needs an NVIDIA GPU"),
        ({"precision": "fp8"}, "Ada or Hopper"),
        ({"engine": "fused", "precision": "int8"}, "bf16 or fp8"),
        ({"engine": "plain", "precision": "fp8"}, "needs the fused engine"),
    ],
)
def test_a_choice_that_cannot_run_is_refused_at_once(make_clip, options, message):
    with pytest.raises(UotaError, match=message):
        Tower(make_clip(), **options)
