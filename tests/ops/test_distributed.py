"""Two gloo ranks: ClipLoss against open_clip's, and UOTALoss against one process on the whole batch."""

import itertools
import os
import subprocess
import sys
from datetime import timedelta

import torch
from torch import distributed as dist
from torch import nn

import uota_fast
from tests.ops.oracle import case
from uota_fast.ops import backends

RANKS = 2


class Trainee(nn.Module):
    def __init__(self, text, distributed):
        super().__init__()
        self.weight, self.text = nn.Parameter(torch.eye(16)), nn.Parameter(text.clone())
        self.scale, self.temperature = nn.Parameter(torch.tensor(100.0)), nn.Parameter(torch.tensor(0.05))
        self.criterion = uota_fast.UOTALoss(len(text), 100, distributed=distributed)

    def forward(self, view1, view2, anchors):
        return self.criterion(
            view1 @ self.weight, view2 @ self.weight, self.text, self.scale, anchors, self.temperature
        )


def check_objective(rank):
    given = case(24, 5, 16)
    shared, alone = nn.parallel.DistributedDataParallel(Trainee(given.text, None)), Trainee(given.text, False)
    shared.module.criterion.start(given.view1.chunk(RANKS)[rank], given.text, 100.0)
    alone.criterion.start(given.view1, given.text, 100.0)
    for seed in range(3):
        batch = case(24, 5, 16, anchored=True).mapped(lambda rows, seed=seed: rows.roll(seed, 0), ("view2", "anchors"))
        arguments = batch.view1, batch.view2, batch.anchors
        shared(*(rows.chunk(RANKS)[rank] for rows in arguments)).backward()
        alone(*arguments).backward()
        found, expected = ([parameter.grad for parameter in model.parameters()] for model in (shared, alone))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(shared.module.criterion.state_dict(), alone.criterion.state_dict())
    assert alone.criterion.count_in.any() and alone.criterion.count_out.any()


def check_clip_loss(rank):
    import open_clip

    given = case(7, 3, 16, seed=rank)
    for local_loss, gather_with_grad in itertools.product([False, True], repeat=2):
        results = []
        for kind in (uota_fast.ClipLoss, open_clip.ClipLoss):
            leaves = [value.clone().requires_grad_() for value in (given.view1, given.view2, torch.tensor(0.2))]
            loss = kind(local_loss, gather_with_grad, rank=rank, world_size=RANKS)(*leaves)
            results.append((loss, torch.autograd.grad(loss, leaves)))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_two_ranks(tmp_path, pytestconfig):
    command = [sys.executable, "-m", "tests.ops.test_distributed", (tmp_path / "store").as_uri()]
    environment = (
        os.environ | {"OMP_NUM_THREADS": "1"} | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    )
    ranks = [
        subprocess.Popen([*command, str(rank)], cwd=pytestconfig.rootpath, env=environment) for rank in range(RANKS)
    ]
    assert [rank.wait() for rank in ranks] == [0] * RANKS


if __name__ == "__main__":
    own_rank = int(sys.argv[2])
    dist.init_process_group("gloo", sys.argv[1], timedelta(minutes=2), RANKS, own_rank)
    for crossover in (backends.WHOLE_ON_CPU, (0, 0)):
        backends.WHOLE_ON_CPU = crossover
        check_objective(own_rank)
        check_clip_loss(own_rank)
    dist.destroy_process_group()
    # The group's threads can outlive it, and one that frees a tensor while Python shuts down aborts the process.
    os._exit(0)
