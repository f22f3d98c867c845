import math

import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, confusion_matrix, roc_auc_score

from uota_fast.evaluate.confusion import MAX_CLASSES, MAX_MISTAKES, confusion, worst_mistakes
from uota_fast.evaluate.metrics import Scores, mean_class_accuracy, score
from uota_fast.evaluate.separation import mmd, proxy_a_distance


def test_a_case_worked_by_hand():
    # Class 0: 3 of 4. Class 2: 0 of 1, rejected. Class 1 has no images. Unknown: 1 of 2.
    scores = score([0, 0, 0, 0, 2, -1, -1], [0, 0, 0, 1, -1, -1, 0], [0.9, 0.9, 0.9, 0.5, 0.1, 0.2, 0.5])
    assert scores == Scores(pytest.approx(2 * 37.5 * 50 / 87.5), 37.5, 50, 75)
    assert scores.headline == scores.hos


def test_what_the_images_do_not_define_is_none():
    assert score([0, 1], [0, -1], [1, 0]) == Scores(None, 50, None, None)
    assert score([0, 1], [0, -1]).headline == 50
    assert score([-1, -1], [0, -1], [1, 0]) == Scores(None, None, 50, None)
    assert score([0, -1], [-1, 0]) == Scores(0, 0, 0, None)
    for truth, label in (([], []), ([0], [0, 0])):
        with pytest.raises(ValueError, match="one value for each"):
            score(truth, label)


@pytest.mark.parametrize("seed", range(10))
def test_agrees_with_scikit_learn(seed):
    random = np.random.default_rng(seed)
    truth, label = random.integers(-1, 5, (2, 200))
    known = random.integers(0, 7, 200) / 7  # many ties
    assert score(*map(torch.tensor, (truth, label, known))).auroc == pytest.approx(
        100 * roc_auc_score(truth >= 0, known)
    )
    assert mean_class_accuracy(truth, label) == pytest.approx(100 * balanced_accuracy_score(truth, label))
    expected = confusion_matrix(truth, label, labels=[0, 1, 2, 3, 4, -1])
    assert confusion(list("abcde"), truth, label).counts == expected.tolist()


def test_a_large_confusion_matrix_keeps_the_confused_classes_and_every_image():
    truth = np.array([*range(100), -1, 70, 70])
    label = np.array([*range(100), -1, 90, -1])
    matrix = confusion([f"c{index}" for index in range(100)], truth, label)
    assert matrix.names[-4:] == ["c70", "c90", f"{100 - MAX_CLASSES} more", "unknown"]
    assert matrix.counts[-4][-4:] == [1, 1, 0, 1]
    assert (np.sum(matrix.counts), sum(matrix.right)) == (103, 101)


def test_one_mix_up_does_not_crowd_out_the_others():
    truth, label = np.array([0] * 200 + [1, 1]), np.array([1] * 200 + [-1, 1])
    rows = worst_mistakes(["a"] * 200 + ["b", "b"], truth, label, np.linspace(1, 0.5, 202))
    assert rows == [*range(MAX_MISTAKES - 1), 200]


def test_distances_between_two_points_and_within_one_cloud():
    here, there = torch.zeros(30, 4), torch.ones(50, 4)
    assert mmd(here, there) == pytest.approx(math.sqrt(2 - 2 * math.exp(-0.5)))
    assert proxy_a_distance(here, there) == 2
    assert mmd(here, here) == 0
    assert proxy_a_distance(here[:1], there) is None
    cloud = torch.randn(900, 4, generator=torch.Generator().manual_seed(0))
    assert mmd(cloud[:200], cloud[200:]) < 0.1
    assert proxy_a_distance(cloud[:200], cloud[200:]) < 0.3  # unequal sides must not look like separation


def test_sure_and_doubtful_probabilities_are_far_apart():
    assert proxy_a_distance(torch.eye(5).repeat(10, 1), torch.full((50, 5), 0.2)) == 2
