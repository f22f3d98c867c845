"""Groups of images: texts propose them, and the images' own looks settle who belongs."""

import torch
from torch import Tensor

REACH = 3.0  # a noun starts to explain an image this many logits below the image's best noun
LOOKS = 35.0  # turns the cosine to a group's centre into a logit
SHRINK = 0.5  # pulls the centre of a small group towards nothing
ORDINARY = 0.7  # a likeness below this share of the usual one is no evidence of belonging
FEW = 4  # a group with fewer images has no look of its own
HALF_TRUST = 130
ROUNDS = 5


def cover(logits: Tensor, weights: Tensor, least: float, limit: int) -> Tensor:
    """Greedily, the columns that explain the weighted rows, while one more adds at least `least`."""
    explained = (logits - logits.amax(1, keepdim=True) + REACH).clamp_min_(0).mul_(weights[:, None])
    rows, columns = explained.nonzero().T
    values, best = explained[rows, columns], torch.zeros(len(logits))
    chosen: list[int] = []
    while len(chosen) < limit:
        gain, column = torch.zeros(logits.shape[1]).index_add_(0, columns, (values - best[rows]).clamp_min(0)).max(0)
        if gain < least:
            break
        chosen.append(int(column))
        best = torch.maximum(best, explained[:, column])
    return torch.tensor(chosen, dtype=torch.long)


def trust(images: int) -> float:
    """How much looks can be relied on. In a handful of images there are no groups to find, and the texts decide."""
    return images**2 / (images**2 + HALF_TRUST**2)


def settle(features: Tensor, logits: Tensor, chosen: Tensor, weight: float = 1.0) -> Tensor:
    """The posterior [n, groups] of a mixture over unit features: a group for each chosen column, then the strays.

    A row is compared with its group's centre without itself, or every odd image would confirm a group of one.
    Looks cannot speak for strays or for tiny groups, so these tie with the best group, up to an ordinary likeness.
    """
    prior = torch.cat([logits[:, chosen], logits.amax(1, keepdim=True) - REACH], dim=1)
    posterior = prior.softmax(1)
    for _ in range(ROUNDS):
        posterior = posterior.masked_fill(posterior < 1e-12, 0)  # denormal numbers are very slow to multiply
        sums = posterior.T @ features
        products = features @ sums.T
        lengths = (sums.square().sum(1) - 2 * posterior * products + posterior.square()).clamp_min(0).sqrt()
        likeness = (products - posterior) / (lengths + SHRINK)
        best = likeness.amax(1, keepdim=True)
        tie = best.clamp_max(ORDINARY * best.median())
        likeness = torch.maximum(likeness, tie * (posterior.sum(0) < FEW))
        likeness[:, -1:] = tie
        posterior = (prior + weight * trust(len(logits)) * LOOKS * likeness).softmax(1)
    return posterior
