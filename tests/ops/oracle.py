"""Runs an op with its gradients, and holds a backend to the reference in fp64."""

from dataclasses import dataclass, replace

import torch

import uota_fast
from bench.ops.inputs import embeddings
from uota_fast.ops.functional import paired_loss

LOSSES = ["open_set_loss", "nt_xent", "clip_loss", "one_way", "objective"]
OPS = [*LOSSES, "classify"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
LEAVES = ("view1", "view2", "text", "scale", "temperature")


@dataclass
class Case:
    view1: torch.Tensor
    view2: torch.Tensor
    text: torch.Tensor
    scale: torch.Tensor
    temperature: torch.Tensor
    threshold_in: torch.Tensor
    threshold_out: torch.Tensor
    anchors: torch.Tensor | None

    def but(self, **changes):
        return replace(self, **changes)

    def mapped(self, function, names=None):
        chosen = {
            name: value for name, value in vars(self).items() if value is not None and name in (names or vars(self))
        }
        return replace(self, **{name: function(value) for name, value in chosen.items()})

    def to(self, device):
        return self.mapped(lambda value: value.to(device))


def case(batch, classes, features, dtype=torch.float32, seed=0, anchored=False):
    generator = torch.Generator().manual_seed(seed)
    weight = 0.8 + 0.2 * torch.rand(2, classes, generator=generator)
    kind, label = (
        torch.randint(-3, 1, (batch,), generator=generator),
        torch.randint(classes, (batch,), generator=generator),
    )
    return Case(
        *embeddings(batch, classes, features, dtype, seed=seed),
        scale=torch.tensor(100.0),
        temperature=torch.tensor(0.01),
        threshold_in=0.95 * weight[0],
        threshold_out=0.5 * weight[1],
        anchors=torch.where(kind < 0, kind, label) if anchored else None,
    )


def call(op, given, backend):
    """The loss, if there is one, and the op's other results."""
    view1, view2, text, scale, temperature = given.view1, given.view2, given.text, given.scale, given.temperature
    threshold_in, threshold_out, anchors = given.threshold_in, given.threshold_out, given.anchors
    if op == "open_set_loss":
        found = uota_fast.open_set_loss(
            view1, view2, text, scale, threshold_in, threshold_out, anchors=anchors, backend=backend
        )
        return 0.75 * found.loss_in + 1.5 * found.loss_out, found._asdict()
    if op == "nt_xent":
        return uota_fast.nt_xent(view1, view2, temperature, backend=backend), {}
    if op == "clip_loss":
        return uota_fast.clip_loss(view1, view2, scale, backend=backend), {}
    if op == "one_way":  # ClipLoss's local form: unnormalised, rectangular, with a label offset
        columns = torch.cat([text.to(view2.dtype), view2])
        return paired_loss(view1, columns, scale / 256, False, False, len(text), backend), {}
    if op == "classify":
        return None, uota_fast.classify(view1, text, scale, backend=backend)._asdict()
    criterion = uota_fast.UOTALoss(len(text), 5 * len(view1), omega=0.5, backend=backend).to(text.device)
    criterion.threshold_in.copy_(threshold_in)
    criterion.threshold_out.copy_(threshold_out)
    criterion.count_in += 3
    loss = criterion(view1, view2, text, scale, anchors, temperature)
    return loss, {"parts": criterion.parts, **criterion.state_dict()}


def evaluate(op, given, backend, trained=LEAVES, upstream=1.0):
    given = given.mapped(lambda value: value.detach().requires_grad_(), trained) if trained else given
    loss, results = call(op, given, backend)
    if loss is not None:
        results["loss"] = loss
        if loss.requires_grad:
            gradients = torch.autograd.grad(
                loss * upstream, [getattr(given, name) for name in trained], allow_unused=True
            )
            results |= {f"d {name}": value for name, value in zip(trained, gradients, strict=True) if value is not None}
    return {name: value.detach().cpu() for name, value in results.items()}


def fused(op, given, backend, **options):
    return evaluate(op, given.to(backend.device), backend.name, **options)


def assert_right(op, given, backend, **options):
    """The error against fp64 is at most twice plain PyTorch's own in that dtype, give or take one rounding."""
    found = fused(op, given, backend, **options)
    truth = evaluate(op, given.mapped(torch.Tensor.double, LEAVES), "reference", **options)
    plain = evaluate(op, given, "reference", **options)
    single = evaluate(op, given.mapped(torch.Tensor.float, LEAVES), "reference", **options)
    assert found.keys() == truth.keys()
    # Plain PyTorch can be exact by luck, so one rounding of a logit, and one of the result, are always allowed.
    rounding = torch.finfo(given.view1.dtype).eps
    logit_rounding = torch.finfo(torch.float32).eps * max(given.scale.item(), 1 / given.temperature.item(), 1)
    for name, expected in truth.items():
        if not expected.is_floating_point():
            assert torch.equal(found[name], expected), f"{op}: {name}"
            continue
        assert found[name].dtype == plain[name].dtype and found[name].shape == expected.shape, f"{op}: {name}"
        error, plain_error, single_error = (
            (each[name] - expected).abs().max().item() for each in (found, plain, single)
        )
        size = expected.abs().max().item()
        floor = rounding * size + logit_rounding * max(size, _natural_size(name, given) * options.get("upstream", 1))
        if plain_error == plain_error:  # not NaN
            assert error <= 2 * plain_error + floor, f"{op}: {name} is off by {error:.3g}, PyTorch by {plain_error:.3g}"
        # In half precision PyTorch's logits are so rough that the rule above would pass almost anything.
        if given.text.dtype == given.view1.dtype:
            assert error <= 2 * single_error + 4 * floor, f"{op}: {name} is off by {error:.3g} in {size:.3g}"
    return found


def _natural_size(name, given):
    """How large a result would be were no terms to cancel or vanish."""
    if name == "d temperature":
        return 1 / given.temperature.item() ** 2
    if name in ("d view1", "d view2", "d text"):
        lengths = getattr(given, name[2:]).double().norm(dim=1)
        return given.scale.item() / len(given.view1) / lengths[lengths > 0].min().item() / given.text.shape[1] ** 0.5
    return 1.0
