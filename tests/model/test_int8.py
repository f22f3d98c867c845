import pytest
import torch

from uota_fast.errors import UotaError
from uota_fast.model.int8 import runtime
from uota_fast.model.int8.quantise import quantise, rotate_stream
from uota_fast.model.tower import Tower
from uota_fast.storage import cache_dir


def images(count, size=32):
    return torch.randint(256, (count, size, size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def error(a, b):
    return (a - b).norm(dim=1).max()


@pytest.mark.parametrize(
    "changes", [{}, {"quick_gelu": False}, {"ls_init_value": 0.5}, {"width": 80, "head_width": 20}]
)
def test_int8_follows_fp32_as_the_adapters_change(make_clip, perturb, changes):
    clip = make_clip(**changes)
    fast, exact = Tower(clip, adapters=True), Tower(clip, adapters=True, precision="fp32")
    assert fast.precision == "int8"
    before = exact.embed(images(4))
    assert error(fast.embed(images(4)), before) < 0.02
    perturb(fast.adapters)
    exact.load_state_dict(fast.state_dict())
    assert error(exact.embed(images(4)), before) > 0.1
    assert error(fast.embed(images(4)), exact.embed(images(4))) < 0.02


def test_an_outlier_channel_costs_little_accuracy(make_clip):
    clip = make_clip()
    clip.model.visual.ln_pre.bias[5] = 30
    assert error(Tower(clip, precision="int8").embed(images(4)), Tower(clip, precision="fp32").embed(images(4))) < 0.02


@pytest.mark.parametrize("adapters", [False, True])
def test_the_bits_depend_on_neither_batch_nor_threads_nor_cache(make_clip, perturb, adapters):
    def embed(threads, batch):
        torch.set_num_threads(threads)
        tower = Tower(make_clip(), adapters=adapters)
        perturb(tower)
        return torch.cat([tower.embed(part) for part in images(29).split(batch)])

    threads = torch.get_num_threads()
    try:
        first = embed(1, 29)
        assert torch.equal(embed(1, 1), first)
        for path in cache_dir().rglob("*.onnx"):
            path.write_bytes(path.read_bytes()[:1000])
        assert torch.equal(embed(3, 7), first)
    finally:
        torch.set_num_threads(threads)


def test_a_cached_graph_needs_no_torch_model(make_clip):
    clip = make_clip()
    expected = Tower(clip).embed(images(2))
    del clip.model
    assert torch.equal(Tower(clip).embed(images(2)), expected)
    assert Tower(clip).embed(images(0)).shape == (0, 32)


@pytest.mark.parametrize("tower", ["vit", "pooled_vit", "resnet"])
def test_a_model_that_int8_does_not_suit_stays_in_fp32(make_clip, monkeypatch, tower):
    monkeypatch.setattr(runtime, "MIN_COSINE", 1 - 1e-6)
    clip = make_clip(tower)
    assert Tower(clip).precision == "fp32"
    with pytest.raises(UotaError, match="int8 needs"):
        Tower(clip, precision="int8")


@pytest.mark.parametrize("inputs", [1, 7, 64, 769])
def test_no_pair_of_products_can_saturate_int16(inputs):
    torch.manual_seed(inputs)
    weight = torch.cat([torch.randn(500, inputs), torch.rand(500, inputs), torch.zeros(1, inputs)])
    rounded, scale = quantise(weight)
    assert ((rounded * scale[:, None] - weight).abs() <= 0.5001 * scale[:, None]).all()
    pairs = torch.nn.functional.pad(rounded.int(), (0, inputs % 2)).unflatten(1, (-1, 2))
    assert 255 * pairs.clamp(min=0).sum(2).max() < 2**15 and 255 * pairs.clamp(max=0).sum(2).min() >= -(2**15)


@pytest.mark.parametrize("width", [16, 80, 768])
def test_the_stream_rotation_commutes_with_layer_norm(width):
    x = torch.randn(5, width, generator=torch.Generator().manual_seed(0)) + 3
    norm = torch.nn.LayerNorm(width, elementwise_affine=False)
    torch.testing.assert_close(norm(rotate_stream(x)), rotate_stream(norm(x)))
