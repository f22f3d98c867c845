"""Rounding to 8 bits with no calibration data.

A few channels of CLIP's activations are far larger than the rest and would use up the 8 bits. An orthogonal
rotation spreads them over all channels, and is free where it can be folded into the weights on both sides.
"""

import torch
from torch import Tensor
from torch.nn import functional as F


def rotate(x: Tensor, group: int) -> Tensor:
    """Mix each run of `group` values of the last axis: fixed random signs, then a Hartley transform."""
    signs = 2.0 * torch.randint(2, (group,), generator=torch.Generator().manual_seed(0)) - 1
    spectrum = torch.fft.fft(x.unflatten(-1, (-1, group)) * signs, norm="ortho")
    return (spectrum.real - spectrum.imag).flatten(-2)


def rotate_stream(x: Tensor) -> Tensor:
    """A rotation of the whole last axis that leaves (1, ..., 1) in place, and so commutes with LayerNorm."""
    width = x.shape[-1]
    ones = torch.ones(width)
    mirror = F.normalize(rotate(ones, width) - ones, dim=0)
    x = rotate(x, width)
    return x - 2 * (x * mirror).sum(-1, keepdim=True) * mirror


def quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """int8 [out, in] and a scale for each output.

    CPUs without VNNI add two neighbouring uint8 x int8 products in a saturating int16. Keeping each pair's sum
    within 128 makes that exact (255 x 128 < 2^15), so every CPU computes the same integers.
    """
    pairs = F.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2))
    largest = torch.maximum(weight.abs().amax(1), (pairs[..., 0] + pairs[..., 1]).abs().amax(1))
    scale = (largest / 127).clamp(min=torch.finfo(torch.float32).tiny)
    return (weight / scale[:, None]).round().to(torch.int8), scale
