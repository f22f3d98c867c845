"""The first, simple anchor rule: a baseline for bench/accuracy.py. Dense and quadratic.

All inputs are unit CLIP embeddings: images [N, D], classes [K, D], nouns [V, D].
"""

import torch
import torch.nn.functional as F

from uota_fast.model.verdict import UNKNOWN


def smooth(images, neighbours=10, rounds=3, weight=0.7):
    centred = F.normalize(images - images.mean(0), dim=1)
    similarity, index = (centred @ centred.T).topk(neighbours + 1)
    graph = torch.zeros(len(images), len(images)).scatter_(1, index, similarity.clamp_min(0) ** 3)
    graph = F.normalize(graph + graph.T, p=1, dim=1)
    smoothed = images
    for _ in range(rounds):
        smoothed = weight * graph @ smoothed + (1 - weight) * images
    return F.normalize(smoothed, dim=1)


def rival_nouns(class_logits, noun_logits, margin):
    """Indices of the nouns that explain many images better than any class name does."""
    n, k = class_logits.shape
    candidates = noun_logits.topk(5).indices.unique()
    logits = noun_logits[:, candidates]
    best, label = class_logits.max(1)

    # A noun that wins a class's most typical images is an alias of it ("mountain bike"), not a rival.
    typicality = best - logits.logsumexp(1) + 0.5 * (best - class_logits.mean(1))
    rival = torch.ones(len(candidates), dtype=torch.bool)
    for c in label.unique():
        members = (label == c).nonzero()[:, 0]
        core = members[typicality[members].topk(min(len(members), max(3, int(0.15 * n / max(k, 10))))).indices]
        rival &= (logits[core] > best[core, None]).float().mean(0) <= 0.3
    candidates, logits = candidates[rival], logits[:, rival] - margin

    chosen = []
    while len(chosen) < 100:
        gain, j = (logits - best[:, None]).clamp_min(0).sum(0).max(0)
        if gain < max(5, n / 200):
            break
        chosen.append(j.item())
        best = torch.maximum(best, logits[:, j])
    return candidates[chosen]


def assign(images, classes, nouns, margin=2.0):
    """A class index or UNKNOWN for each image: text gives the prior, visual centroids refine it."""
    smoothed = smooth(images)
    class_logits, noun_logits = 100 * smoothed @ classes.T, 100 * smoothed @ nouns.T
    rivals = noun_logits[:, rival_nouns(class_logits, noun_logits, margin)] - margin
    prior = torch.cat([class_logits, rivals], 1).log_softmax(1)
    centred, posterior = F.normalize(images - images.mean(0), dim=1), prior.exp()
    for _ in range(10):
        posterior = (prior + 30 * centred @ F.normalize(posterior.T @ centred, dim=1).T).softmax(1)
    known = posterior[:, : len(classes)]
    return torch.where(known.sum(1) > 0.5, known.argmax(1), UNKNOWN)
