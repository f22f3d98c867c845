"""Random views of a batch of images, made on their device with no host synchronisation."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

NOISE = 9  # area, aspect, x, y, flip, brightness, saturation, contrast, grey
MIN_AREA = 0.4
MAX_ASPECT = 4 / 3
JITTER = 0.4
GREY_SHARE = 0.1


def augment(images: Tensor, noise: Tensor, size: int) -> Tensor:
    """A random resized crop, flip and colour jitter of uint8 [B, H, W, 3], as float [B, 3, size, size] in 0..1.

    `noise` is [B, NOISE], uniform in 0..1, and decides everything: the same noise gives the same views.
    """
    crop_noise, colour_noise = noise.to(images.device, torch.float32).split([5, 4], dim=1)
    return _jitter(_crop(images.permute(0, 3, 1, 2) / 255, crop_noise, size), colour_noise)


def _crop(pixels: Tensor, noise: Tensor, size: int) -> Tensor:
    area, aspect, x, y, flip = noise[:, :, None].unbind(1)
    area = MIN_AREA + (1 - MIN_AREA) * area
    # The crop's width over its height, each as a share of the image's, limited so that the crop fits.
    stretch = torch.exp((2 * aspect - 1) * math.log(MAX_ASPECT)) * (pixels.shape[2] / pixels.shape[3])
    stretch = stretch.clamp(area, 1 / area)
    width, height = (area * stretch).sqrt(), (area / stretch).sqrt()

    centres = (2 * torch.arange(size, device=pixels.device) + 1) / size - 1
    columns = (2 * x - 1) * (1 - width) + torch.where(flip < 0.5, width, -width) * centres
    rows = (2 * y - 1) * (1 - height) + height * centres
    grid = torch.stack(torch.broadcast_tensors(columns[:, None, :], rows[:, :, None]), dim=-1)
    return F.grid_sample(pixels, grid, padding_mode="border", align_corners=False)


def _jitter(pixels: Tensor, noise: Tensor) -> Tensor:
    noise = noise[:, :, None, None, None]
    brightness, saturation, contrast = (1 + JITTER * (2 * noise[:, :3] - 1)).unbind(1)
    saturation = saturation * (noise[:, 3] >= GREY_SHARE)
    pixels = (pixels * brightness).clamp_(0, 1)
    grey = 0.299 * pixels[:, 0:1] + 0.587 * pixels[:, 1:2] + 0.114 * pixels[:, 2:3]
    pixels = torch.lerp(grey, pixels, saturation)
    return torch.lerp(grey.mean((2, 3), keepdim=True), pixels, contrast).clamp_(0, 1)
