import pytest
import torch
from torch.nn import functional as F

from uota_fast.adapt.cores import Cores
from uota_fast.adapt.evidence import _divide


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("seed", range(5))
def test_the_divide_leaves_the_least_variance_within_its_two_sides(seed):
    values = torch.cat([randn(20 + 9 * seed, seed=seed), 3 + randn(15, seed=seed + 9)])

    def within(threshold):
        sides = values[values <= threshold], values[values > threshold]
        return sum((side - side.mean()).square().sum() for side in sides)

    assert _divide(values) == min(values, key=within)


def test_a_core_is_the_most_typical_images_and_more_of_a_large_class():
    typicality = -20 * F.one_hot((torch.arange(230) < 200).long()) + randn(230, 2)
    cores, features = Cores.of(typicality), randn(230, 8, seed=1)
    seeds = cores.seeds(230)
    assert seeds.count_nonzero(0).tolist() == [30, 10]
    assert not seeds[200:, 0].any() and not seeds[:200, 1].any()
    torch.testing.assert_close(cores.centres(features), seeds.T @ features)
    torch.testing.assert_close(cores.own(typicality), (seeds * typicality).sum(0))
