"""The ops inside other people's trainers."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import uota_fast
from tests.ops.oracle import LEAVES, LOSSES, OPS, call, case, evaluate
from uota_fast.ops import library
from uota_fast.ops.task import BOTH_WAYS, NONE, ONE_WAY, OPEN_SET

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
REAL_BACKENDS = ["cpu", "cpu strips", *(pytest.param(kind, marks=pytest.mark.gpu) for kind in ("cuda", "triton"))]


@pytest.mark.parametrize("backend", REAL_BACKENDS, indirect=True)
@pytest.mark.parametrize("op", ["open_set_loss", "nt_xent", "clip_loss", "one_way", "classify"])
def test_opcheck(backend, op):
    given = case(6, 5, 16, anchored=True).to(backend.device).mapped(torch.Tensor.requires_grad_, LEAVES)
    view1, view2, text, scale, temperature, threshold_in, threshold_out, anchors = vars(given).values()
    last, rule = (None, backend.name), (threshold_in, threshold_out, 0.9, 0.5, anchors)
    arguments = {
        "open_set_loss": (view1, view2, text, scale, OPEN_SET, [True] * 4, True, 0, *last, *rule),
        "nt_xent": (view1, view2, None, temperature, NONE, [True, True, False, True], True, 0, *last),
        "clip_loss": (view1, None, view2, scale, BOTH_WAYS, [True, False, True, True], True, 0, *last),
        "one_way": (text, None, view2.detach(), scale.detach(), ONE_WAY, [True, False, False, False], False, 1, *last),
        "classify": (view1.detach(), text.detach(), scale.detach(), *last),
    }[op]
    torch.library.opcheck(library.classify if op == "classify" else library.loss, arguments)


@pytest.mark.parametrize("device", DEVICES)
def test_compiles_into_one_graph_for_every_batch_size(device):
    def step(criterion, given):
        losses = [call(op, given, "auto")[0] for op in LOSSES if op != "objective"]
        losses.append(criterion(given.view1, given.view2, given.text, 100.0, given.anchors))
        losses.append(uota_fast.ClipLoss()(given.view1, given.view2, given.scale / 256))
        return torch.stack(losses), uota_fast.classify(given.view1, given.text, given.scale)

    steps = torch.compile(step, fullgraph=True, dynamic=True), step
    criteria = [uota_fast.UOTALoss(5, 5000).to(device) for _ in steps]
    for batch in (6, 7, 600):  # on both sides of the crossover
        results = []
        for function, criterion in zip(steps, criteria, strict=True):
            given = case(batch, 5, 16, anchored=True).to(device).mapped(torch.Tensor.requires_grad_, LEAVES)
            with torch.compiler.set_stance("default" if batch == 6 else "fail_on_recompile"):
                losses, classified = function(criterion, given)
            gradients = torch.autograd.grad(losses.sum(), [getattr(given, name) for name in LEAVES])
            results.append((losses, classified, gradients, criterion.parts, criterion.state_dict()))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", REAL_BACKENDS, indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("op", LOSSES)
def test_autocast_with_a_scaler_and_accumulation(backend, op, dtype):
    """Two accumulated steps from fp32 weights, the first attempt overflowing, against the same in fp32."""
    batches = [case(8, 5, 16, seed=seed, anchored=True).to(backend.device) for seed in range(2)]

    def gradient(name, mixed):
        weight = torch.eye(16, device=backend.device, requires_grad=True)
        optimiser = torch.optim.SGD([weight], lr=0.0)
        scaler = torch.amp.GradScaler(backend.device, init_scale=2.0**125, backoff_factor=2.0**-120, enabled=mixed)
        for _ in range(2):
            optimiser.zero_grad()
            for given in batches:
                with torch.autocast(backend.device, dtype, enabled=mixed):
                    views = given.mapped(lambda rows: rows.to(dtype).float() @ weight, ("view1", "view2"))
                    loss, _ = call(op, views.but(scale=10.0, temperature=0.1), name)
                scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()
        return weight.grad

    found, expected = gradient(backend.name, True), gradient("reference", False)
    assert (found - expected).abs().max() <= 4 * torch.finfo(dtype).eps * expected.abs().max()


@pytest.mark.parametrize("op", ["open_set_loss", "clip_loss"])
def test_activation_checkpointing(backend, op):
    given = case(6, 5, 16).to(backend.device)
    view1 = given.view1.clone().requires_grad_()
    checkpoint(lambda rows: call(op, given.but(view1=rows * 1), backend.name)[0], view1, use_reentrant=False).backward()
    torch.testing.assert_close(view1.grad.cpu(), evaluate(op, given, backend.name)["d view1"])


@pytest.mark.parametrize("op", OPS)
def test_inference_mode(op):
    given = case(6, 5, 16)
    with torch.inference_mode():
        found = evaluate(op, given, "auto", trained=())
    torch.testing.assert_close(found, evaluate(op, given, "auto", trained=()))


@pytest.mark.parametrize("device", DEVICES)
def test_training_follows_the_reference(device):
    given, histories = case(32, 6, 32, anchored=True).to(device), []
    for backend in ("auto", "reference"):
        weight = torch.eye(32, device=device, requires_grad=True)
        criterion = uota_fast.UOTALoss(6, 200, temperature=0.1, backend=backend).to(device)
        optimiser, history = torch.optim.SGD([weight], lr=0.01), []
        for _ in range(40):
            optimiser.zero_grad()
            loss = criterion(given.view1 @ weight, given.view2 @ weight, given.text, 30.0, given.anchors)
            loss /= 2  # in place, as accumulating trainers do
            loss.backward()
            optimiser.step()
            history.append(criterion.parts)
        histories.append(torch.stack(history))
    torch.testing.assert_close(*histories, rtol=1e-3, atol=1e-4)
    assert histories[0][-1].sum() < histories[0][0].sum()


@pytest.mark.parametrize("bias", [None, -10.0])
def test_clip_loss_in_open_clips_own_training_step(tiny_model, bias):
    import open_clip

    task = pytest.importorskip("open_clip.task", reason="open_clip has had training tasks since version 4")
    model, generator = open_clip.create_model(tiny_model), torch.Generator().manual_seed(0)
    model.logit_bias = bias and torch.nn.Parameter(torch.tensor(bias))
    model.output_dict = True
    batch = {
        "image": torch.randn(6, 3, 32, 32, generator=generator),
        "text": torch.randint(99, (6, 77), generator=generator),
    }
    results = []
    for loss in (uota_fast.ClipLoss(cache_labels=True), open_clip.ClipLoss(cache_labels=True)):
        losses, _ = task.CLIPTask(model, loss=loss, verbose=False).training_forward(batch)
        results.append((losses, torch.autograd.grad(losses["loss"], list(model.parameters()))))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
