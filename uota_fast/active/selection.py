"""Which images to ask about. Every strategy serves both the source-free mode and AUAN."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from uota_fast.active.space import centres, clusters

SURELY_SHARED = 1.5  # beta: the transfer score above which CNTGE takes a cluster to be of a source class
CANDIDATES = 2048
SEEDING_TRIALS = 32
SETTLED_WEIGHT = 0.2  # how much an image with a sure label counts beside an unknown one


@dataclass(frozen=True)
class Pool:
    features: Tensor  # [n, D], unit
    hidden: Tensor  # [n, H]: what the classifier's last layer takes
    probabilities: Tensor  # [n, C]: what it gives
    unknown: Tensor  # [n] bool: the classifier has no class for the image
    asked: Tensor  # [n] bool
    transfer: Callable[[Tensor], Tensor]  # the transfer score, in [0, 2], of points in the space of `features`


@torch.no_grad()
def select(strategy: str, pool: Pool, budget: int, seed: int) -> Tensor:
    """The indices of `budget` different images never asked about, or of all that are left."""
    budget = min(budget, int((~pool.asked).sum()))
    if not budget:
        return torch.zeros(0, dtype=torch.long)
    return STRATEGIES[strategy](pool, budget, torch.Generator().manual_seed(seed))


def transferable_clusters(pool: Pool, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """CNTGE's first step: the unasked images whose cluster is surely of a source class, and that cluster's centre."""
    rows = (~pool.asked).nonzero()[:, 0]
    if not len(rows):
        return rows, pool.features[rows]
    cluster = clusters(pool.features[rows], count, seed)
    centre = centres(pool.features[rows], cluster, count)
    sure = (pool.transfer(centre) > SURELY_SHARED)[cluster]
    return rows[sure], centre[cluster[sure]]


def _coverage(pool: Pool, budget: int, generator: torch.Generator) -> Tensor:
    """Greedy facility location: each pick is near the most unknown or doubtful images that nothing covers yet."""
    features = pool.features
    candidates = _random(pool, max(CANDIDATES, 3 * budget // 2), generator)
    weight = SETTLED_WEIGHT + torch.where(pool.unknown, 1.0, 1 - _margins(pool))
    label = pool.probabilities.argmax(1)[~pool.unknown]
    class_centres = centres(features[~pool.unknown], label, pool.probabilities.shape[1])
    cover = _best_similarity(features, torch.cat([features[pool.asked], class_centres])).clamp_min(0) ** 2
    nearness = (features @ features[candidates].T).clamp_min_(0).square_()  # [n, candidates]
    gain = weight @ (nearness - cover[:, None]).clamp_min_(0)
    chosen = []
    for _ in range(budget):
        best = int(gain.argmax())
        chosen.append(best)
        rows = (nearness[:, best] > cover).nonzero()[:, 0]
        before, after = cover[rows, None], nearness[rows, best, None]
        gain -= weight[rows] @ (nearness[rows].clamp(before, after) - before)
        gain[best], cover[rows] = -torch.inf, after[:, 0]
    return candidates[chosen]


def _kmeans(pool: Pool, budget: int, generator: torch.Generator) -> Tensor:
    """The image nearest to each k-means centre."""
    rows = (~pool.asked).nonzero()[:, 0]
    features = pool.features[rows]
    similarity = centres(features, clusters(features, budget, generator.initial_seed()), budget) @ features.T
    chosen = []
    for to_centre in similarity:
        chosen.append(int(to_centre.argmax()))
        similarity[:, chosen[-1]] = -torch.inf
    return rows[chosen]


def _random(pool: Pool, budget: int, generator: torch.Generator) -> Tensor:
    rows = (~pool.asked).nonzero()[:, 0]
    return rows[torch.randperm(len(rows), generator=generator)[:budget]]


def _margin(pool: Pool, budget: int, generator: torch.Generator) -> Tensor:
    """The images whose two likeliest classes are closest."""
    return _margins(pool).masked_fill(pool.asked, torch.inf).argsort(stable=True)[:budget]


def _coreset(pool: Pool, budget: int, generator: torch.Generator) -> Tensor:
    """Greedy k-centres: always the image farthest from all that were asked about."""
    hidden = F.normalize(pool.hidden, dim=1)
    nearest = _best_similarity(hidden, hidden[pool.asked]).masked_fill(pool.asked, torch.inf)
    chosen: list[int] = []
    for _ in range(budget):
        chosen.append(int(nearest.argmin() if chosen or pool.asked.any() else _random(pool, 1, generator)))
        nearest = torch.maximum(nearest, hidden @ hidden[chosen[-1]])
        nearest[chosen[-1]] = torch.inf
    return torch.tensor(chosen)


def _badge(pool: Pool, budget: int, generator: torch.Generator) -> Tensor:
    return _seed_gradients(pool, pool.probabilities.argmax(1), (~pool.asked).nonzero()[:, 0], budget, generator)


def _cntge(pool: Pool, budget: int, generator: torch.Generator) -> Tensor:
    """Gradient seeding among the images outside the transferable clusters, then inside them if those run out."""
    shared, _ = transferable_clusters(pool, budget, generator.initial_seed())
    rest = (~pool.asked).index_fill(0, shared, False).nonzero()[:, 0]
    # L_div leaves a rejected image's likeliest class to chance, so all such images share a label of their own.
    label = pool.probabilities.argmax(1).masked_fill(pool.unknown, pool.probabilities.shape[1])
    if len(rest) >= budget:
        return _seed_gradients(pool, label, rest, budget, generator)
    return torch.cat([rest, _seed_gradients(pool, label, shared, budget - len(rest), generator)])


def _seed_gradients(pool: Pool, label: Tensor, rows: Tensor, budget: int, generator: torch.Generator) -> Tensor:
    """Greedy k-means++ seeding on the last layer's gradients, with the images asked about earlier as first seeds."""
    error = F.pad(pool.probabilities, (0, 1))
    error[torch.arange(len(label)), label] -= 1
    length = error.square().sum(1) * pool.hidden.square().sum(1)
    own_error, own_hidden = error[rows], pool.hidden[rows]

    def distances(seeds: Tensor) -> Tensor:  # a gradient is an outer product, so it never needs to be formed
        products = (error[seeds] @ own_error.T) * (pool.hidden[seeds] @ own_hidden.T)
        return (length[seeds, None] + length[rows] - 2 * products).clamp_min(1e-20)

    distance = length[rows].clamp_min(1e-20)  # zero is a seed too: an image without a gradient teaches nothing
    for seeds in pool.asked.nonzero()[:, 0].split(1024) if pool.asked.any() else ():
        distance = torch.minimum(distance, distances(seeds).amin(0))
    chosen = []
    for _ in range(budget):
        trials = torch.multinomial(distance, SEEDING_TRIALS, replacement=True, generator=generator)
        outcomes = torch.minimum(distance, distances(rows[trials]))
        best = outcomes.sum(1).argmin()
        chosen.append(int(trials[best]))
        distance = outcomes[best].index_fill(0, trials[best], 0)
    return rows[chosen]


def _margins(pool: Pool) -> Tensor:
    top = F.pad(pool.probabilities, (0, 1)).topk(2).values
    return top[:, 0] - top[:, 1]


def _best_similarity(features: Tensor, others: Tensor) -> Tensor:
    best = torch.full((len(features),), -1.0)
    for part in others.split(1024) if len(others) else ():
        best = torch.maximum(best, (features @ part.T).amax(1))
    return best


STRATEGIES: dict[str, Callable[[Pool, int, torch.Generator], Tensor]] = {
    "coverage": _coverage,
    "cntge": _cntge,
    "kmeans": _kmeans,
    "badge": _badge,
    "coreset": _coreset,
    "margin": _margin,
    "random": _random,
}
