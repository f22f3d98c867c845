"""Weighs the clues, then lets each image's neighbours, its group and the classes' sizes sway it."""

import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from uota_fast.adapt.evidence import MANY_CONCEPTS, Evidence
from uota_fast.adapt.survey import FAR, smooth

NEAREST = (1, 0.9)  # one round of smoothing
SIZE_TOLERANCE = 0.3  # classes whose log sizes are this close count as one size

Rows = Mapping[str, Sequence[float]]


class Round(NamedTuple):
    """A row for each term that the round reads. Together they give a candidate's log odds against something unnamed."""

    linear: Rows  # a column for each of the evidence's gates
    hidden: Rows  # a column for each hidden unit
    output: Sequence[float]  # sums the units

    def odds(self, terms: Mapping[str, Tensor], gates: Tensor) -> Tensor:
        linear, hidden = (stacked(terms, list(rows)) @ torch.tensor(list(rows.values())) for rows in self[:2])
        return combined(linear, gates, hidden, torch.tensor(self.output))


def shipped_rounds() -> list[Round]:
    """bench/fit.py writes weights.json."""
    return [Round(**rows) for rows in json.loads(files("uota_fast.adapt").joinpath("weights.json").read_text())]


def believe(evidence: Evidence, rounds: Sequence[Round]) -> Tensor:
    """Probabilities [n, concepts + 1]. The last column is the unnamed."""
    odds: list[Tensor] = []
    for weights in rounds:
        odds.append(weights.odds(terms_after(odds, evidence), evidence.gates))
    return _by_concept(evidence, probabilities(odds[-1]))


def probabilities(odds: Tensor) -> Tensor:
    """Of the candidates and, last, of something unnamed."""
    return F.pad(odds, (0, 1)).softmax(1)


def terms_after(odds: Sequence[Tensor], evidence: Evidence) -> dict[str, Tensor]:
    """All that a round may read, given the odds of those before it."""
    terms = {"constant": torch.ones(evidence.candidates.shape)} | evidence.clues
    if not odds:
        return terms
    belief = probabilities(odds[-1])
    standing = {
        "odds": odds[-1].clamp(-12, 12) / 3,
        "last round": (odds[-1] / 2).asinh(),
        "first round": (odds[0] / 2).asinh(),
    }
    return terms | standing | _votes(evidence, belief) | _circumstances(evidence, belief)


def stacked(terms: Mapping[str, Tensor], names: Sequence[str]) -> Tensor:
    """[n, candidates, names]."""
    return torch.stack([terms[name].expand_as(terms["constant"]) for name in names], dim=2)


def combined(linear: Tensor, gates: Tensor, hidden: Tensor, output: Tensor) -> Tensor:
    return (linear * gates).sum(2) + hidden.tanh() @ output


def _by_concept(evidence: Evidence, belief: Tensor) -> Tensor:
    return belief.new_zeros(len(belief), evidence.concepts + 1).scatter_(1, _columns(evidence), belief)


def _columns(evidence: Evidence) -> Tensor:
    return F.pad(evidence.candidates, (0, 1), value=evidence.concepts)


def _votes(evidence: Evidence, belief: Tensor) -> dict[str, Tensor]:
    belief, columns, votes = _by_concept(evidence, belief), _columns(evidence), {}
    for voter, mean in (
        ("nearest", smooth(evidence.links, belief, NEAREST)),
        ("neighbours", smooth(evidence.links, belief, FAR)),
        ("group", evidence.groups.pool(belief)),
    ):
        vote = (mean.gather(1, columns) + 0.02).log() / 2 + 1
        votes[f"{voter}, for"], votes[f"{voter}, against"] = vote.tensor_split([-1], dim=1)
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
        "class share": (4 * sizes / len(named) - 1)[candidates],
    }
