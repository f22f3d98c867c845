"""All that is learnt of the surveyed images before the user's names are looked at."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from uota_fast.adapt.groups import find_groups
from uota_fast.adapt.peers import Likeness, Peers
from uota_fast.adapt.reading import Reading, read
from uota_fast.adapt.survey import Survey
from uota_fast.adapt.texts import Nouns
from uota_fast.adapt.topic import KIND_SHARPNESS
from uota_fast.adapt.views import Views, find_views

LOOKS_SHARPNESS, LOOKS_OWN = 4.0, 0.3


@dataclass(frozen=True)
class Study:
    survey: Survey
    reading: Reading
    views: Views
    peers: Peers
    looks: Tensor  # [n, D] the survey's features, smoothed; unit
    said: Tensor  # [n, D] the mean of each image's nouns
    gists: Tensor  # [n, D] the mean of their unit directions from the mean noun


def study(survey: Survey, nouns: Nouns) -> Study:
    reading = read(survey, nouns)
    views, embeddings = find_views(survey, reading, nouns), nouns.embeddings[reading.nouns]
    gists = views.smoothed.expected(F.normalize(embeddings - nouns.mean, dim=1))
    peers = Peers(
        survey.links,
        find_groups(survey, reading, nouns),
        Likeness.of(F.normalize(gists, dim=1), KIND_SHARPNESS, own=1),
        Likeness.of(survey.features, LOOKS_SHARPNESS, LOOKS_OWN),
    )
    looks = F.normalize(survey.smooth(survey.features), dim=1)
    said = views.smoothed.expected(embeddings) / views.smoothed.shares.sum(1, keepdim=True)
    return Study(survey, reading, views, peers, looks, said, gists)
