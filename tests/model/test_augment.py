import pytest
import torch
from torchvision.transforms import functional as reference

from uota_fast.data.augment import NOISE, augment


def noise(area=1.0, aspect=0.5, x=0.5, y=0.5, flip=0.0, brightness=0.5, saturation=0.5, contrast=0.5, grey=1.0):
    return torch.tensor([[area, aspect, x, y, flip, brightness, saturation, contrast, grey]])


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, lambda x: x),
        ({"flip": 0.9}, reference.hflip),
        ({"brightness": 1.0}, lambda x: reference.adjust_brightness(x, 1.4)),
        ({"saturation": 0.0}, lambda x: reference.adjust_saturation(x, 0.6)),
        ({"contrast": 1.0}, lambda x: reference.adjust_contrast(x, 1.4)),
        ({"grey": 0.05}, lambda x: reference.rgb_to_grayscale(x, 3)),
    ],
)
def test_each_change_matches_torchvision(change, expected):
    images = torch.randint(256, (1, 16, 16, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    pixels = images.permute(0, 3, 1, 2) / 255
    torch.testing.assert_close(augment(images, noise(**change), 16), expected(pixels), atol=3e-4, rtol=0)


def test_a_crop_takes_the_corner_that_the_noise_names():
    images = torch.randint(256, (1, 20, 20, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    view = augment(images, noise(area=0.4, x=1.0, y=0.0), 16)  # 64% of the area is 16 of 20 pixels a side
    torch.testing.assert_close(view, images.permute(0, 3, 1, 2)[:, :, :16, 4:] / 255, atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(24, 24), (20, 50), (50, 20)])
def test_views_stay_in_range_and_ignore_the_rest_of_the_batch(shape):
    torch.manual_seed(0)
    images, draws = torch.randint(256, (64, *shape, 3), dtype=torch.uint8), torch.rand(64, NOISE)
    views = augment(images, draws, 16)
    assert views.shape == (64, 3, 16, 16) and views.min() >= 0 and views.max() <= 1
    torch.testing.assert_close(augment(images[5:6], draws[5:6], 16), views[5:6])
