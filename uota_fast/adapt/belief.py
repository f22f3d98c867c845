"""Weighs the clues, then lets neighbours, groups and the classes' sizes sway each image for a few rounds."""

import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from uota_fast.adapt.evidence import MANY_CONCEPTS, Evidence
from uota_fast.adapt.survey import FAR, smooth

ROUNDS = 3
SIZE_TOLERANCE = 0.3  # classes whose log sizes are this close count as one size

Rows = Mapping[str, Sequence[float] | Tensor]


class Weights(NamedTuple):
    """A row for each term. Together they give a candidate's log odds against something unnamed.

    bench/fit.py writes weights.json.
    """

    clues: Rows  # a column for each of the evidence's gates
    votes: Rows  # likewise
    hidden: Rows  # a column for each hidden unit; the row "output" sums the units

    @classmethod
    def shipped(cls) -> "Weights":
        return cls(**json.loads(files("uota_fast.adapt").joinpath("weights.json").read_text()))


def believe(evidence: Evidence, weights: Weights) -> list[Tensor]:
    """Probabilities [n, candidates + 1] from the clues alone and after each round. The last column is the unnamed."""
    from_clues = odds = (_weighed(evidence.clues, weights.clues) * evidence.gates).sum(2)
    beliefs = [F.pad(odds, (0, 1)).softmax(1)]
    for _ in range(ROUNDS):
        belief = beliefs[-1].detach()  # fitting through the rounds is slower, and no better
        votes = _votes(evidence, belief)
        standing = {"clues": (from_clues / 2).asinh(), "last round": (odds.detach() / 2).asinh()}
        hidden = _weighed(standing | votes | _circumstances(evidence, belief), weights.hidden).tanh()
        odds = (_weighed({"clues": from_clues} | votes, weights.votes) * evidence.gates).sum(2)
        odds = odds + 2 * hidden @ torch.as_tensor(weights.hidden["output"])
        beliefs.append(F.pad(odds, (0, 1)).softmax(1))
    return beliefs


def by_concept(evidence: Evidence, belief: Tensor) -> Tensor:
    """The belief as [n, concepts + 1]."""
    columns = F.pad(evidence.candidates, (0, 1), value=evidence.concepts)
    return belief.new_zeros(len(belief), evidence.concepts + 1).scatter_(1, columns, belief)


def _weighed(terms: Mapping[str, Tensor], rows: Rows) -> Tensor:
    values = torch.stack(torch.broadcast_tensors(torch.ones(()), *terms.values()), dim=2)
    return values @ torch.stack([torch.as_tensor(rows[name]) for name in ("constant", *terms)])


def _votes(evidence: Evidence, belief: Tensor) -> dict[str, Tensor]:
    belief, votes = by_concept(evidence, belief), {}
    for voter, mean in (("neighbours", smooth(evidence.links, belief, FAR)), ("group", evidence.groups.pool(belief))):
        votes[f"{voter}, for"] = (mean.gather(1, evidence.candidates) + 0.02).log() / 2 + 1
        votes[f"{voter}, against"] = (mean[:, -1:] + 0.02).log() / 2 + 1
    return votes


def _circumstances(evidence: Evidence, belief: Tensor) -> dict[str, Tensor]:
    """Among classes of one size, a larger one has let a sibling in and a smaller one has lost members."""
    candidates, named = evidence.candidates, belief[:, :-1]

    def totals(values: Tensor) -> Tensor:
        return torch.zeros(evidence.concepts).index_add_(0, candidates.flatten(), values.flatten())

    sizes = totals(named)
    # A class is present if some image is sure of it. Scraps of belief in many absent ones must not add up.
    surest = torch.zeros_like(sizes).scatter_reduce_(0, candidates.flatten(), named.flatten(), "amax")
    logs, present = sizes.log1p(), surest**2 * sizes / (sizes + 1) + 1e-6
    # The usual size is the one that most classes share, so that a class which dominates does not move it.
    peers = present * ((-0.5 * ((logs[:, None] - logs) / SIZE_TOLERANCE) ** 2).exp() @ present)
    usual, themselves = peers @ logs / peers.sum(), present.square().sum()
    return {
        "class size": (logs - 3).asinh()[candidates],
        "size against the usual": (2 * (logs - usual)).asinh()[candidates],
        "evenness": 4 * (peers.sum() - themselves) / (present.sum() ** 2 - themselves + 2) - 1.5,
        "classes present": (present.sum().clamp_max(MANY_CONCEPTS) + 0.5).log() - 2,
        "members' lead": (totals(named * evidence.clues["family lead"]) / (sizes + 0.5))[candidates],
        "unnamed share": 3 * belief[:, -1].mean() - 1.5,
        "alone": 2 * evidence.gates[..., 1] - 0.5,
        "many images": evidence.clues["many images"],
        "many concepts": evidence.clues["many concepts"],
    }
