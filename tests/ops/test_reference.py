"""The reference against small cases worked out from the equations."""

from math import exp, log, sqrt

import pytest
import torch

import uota_fast

AXES = torch.eye(3, dtype=torch.float64)
SCALE = log(8)  # An image along a class's axis then has p = (0.8, 0.1, 0.1).
BETWEEN = torch.ones(1, 3, dtype=torch.float64)  # p = (1/3, 1/3, 1/3)


def open_set(view1, view2, anchor=None, threshold_in=0.7, threshold_out=0.5):
    anchors = None if anchor is None else torch.tensor([anchor])
    thresholds = torch.full((3,), threshold_in), torch.full((3,), threshold_out)
    return uota_fast.open_set_loss(
        view1, view2, 5 * AXES, SCALE, *thresholds, delta_in=0.75, delta_out=0.6, anchors=anchors, backend="reference"
    )


@pytest.mark.parametrize(
    ("anchor", "loss_in", "loss_out"),
    [
        # View 1 is sure of class 1. View 2 doubts, with class 0 first in a tie.
        (None, -log(1 / 3), -log(0.9)),
        (-2, -log(1 / 3), -log(0.9)),
        (-3, -log(1 / 3), 0),
        (-1, 0, -log(2 / 3) - log(0.9)),
        (2, -log(1 / 3) - log(0.1), 0),
    ],
)
def test_open_set(anchor, loss_in, loss_out):
    found = open_set(2 * AXES[1:2], BETWEEN, anchor)
    assert (found.loss_in.item(), found.loss_out.item()) == pytest.approx((loss_in / 2, loss_out / 2))
    assert (found.count_in.tolist(), found.count_out.tolist()) == ([0, 1, 0], [1, 0, 0])


def test_counts_use_the_deltas_and_masks_the_thresholds():
    found = open_set(AXES[1:2], BETWEEN, threshold_in=0.9, threshold_out=0.9)
    assert found.loss_in == found.loss_out == 0
    assert (found.count_in.tolist(), found.count_out.tolist()) == ([0, 1, 0], [1, 0, 0])


def test_nt_xent():
    # Every row meets its partner at cosine 1, and two rows at cosine 0.
    found = uota_fast.nt_xent(AXES[:2], 3 * AXES[:2], 0.5, backend="reference")
    assert found.item() == pytest.approx(-log(exp(2) / (exp(2) + 2)))


def test_clip_loss():
    text = torch.tensor([[1.0, 0, 0], [1, 1, 0]], dtype=torch.float64)
    near = exp(sqrt(0.5))  # The cosines are [[1, sqrt(1/2)], [0, sqrt(1/2)]].
    per_image = -log(exp(1) / (exp(1) + near)) - log(near / (1 + near))
    per_text = -log(exp(1) / (exp(1) + 1)) - log(0.5)
    found = uota_fast.clip_loss(AXES[:2], text, 1.0, backend="reference")
    assert found.item() == pytest.approx((per_image + per_text) / 4)


def test_classify():
    label, confidence = uota_fast.classify(torch.cat([AXES[2:], BETWEEN]), AXES, SCALE, backend="reference")
    assert label.tolist() == [2, 0]
    assert confidence.tolist() == pytest.approx([0.8, 1 / 3])


@pytest.mark.parametrize("backend", ["reference", "native"])
def test_objective_and_its_thresholds(backend):
    criterion = uota_fast.UOTALoss(3, 8, delta_in=0.75, delta_out=0.6, omega=2, backend=backend)
    axes, between = AXES.float(), BETWEEN.float()
    assert criterion.threshold_in.tolist() == [0.75] * 3
    criterion.start(axes[[0, 0, 0, 1]], axes, SCALE)  # a sample of half the data set
    assert criterion.count_in.tolist() == [6, 2, 0]
    assert criterion.threshold_in.tolist() == pytest.approx([0.75, 0.75 * 26 / 30, 0.75 * 24 / 30])
    assert criterion.threshold_out.tolist() == pytest.approx([0.6] * 3)

    loss = criterion(axes[1:2], between, axes, SCALE)
    parts = [-log(1 / 3) / 2, -log(0.9) / 2, 0]
    assert criterion.parts.tolist() == pytest.approx(parts, abs=1e-6)
    assert loss.item() == pytest.approx(sum(parts))
    assert criterion.count_in.tolist() == [4.5, 2.5, 0]  # m = 2B / N = 1/4
    assert criterion.threshold_in.tolist() == pytest.approx([0.75, 0.75 * 20.5 / 22.5, 0.6])
    assert criterion.threshold_out.tolist() == pytest.approx([0.6, 0.48, 0.48])
