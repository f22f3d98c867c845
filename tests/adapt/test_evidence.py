import pytest
import torch
from torch.nn import functional as F

from uota_fast.adapt import peers
from uota_fast.adapt.cores import Cores
from uota_fast.adapt.evidence import _divide
from uota_fast.adapt.peers import Likeness
from uota_fast.adapt.survey import smooth


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("seed", range(5))
def test_the_divide_leaves_the_least_variance_within_its_two_sides(seed):
    values = torch.cat([randn(20 + 9 * seed, seed=seed), 3 + randn(15, seed=seed + 9)])

    def within(threshold):
        sides = values[values <= threshold], values[values > threshold]
        return sum((side - side.mean()).square().sum() for side in sides)

    assert _divide(values) == min(values, key=within)


@pytest.mark.parametrize(("landmarks", "tolerance"), [(1024, 1e-5), (100, 0.03)])
def test_landmarks_stand_for_all_images_in_an_average(monkeypatch, landmarks, tolerance):
    monkeypatch.setattr(peers, "LANDMARKS", landmarks)
    kinds = torch.arange(600) // 200
    features = F.normalize(randn(3, 32)[kinds] + 0.3 * randn(600, 32, seed=1), dim=1)
    values, columns = F.one_hot(kinds).float(), torch.stack([kinds, (kinds + 1) % 3], dim=1)
    weights = (3 * (features @ features.T - 1)).exp().fill_diagonal_(0.5)
    expected = (F.normalize(weights, p=1, dim=1) @ values).gather(1, columns)
    found = Likeness.of(features, sharpness=3, own=0.5).average(values, columns)
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def test_a_core_is_the_most_typical_images_and_more_of_a_large_class():
    typicality = -20 * F.one_hot((torch.arange(230) < 200).long()) + randn(230, 2)
    cores, features = Cores.of(typicality), randn(230, 8, seed=1)
    seeds = cores.seeds(230)
    assert seeds.count_nonzero(0).tolist() == [30, 10]
    assert not seeds[200:, 0].any() and not seeds[:200, 1].any()
    torch.testing.assert_close(cores.centres(features), seeds.T @ features)
    torch.testing.assert_close(cores.own(typicality), (seeds * typicality).sum(0))


def test_smoothing_repeats_the_product_with_the_links():
    links, values = randn(30, 30).relu().square() / 15, randn(4, 30, seed=1).T
    expected = 0.7 * links @ (0.7 * links @ values + 0.3 * values) + 0.3 * values
    torch.testing.assert_close(smooth(links.to_sparse(), values, (2, 0.7)), expected)
