"""The report's 2-D map: exact t-SNE on a few hundred embeddings.

At this size dense products finish well before scikit-learn has been imported, and every `teach` redraws the map.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

PERPLEXITY = 30
EXAGGERATED_STEPS, PLAIN_STEPS = 60, 190


@contextmanager
def _one_thread() -> Iterator[None]:
    """Thousands of small steps lose more than they gain by threads, and far more on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_one_thread()
def lay_out(embeddings: Tensor) -> Tensor:
    """Positions [N, 2] within the unit square for embeddings [N, D]. Time and memory are quadratic in N."""
    points = embeddings.float() - embeddings.float().mean(0)
    generator = torch.Generator().manual_seed(0)
    # Two power iterations start the map near the main axes. The noise separates duplicates.
    axes = torch.randn(points.shape[1], 2, generator=generator)
    for _ in range(2):
        axes = torch.linalg.qr(points.T @ (points @ axes)).Q
    position = points @ axes
    position = position / position.norm().clamp_min(1e-12) + 1e-3 * torch.randn(len(points), 2, generator=generator)
    if len(points) > 2:
        position = _descend(1e-3 * position, _affinities(points))
    low, high = position.amin(0), position.amax(0)
    return 0.5 + (position - (low + high) / 2) / (high - low).clamp_min(1e-12)


def _affinities(points: Tensor) -> Tensor:
    count = len(points)
    perplexity = min(PERPLEXITY, max(1.5, (count - 1) / 4))
    distances = torch.cdist(points, points).square_().fill_diagonal_(math.inf)
    near, index = distances.topk(min(count - 1, 3 * PERPLEXITY), largest=False)
    near = near - near[:, :1]
    log_sharpness, step = torch.zeros(count, 1), 8.0
    for _ in range(16):
        weights = (-near * log_sharpness.exp()).softmax(1)
        log_sharpness += step * (torch.special.entr(weights).sum(1, keepdim=True) - math.log(perplexity)).sign()
        step /= 2
    # Denormal weights would slow every later step.
    affinity = torch.zeros(count, count).scatter_(1, index, weights * (weights > 1e-8))
    return (affinity + affinity.T) / (2 * count)


def _descend(position: Tensor, affinity: Tensor) -> Tensor:
    count = len(position)
    ones, velocity, gain = torch.ones(count, 1), torch.zeros_like(position), torch.ones_like(position)
    kernel, force = torch.empty_like(affinity), torch.empty_like(affinity)
    for step in range(EXAGGERATED_STEPS + PLAIN_STEPS):
        exaggeration, momentum = (6, 0.5) if step < EXAGGERATED_STEPS else (1, 0.8)
        norms = position.square().sum(1, keepdim=True)
        left, right = torch.cat([-2 * position, norms + 1, ones], 1), torch.cat([position, ones, norms], 1)
        torch.mm(left, right.T, out=kernel).reciprocal_().fill_diagonal_(0)  # 1 / (1 + distance²)
        torch.sub(affinity, kernel, alpha=1 / (exaggeration * kernel.sum().item()), out=force).mul_(kernel)
        pull = right[:, :3].T @ force
        gradient = pull[2, :, None] * position - pull[:2].T
        gain = torch.where(gradient * velocity < 0, gain + 0.2, gain * 0.8).clamp_min_(0.01)
        velocity = momentum * velocity - count / 2 * gain * gradient
        position = position + velocity
        position -= position.mean(0)
    return position
