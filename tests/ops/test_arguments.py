"""Wrong arguments get an error that names them, and backends say why they cannot run."""

import copy
import subprocess
import sys

import pytest
import torch

import uota_fast
from tests.ops.oracle import LEAVES, OPS, call, case, evaluate
from uota_fast.ops import backend_status, backends

GIVEN = case(4, 3, 8, anchored=True)


def wrong_values(name):
    value = getattr(GIVEN, name)
    yield from [value.to("meta")] * (name != "view1")
    yield from ["a string", value.to(torch.complex64), value.new_zeros(2, 2, 2)]
    if name in ("view1", "view2", "text"):
        yield from [value.long(), value[:0], value[:, :0], value[0]]
    yield from {
        "view2": [value[:3], value[:, :7], value.half()] if value.ndim == 2 else [],
        "text": [GIVEN.text[:, :7]],
        "scale": [0.0, -1, float("nan"), None],
        "temperature": [0.0, float("inf")],
        "threshold_in": [GIVEN.threshold_in[:2]],
        "threshold_out": [GIVEN.threshold_out[:2]],
        "anchors": [GIVEN.anchors[:3], GIVEN.anchors.float(), torch.full((4,), 3), torch.full((4,), -4)],
    }.get(name, [])


@pytest.mark.parametrize("name", vars(GIVEN))
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_errors_name_the_argument(name, backend):
    for value in wrong_values(name):
        with pytest.raises((TypeError, ValueError), match=rf"^{name} must"):
            call("nt_xent" if name == "temperature" else "open_set_loss", GIVEN.but(**{name: value}), backend)


@pytest.mark.parametrize(
    ("name", "attempt"),
    [
        ("text", lambda: uota_fast.clip_loss(GIVEN.view1, GIVEN.text, 1.0)),
        ("image", lambda: uota_fast.classify(GIVEN.view1[0], GIVEN.text, 1.0)),
        ("text_features", lambda: uota_fast.ClipLoss()(GIVEN.view1, GIVEN.text, 1.0)),
        ("rank", lambda: uota_fast.ClipLoss(rank=2, world_size=2)),
        ("backend", lambda: uota_fast.nt_xent(GIVEN.view1, GIVEN.view2, 1.0, backend="fastest")),
        ("backend", lambda: uota_fast.UOTALoss(3, 10, backend="fastest")),
        ("num_classes", lambda: uota_fast.UOTALoss(0, 10)),
        ("delta_in", lambda: uota_fast.UOTALoss(3, 10, delta_in=95)),
        ("terms", lambda: uota_fast.UOTALoss(3, 10, terms="in")),
        ("text", lambda: uota_fast.UOTALoss(4, 10)(GIVEN.view1, GIVEN.view2, GIVEN.text, 1.0)),
        ("text", lambda: uota_fast.UOTALoss(3, 10).to("meta")(GIVEN.view1, GIVEN.view2, GIVEN.text, 1.0)),
    ],
)
def test_other_errors_name_the_argument(name, attempt):
    with pytest.raises(ValueError, match=rf"^{name} "):
        attempt()


def test_a_named_backend_that_cannot_run_says_why(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="'triton' cannot run: it needs tensors on a CUDA GPU"):
        call("nt_xent", GIVEN, "triton")
    with pytest.raises(TypeError, match="not fp64"):
        call("nt_xent", GIVEN.mapped(torch.Tensor.double, LEAVES), "native")
    with pytest.raises(ValueError, match="cannot run on meta"):
        call("nt_xent", GIVEN.to("meta"), "native")


@pytest.mark.parametrize("op", OPS)
def test_auto_leaves_fp64_to_the_reference(op):
    given = GIVEN.mapped(torch.Tensor.double, LEAVES)
    torch.testing.assert_close(evaluate(op, given, "auto"), evaluate(op, given, "reference"), rtol=0, atol=0)


def test_no_second_derivative_is_silently_zero():
    view1 = GIVEN.view1.clone().requires_grad_()
    with pytest.raises(RuntimeError, match="backend='reference'"):
        torch.autograd.grad(uota_fast.nt_xent(view1, GIVEN.view2, 0.1), view1, create_graph=True)


def test_status():
    status = backend_status()
    assert status["reference"] is None and status["native (CPU)"] is None
    if not torch.cuda.is_available():
        assert "CUDA" in status["triton"] and ("CUDA" in status["native (CUDA)"] or "nvcc" in status["native (CUDA)"])


@pytest.mark.parametrize(
    ("native_problem", "triton_problem", "small", "large"),
    [(None, None, "native", "triton"), ("no nvcc", None, "triton", "triton"), (None, "no Triton", "native", "native")],
)
def test_auto_on_a_gpu_takes_what_works(monkeypatch, native_problem, triton_problem, small, large):
    class OnGpu:
        def get_device(self):
            return 0

    monkeypatch.setattr(backends, "_native_problem", lambda index: native_problem)
    monkeypatch.setattr(backends, "_triton_problem", lambda index: triton_problem)
    monkeypatch.setattr(backends, "_strips", lambda name: name)
    chosen = [backends.choose("auto", OnGpu(), rows, 10, True) for rows in (64, 32768)]
    assert ["native" if engine is backends.native else engine for engine in chosen] == [small, large]


def test_the_ops_need_torch_alone_and_outlive_a_missing_module():
    script = """
import sys; sys.modules["uota_fast.ops._native"] = None
import torch, uota_fast
from uota_fast.ops import backend_status
assert "install uota_fast with pip" in backend_status()["native (CPU)"]
assert uota_fast.clip_loss(torch.eye(2), torch.eye(2), 100.0) == 0
assert not {"open_clip", "triton", "torch._dynamo", "PIL"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_the_objectives_settings(backend):
    def criterion(**options):
        return uota_fast.UOTALoss(3, 100, delta_in=0.5, backend=backend, **options)

    arguments = GIVEN.view1, GIVEN.view2, GIVEN.text, 100.0, torch.tensor([-1, 1, 2, -2])
    whole = criterion(omega=3)
    assert whole(*arguments).item() == pytest.approx((whole.parts @ torch.tensor([1.0, 1, 3])).item())
    assert whole.parts.all() and whole.count_in.any() and whole.threshold_in.min() < 0.5
    for index, term in enumerate(["in", "out", "contrast"]):
        assert criterion(terms=[term])(*arguments).item() == pytest.approx(whole.parts[index].item())

    fixed, resting = criterion(beta=0.5), criterion().eval()
    fixed(*arguments), resting(*arguments)
    assert fixed.threshold_in.tolist() == [0.25] * 3 and fixed.count_in.any()
    torch.testing.assert_close(resting.state_dict(), criterion().state_dict())
    torch.testing.assert_close(copy.deepcopy(whole).bfloat16().state_dict(), whole.state_dict(), rtol=0, atol=0)

    whole.threshold_in = whole.threshold_in[:2]
    with pytest.raises(ValueError, match=r"^threshold_in must"):
        whole(*arguments)
