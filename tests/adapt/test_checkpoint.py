import torch

from uota_fast.adapt.checkpoint import Checkpoint
from uota_fast.adapt.loop import optimise
from uota_fast.adapt.objective import CleanViews, Objective
from uota_fast.model.head import HeadAdapter
from uota_fast.ops import UOTALoss


def test_training_resumes_against_another_number_of_columns(tmp_path):
    def train(columns, steps):
        torch.manual_seed(columns)
        objective = Objective(CleanViews(HeadAdapter(8)), UOTALoss(columns, 4), torch.eye(8)[:columns])
        batch, checkpoint = (torch.tensor([0, 1, 0, 1]), torch.randn(4, 8)), Checkpoint(tmp_path / "state", seconds=0)
        history = optimise(objective, lambda _: batch, steps=steps, learning_rate=0.01, checkpoint=checkpoint)
        return objective.views.adapter.up.weight, history["loss"]

    trained, losses = train(columns=3, steps=2)
    assert torch.equal(train(columns=5, steps=2)[0], trained)
    *earlier, _ = train(columns=5, steps=3)[1]
    assert earlier == losses
