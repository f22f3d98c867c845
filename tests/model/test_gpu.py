import json

import pytest
import torch

from uota_fast.adapt.blocks import AugmentedViews
from uota_fast.adapt.graph import WARM_UP_STEPS, graphed
from uota_fast.data.augment import NOISE
from uota_fast.model.tower import Tower

pytestmark = pytest.mark.gpu
ENGINES = [("plain", "bf16"), ("fused", "bf16"), ("fused", "fp8")]


def require(precision):
    if torch.cuda.get_device_capability() < ((8, 9) if precision == "fp8" else (8, 0)):
        pytest.skip(f"this GPU has no {precision}")


@pytest.mark.parametrize(("engine", "precision"), ENGINES)
def test_a_graph_takes_the_same_steps_as_plain_calls(make_clip, engine, precision):
    require(precision)

    def train(wrap):
        tower = Tower(make_clip(), adapters=True, device="cuda", engine=engine, precision=precision)
        views, optimiser = AugmentedViews(tower), torch.optim.AdamW(tower.parameters(), fused=True, capturable=True)

        def step(images, noise):
            optimiser.zero_grad(set_to_none=True)
            loss = torch.dist(*views(images, noise))
            loss.backward()
            optimiser.step()
            return loss.detach()

        run, losses = wrap(step), []
        for size in [4] * (WARM_UP_STEPS + 3) + [3, 4]:
            images = torch.randint(256, (size, 32, 32, 3), dtype=torch.uint8)
            losses.append(run(images.cuda(), torch.rand(size, 2, NOISE).cuda()))
        return torch.stack(losses)

    torch.testing.assert_close(train(graphed), train(lambda step: step), rtol=0.02 * (engine == "plain"), atol=0)


@pytest.mark.parametrize(("engine", "precision"), ENGINES)
def test_a_run_trained_on_a_gpu_embeds_alike_on_the_cpu(uota, shapes, tiny_model, tmp_path, engine, precision):
    require(precision)
    from uota_fast import load

    options = ["--model", tiny_model, "--steps", 30, "--engine", engine, "--precision", precision]
    uota("train", shapes, "--classes", "umbrella,anchor", "--out", tmp_path / "run", *options)
    environment = json.loads((tmp_path / "run" / "run.json").read_text())["environment"]
    assert (environment["engine"], environment["precision"]) == (engine, precision)

    on_cpu = load(tmp_path / "run", device="cpu", precision="fp32")
    assert all(adapter.up.weight.any() for adapter in on_cpu.tower.adapters)
    pixels = [on_cpu.tower.clip.resize(on_cpu.run.images.open(path)) for path in on_cpu.run.paths]
    embeddings = on_cpu.tower.embed(torch.stack([torch.tensor(array) for array in pixels]))
    assert (embeddings * on_cpu.run.embeddings).sum(1).min() > 0.99
