"""Stretching and whitening by a scatter matrix."""

import torch
from torch import Tensor


def power(scatter: Tensor, exponent: float, ridge: float) -> Tensor:
    """The matrix to this power, once its eigenvalues average 1 and have `ridge` added."""
    values, vectors = torch.linalg.eigh(scatter / scatter.trace().clamp_min(1e-30))
    values = values.clamp_min(0) / values.mean().clamp_min(1e-30)
    return (vectors * (values + ridge) ** exponent) @ vectors.T
