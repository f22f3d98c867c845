from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from uota_fast.active import experiment
from uota_fast.active.selection import STRATEGIES, Pool, select, transferable_clusters
from uota_fast.active.space import balanced_sample
from uota_fast.cli import active as cli


def pool_of(features, seed=0, classes=4, **changes):
    generator = torch.Generator().manual_seed(seed)
    probabilities = torch.randn(len(features), classes, generator=generator).softmax(1)
    nobody = torch.zeros(len(features), dtype=torch.bool)
    return replace(Pool(features, features, probabilities, ~nobody, nobody, lambda points: points[:, 0] + 1), **changes)


def test_the_command_offers_what_exists():
    assert tuple(STRATEGIES) == cli.STRATEGIES
    assert tuple(experiment.VARIANTS) == cli.VARIANTS


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_picks_are_new_distinct_and_repeatable(strategy):
    for seed in range(12):
        generator = torch.Generator().manual_seed(seed)
        count, kinds, budget = (int(torch.randint(1, top, (), generator=generator)) for top in (60, 30, 40))
        distinct = F.normalize(torch.randn(kinds, 3, generator=generator), dim=1)
        features = distinct[torch.randint(kinds, (count,), generator=generator)]  # with many duplicates
        asked, unknown = torch.rand(2, count, generator=generator) < torch.tensor([[seed / 11], [seed % 3 / 2]])
        pool = pool_of(features, seed, classes=1 + seed % 4, asked=asked, unknown=unknown)
        picked = select(strategy, pool, budget, seed)
        assert len(picked.unique()) == len(picked) == min(budget, int((~asked).sum()))
        assert not asked[picked].any()
        assert picked.equal(select(strategy, pool, budget, seed))


@pytest.mark.parametrize("strategy", ["coverage", "cntge", "kmeans", "coreset"])
def test_one_question_for_each_cluster_not_yet_asked_about(strategy, blobs):
    features, labels = blobs(range(7))
    features = F.normalize(features - features.mean(0), dim=1)
    asked = labels < 2
    picked = select(strategy, pool_of(features, asked=asked), 5, 0)
    assert sorted(labels[picked].tolist()) == [2, 3, 4, 5, 6]


def test_coverage_is_exactly_greedy(blobs):
    features, _ = blobs(range(5), each=12)
    features = F.normalize(features - features.mean(0), dim=1)
    nearness, expected = (features @ features.T).clamp_min(0) ** 2, []
    cover = torch.zeros(len(features))
    for _ in range(5):
        expected.append(int(torch.maximum(nearness, cover).sum(1).argmax()))
        cover = torch.maximum(cover, nearness[expected[-1]])
    assert select("coverage", pool_of(features), 5, 0).tolist() == expected


def test_margin_takes_the_closest_calls():
    probabilities = torch.tensor([[0.9, 0.1, 0.0], [0.4, 0.35, 0.25], [0.5, 0.5, 0.0], [0.6, 0.2, 0.2]])
    assert select("margin", pool_of(torch.eye(4), probabilities=probabilities), 3, 0).tolist() == [2, 1, 3]


def test_badge_passes_over_images_without_a_gradient(blobs):
    features, labels = blobs(range(4))
    probabilities = torch.where(labels[:, None] == 3, torch.tensor([0.6, 0.4]), torch.tensor([1.0, 0.0]))
    assert (labels[select("badge", pool_of(features, probabilities=probabilities), 10, 0)] == 3).all()


def test_cntge_sets_aside_the_clusters_whose_centre_passes_beta():
    features = torch.eye(3).repeat_interleave(10, 0)
    pool = pool_of(features, transfer=lambda points: points @ torch.tensor([1.6, 1.4, 0.2]))
    shared, centres = transferable_clusters(pool, 3, 0)
    assert shared.tolist() == list(range(10))
    assert centres.equal(features[:10])
    assert (select("cntge", pool, 15, 0) >= 10).all()


def test_a_balanced_sample_keeps_small_groups_whole():
    group = torch.tensor([5] * 100 + [-1] * 3 + [2] * 40)
    picked = balanced_sample(group, 23, torch.Generator().manual_seed(0))
    assert [int((group[picked] == value).sum()) for value in (5, -1, 2)] == [10, 3, 10]
