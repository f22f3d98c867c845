from types import SimpleNamespace

import open_clip
import pytest
import torch

TOWERS = {
    "vit": {"image_size": 32, "patch_size": 8, "width": 128, "layers": 3},
    "pooled_vit": {"image_size": 32, "patch_size": 8, "width": 64, "layers": 2, "pool_type": "avg"},
    "resnet": {"image_size": 64, "layers": (1, 2, 1, 1), "width": 8, "head_width": 32},
    "convnext": {"image_size": 64, "timm_model_name": "test_convnext", "timm_pool": "", "timm_proj": "linear"},
    "siglip": {"image_size": 160, "timm_model_name": "test_vit3", "timm_pool": "map", "timm_proj": "linear"},
}


@pytest.fixture
def make_clip(monkeypatch, tmp_path):
    """Small open_clip models whose norms and biases are all away from their trivial starting values."""
    monkeypatch.setenv("UOTA_CACHE", str(tmp_path / "cache"))

    def make(tower="vit", quick_gelu=True, **changes):
        torch.manual_seed(0)
        vision = TOWERS[tower] | changes
        text = {"width": 16, "heads": 1, "layers": 1, "vocab_size": 8, "context_length": 4}
        model = open_clip.CLIP(32, vision, text, quick_gelu=quick_gelu).eval().requires_grad_(False)
        for weight in model.visual.parameters():
            if weight.ndim == 1:
                weight.add_(0.2 * torch.randn_like(weight))
        key = "-".join(map(str, [tower, quick_gelu, *changes.values()]))
        mean, std = open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD
        return SimpleNamespace(model=model, size=vision["image_size"], mean=mean, std=std, dim=32, key=key)

    return make


@pytest.fixture
def perturb():
    """Moves adapters off the identity, as training would."""

    def move(adapters):
        generator = torch.Generator().manual_seed(1)
        with torch.no_grad():
            for weight in adapters.parameters():
                weight.copy_(0.05 * torch.randn(weight.shape, generator=generator))

    return move
