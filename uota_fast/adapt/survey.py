"""A sample of the collection as a neighbour graph. All that is quadratic happens here, at a bounded size."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from uota_fast.adapt.scatter import power
from uota_fast.adapt.texts import Nouns
from uota_fast.adapt.topic import find_topic

CHUNK = 2048
DUPLICATE = 0.92  # cosine about the collection's mean, from which two images count as one
ONE_WAY = 0.1  # the weight of a link that is not returned: mostly from a small group to a large one
NEAR, FAR = (3, 0.7), (8, 0.9)  # rounds of smoothing, and the share that comes from the neighbours in each
KNEE = 0.02  # a direction with more than this share of the variance counts up to double
PAIRS = 5  # neighbours whose differences show what does not matter
CROWD = 0.02  # the cosine distance within which images share one vote on the mean


@dataclass(frozen=True)
class Survey:
    images: Tensor  # [n, D] unit; each stands for itself and its near duplicates
    mean: Tensor  # [D]
    metric: Tensor  # [D, D]
    features: Tensor  # [n, D] the images under the metric, unit
    links: Tensor  # [n, n] sparse; each row sums to 1
    density: Tensor  # [n] the mean cosine to the neighbours
    sameness: float  # 0 for a mixed collection, 1 where one kind of thing fills it

    def smooth(self, values: Tensor, reach: tuple[int, float] = NEAR) -> Tensor:
        return smooth(self.links, values, reach)


def smooth(links: Tensor, values: Tensor, reach: tuple[int, float]) -> Tensor:
    """Each row averaged with its neighbourhood."""
    (rounds, flow), smoothed = reach, values
    (rows, columns), weights = links.indices(), links.values()
    starts = torch.searchsorted(rows, torch.arange(len(values)))
    for _ in range(rounds):  # `links @ smoothed`, nearly three times as fast with many columns
        smoothed = F.embedding_bag(columns, smoothed, starts, mode="sum", per_sample_weights=weights)
        smoothed.lerp_(values, 1 - flow)
    return smoothed


def survey(sample: Tensor, nouns: Nouns, neighbours: int) -> Survey:
    images = _merge_duplicates(sample.float())
    topic = find_topic(images, nouns)
    metric = _metric(images - topic.mean, topic.meaning)
    features = F.normalize((images - topic.mean) @ metric, dim=1)
    similarity, index = _nearest(features, neighbours)
    density = similarity[:, 1:].sum(1) / max(1, similarity.shape[1] - 1)
    # Beside one large kind, the few other images have no like ones, and must not be blended with their neighbours.
    links = _links(similarity.clamp_min(0) ** (3 + 2 * topic.sameness), index)
    return Survey(images, topic.mean, metric, features, links, density, topic.sameness)


def _balanced_mean(images: Tensor) -> Tensor:
    """The plain mean would sit inside a group that outnumbers the others, and leave it no direction of its own."""
    crowds = torch.cat([(chunk @ images.T).sub_(1).div_(CROWD).exp_().sum(1) for chunk in images.split(CHUNK)])
    return F.normalize(1 / crowds.clamp_min(1), p=1, dim=0) @ images


def _merge_duplicates(images: Tensor) -> Tensor:
    """Copies would be each other's only neighbours, and would count as a crowd."""
    centred = F.normalize(images - _balanced_mean(images), dim=1)
    leader = torch.full((len(images),), -1).numpy()
    for start in range(0, len(images), CHUNK):
        for row, alike in enumerate((centred[start : start + CHUNK] @ centred.T > DUPLICATE).numpy(), start):
            if leader[row] < 0:
                leader[alike & (leader < 0)] = row
                leader[row] = row
    leaders, groups = torch.from_numpy(leader).unique(return_inverse=True)
    return F.normalize(images.new_zeros(len(leaders), images.shape[1]).index_add_(0, groups, images), dim=1)


def _nearest(features: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Similarities and indices, nearest first, starting with the row itself."""
    found = [(chunk @ features.T).topk(min(count + 1, len(features))) for chunk in features.split(CHUNK)]
    return torch.cat([part.values for part in found]), torch.cat([part.indices for part in found])


def _metric(centred: Tensor, meaning: Tensor) -> Tensor:
    """Shrinks the directions in which neighbours differ (pose, light, background), then stretches the main ones."""
    metric, stretched = meaning, F.normalize(centred @ meaning, dim=1)
    ridge = 0.6 + 0.5 * (len(meaning) / len(centred)) ** 2  # among few images, neighbours differ in what they show
    for _ in range(2):
        scatter = torch.zeros_like(meaning)
        for neighbour in _nearest(F.normalize(centred @ metric, dim=1), PAIRS)[1].T[1:]:
            difference = stretched - stretched[neighbour]
            scatter += difference.T @ difference
        metric = meaning @ power(scatter, -0.6, ridge)
    features = F.normalize(centred @ metric, dim=1)
    shares, directions = torch.linalg.eigh(features.T @ features / len(features))
    shares = shares.clamp_min(0)
    return metric @ (directions * (1 + shares / (shares + KNEE)).sqrt()) @ directions.T


def _links(affinity: Tensor, index: Tensor) -> Tensor:
    size = len(index)
    rows = torch.arange(size)[:, None].expand_as(index)
    returned = (index[index] == rows[..., None]).any(2)
    weights = (affinity * (returned / 2 + ONE_WAY)).flatten()
    pairs, itself = torch.stack([rows.flatten(), index.flatten()]), torch.arange(size).expand(2, -1)
    pairs = torch.cat([pairs, pairs.flip(0), itself], dim=1)
    weights = torch.cat([weights, weights, torch.full((size,), 1e-6)])  # a lone image has no direction from the mean
    weights /= torch.zeros(size).index_add_(0, pairs[0], weights)[pairs[0]]
    with torch.sparse.check_sparse_tensor_invariants(False):  # torch 2.11 warns unless it is told in this way
        return torch.sparse_coo_tensor(pairs, weights, (size, size)).coalesce()
