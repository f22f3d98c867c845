"""Weighs the clues, then lets neighbours, groups and classes sway each image for a few rounds."""

import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from uota_fast.adapt.evidence import Evidence
from uota_fast.adapt.survey import FAR, smooth

ROUNDS = 3

Pairs = Mapping[str, Sequence[float] | Tensor]  # a term's weight, and what is added to it for an image that is alone


class Weights(NamedTuple):
    """Each sums to the log odds of a candidate against something unnamed. bench/fit.py writes weights.json."""

    clues: Pairs
    rounds: Pairs

    @classmethod
    def shipped(cls) -> "Weights":
        return cls(**json.loads(files("uota_fast.adapt").joinpath("weights.json").read_text()))


def believe(evidence: Evidence, weights: Weights) -> list[Tensor]:
    """Probabilities [n, concepts + 1] from the clues alone and after each round. The last column is the unnamed."""
    columns = F.pad(evidence.candidates, (0, 1), value=evidence.concepts)

    def weighed(terms: Mapping[str, Tensor], pairs: Pairs) -> Tensor:
        values = torch.stack(torch.broadcast_tensors(torch.ones(()), *terms.values()), dim=2)
        sums = values @ torch.stack([torch.as_tensor(pairs[name]) for name in ("constant", *terms)])
        return sums[..., 0] + evidence.alone * sums[..., 1]

    def belief(odds: Tensor) -> Tensor:
        return odds.new_zeros(len(odds), evidence.concepts + 1).scatter(1, columns, F.pad(odds, (0, 1)).softmax(1))

    odds = weighed(evidence.clues, weights.clues)
    beliefs = [belief(odds)]
    for _ in range(ROUNDS):
        beliefs.append(belief(weighed({"clues": odds, **_opinions(evidence, beliefs[-1])}, weights.rounds)))
    return beliefs


def _opinions(evidence: Evidence, belief: Tensor) -> dict[str, Tensor]:
    candidates, opinions = evidence.candidates, {}
    for voter, votes in (("neighbours", smooth(evidence.links, belief, FAR)), ("group", evidence.groups.pool(belief))):
        opinions[f"{voter}, for"] = (votes.gather(1, candidates) + 0.02).log() / 2 + 1
        opinions[f"{voter}, against"] = (votes[:, -1:] + 0.02).log() / 2 + 1
    sizes = belief[:, :-1].sum(0)
    leads = (belief.gather(1, candidates) * evidence.clues["family lead"]).flatten()
    excess = sizes.log1p() - sizes.log1p().mean()
    of_classes = {
        "class size": (sizes.log1p() - 3).asinh(),
        "larger than usual": excess.relu().tanh(),  # bounded, as a class may truly dominate
        "smaller than usual": (-excess).relu().asinh(),
        "members' lead": torch.zeros_like(sizes).index_add(0, candidates.flatten(), leads) / (sizes + 0.5),
    }
    opinions["unnamed share"] = 3 * belief[:, -1].mean() - 1.5
    return opinions | {name: values[candidates] for name, values in of_classes.items()}
