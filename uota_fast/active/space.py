"""The geometry that selection and prototypes share: neighbours, whitening and clusters of unit features."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from uota_fast.adapt.survey import smooth

NEIGHBOURS = 10
DIFFUSION = 0.9  # the share of its neighbours in a smoothed image
ROUNDS = 10


def neighbour_graph(features: Tensor) -> Tensor:
    """A sparse [n, n] matrix that averages each image's neighbours."""
    count = len(features)
    found = [(part @ features.T).topk(min(NEIGHBOURS + 1, count)) for part in features.split(1024)]
    similarity, column = (torch.cat(parts).flatten() for parts in zip(*found, strict=True))
    row = torch.arange(count).repeat_interleave(len(column) // count)
    # An image's own small weight leaves it in place when nothing is near.
    weight = torch.where(row == column, 1e-3, similarity.clamp_min(0) ** 3).repeat(2)
    edges = torch.stack([torch.cat([row, column]), torch.cat([column, row])])
    degree = torch.zeros(count).index_add_(0, edges[0], weight).clamp_min(1e-12)
    with torch.sparse.check_sparse_tensor_invariants(False):
        return torch.sparse_coo_tensor(edges, weight / degree[edges[0]], (count, count)).coalesce()


def smoothed(features: Tensor) -> Tensor:
    """Unit features diffused over their neighbour graph, so that the views of one thing draw together."""
    return F.normalize(smooth(neighbour_graph(features), features, (ROUNDS, DIFFUSION)), dim=1)


def whitening(features: Tensor, width: int | None = None) -> Tensor:
    """A [D, width] map that damps what differs between neighbours, such as pose and background."""
    basis = torch.eye(features.shape[1])
    if width is not None and width < features.shape[1]:
        basis = torch.linalg.svd(features, full_matrices=False).Vh[:width].T
    reduced = features @ basis
    residual = reduced - 0.8 * F.normalize(neighbour_graph(features) @ reduced, dim=1)
    variance, axes = torch.linalg.eigh(residual.T @ residual)
    variance = variance.clamp_min(0) / variance.mean().clamp_min(1e-12)
    return basis @ (axes * (variance + 1).rsqrt())


def sums(features: Tensor, group: Tensor, groups: int) -> Tensor:
    return torch.zeros(groups, features.shape[1]).index_add_(0, group, features)


def centres(features: Tensor, group: Tensor, groups: int) -> Tensor:
    """The unit mean of each group; zero where it is empty."""
    return F.normalize(sums(features, group, groups), dim=1)


def clusters(features: Tensor, count: int, seed: int) -> Tensor:
    """A cluster index below `count` for each unit feature, by k-means."""
    if count >= len(features):
        return torch.arange(len(features))
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # duplicates may leave clusters empty
        fitted = KMeans(count, n_init=1, max_iter=30, random_state=seed % 2**32).fit(features.numpy())
    return torch.from_numpy(fitted.labels_).long()


def balanced_sample(group: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """Up to `size` sorted indices, as evenly from each group as the groups' sizes allow."""
    shuffled = torch.randperm(len(group), generator=generator)
    ordered, order = group[shuffled].sort(stable=True)
    turn = torch.empty_like(order)
    turn[order] = torch.arange(len(group)) - torch.searchsorted(ordered, ordered)
    return shuffled[turn.argsort(stable=True)[:size]].sort().values
