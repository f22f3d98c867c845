"""All that is learnt of the surveyed images before the user's names are looked at."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from uota_fast.adapt.groups import Groups, find_groups
from uota_fast.adapt.reading import Reading, read
from uota_fast.adapt.survey import Survey
from uota_fast.adapt.texts import Nouns
from uota_fast.adapt.views import Views, find_views


@dataclass(frozen=True)
class Study:
    survey: Survey
    reading: Reading
    views: Views
    groups: Groups
    looks: Tensor  # [n, D] the survey's features, smoothed; unit


def study(survey: Survey, nouns: Nouns) -> Study:
    reading = read(survey, nouns)
    views, looks = find_views(survey, reading, nouns), F.normalize(survey.smooth(survey.features), dim=1)
    return Study(survey, reading, views, find_groups(survey, reading, nouns), looks)
