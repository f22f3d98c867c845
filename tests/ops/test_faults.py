"""Faults that users have met in other fused losses, each with the right value."""

import math
import mmap

import pytest
import torch

import uota_fast
from tests.ops.oracle import DTYPES, LEAVES, LOSSES, OPS, assert_right, call, case, fused
from uota_fast.ops.functional import paired_loss

EMBEDDINGS = LEAVES[:3]


def same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_rows_more_than_2_to_the_31_elements_apart(backend):
    given, stride = case(3, 3, 16, torch.float16).to(backend.device), (1 << 30) + 8
    length = 2 * stride + 48
    if backend.device == "cpu":  # Only the pages that are touched take memory.
        memory = torch.frombuffer(mmap.mmap(-1, 2 * length), dtype=torch.float16)
    else:
        memory = torch.empty(length, dtype=torch.float16, device="cuda")
    spread = {
        name: memory.as_strided((3, 16), (stride, 1), 16 * i).copy_(getattr(given, name))
        for i, name in enumerate(EMBEDDINGS)
    }
    same_bits(fused("objective", given.but(**spread), backend), fused("objective", given, backend))


@pytest.mark.parametrize("op", OPS)
def test_padding_adds_nothing(backend, op):
    """Every real logit is far below zero, so one padded exp(0) would swamp them."""
    given = case(5, 7, 24)
    assert_right(op, given.but(text=-given.text, view2=-given.view2), backend)


@pytest.mark.parametrize("layout", ["transposed", "every other", "shifted", "expanded"])
def test_strided_inputs(backend, layout):
    def laid_out(rows):
        if layout == "transposed":
            return rows.T.contiguous().T
        if layout == "every other":
            return rows.repeat_interleave(2, dim=0)[::2]
        if layout == "shifted":  # and so not aligned
            return torch.cat([rows[..., :1], rows], dim=-1)[..., 1:] if rows.ndim == 2 else rows
        return rows[:1].expand_as(rows) if rows.ndim == 1 or len(rows) == 6 else rows

    names = (*EMBEDDINGS, "threshold_in", "threshold_out", "anchors")
    given = case(6, 5, 16, anchored=True).to(backend.device)
    strided = given.mapped(lambda rows: rows if layout == "transposed" and rows.ndim == 1 else laid_out(rows), names)
    for op in ("open_set_loss", "objective", "clip_loss", "classify"):
        expected = fused(op, strided.mapped(torch.Tensor.contiguous), backend)
        torch.testing.assert_close(fused(op, strided, backend), expected)


def test_every_row_masked(backend):
    never = torch.full((5,), 2.0)
    found = fused("open_set_loss", case(6, 5, 16).but(threshold_in=never, threshold_out=never), backend)
    for name in ("loss_in", "loss_out", *(f"d {name}" for name in LEAVES[:4])):
        same_bits(found[name], torch.zeros_like(found[name]))


def test_masked_rows_get_a_gradient_of_zero(backend):
    never, anchors = torch.full((5,), 2.0), torch.tensor([-2, 1, -2, -1, -3, -2])
    given = case(6, 5, 16).but(threshold_in=never, threshold_out=never, anchors=anchors)
    found = assert_right("open_set_loss", given, backend)
    for name in ("d view1", "d view2"):
        assert found[name].any(dim=1).tolist() == [False, True, False, True, False, False]


@pytest.mark.parametrize("op", LOSSES)
def test_nothing_is_overwritten_and_a_second_backward_is_right(backend, op):
    given = case(6, 5, 16, anchored=True).to(backend.device).mapped(torch.Tensor.requires_grad_, LEAVES)
    before = given.mapped(lambda value: value.detach().clone())
    loss, _ = call(op, given, backend.name)
    call(op, given.but(view1=-given.view1), backend.name)[0].backward()
    upstream = torch.ones_like(loss)
    first = torch.autograd.grad(loss, given.view1, upstream, retain_graph=True)[0]
    same_bits(torch.autograd.grad(loss, given.view1, 2 * upstream)[0], 2 * first)
    same_bits(first.cpu(), fused(op, before, backend)["d view1"])
    same_bits(vars(given), vars(before))
    assert upstream == 1


def test_an_input_changed_before_backward_is_an_error(backend):
    given = case(6, 5, 16).to(backend.device)
    view1 = given.view1.requires_grad_().clone()
    loss = uota_fast.nt_xent(view1, given.view2, 0.1, backend=backend.name)
    view1 += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("size", [1e-3, 2e3])
def test_lengths_whose_squares_leave_fp16(backend, size):
    given = case(6, 5, 64, anchored=True).mapped(lambda rows: (rows * size).half(), EMBEDDINGS)
    assert_right("objective", given, backend)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_zero_embedding_has_no_gradient(backend, dtype):
    given = case(6, 5, 16, dtype)
    given.view1[2] = given.text[1] = 0
    found = assert_right("objective", given, backend)
    assert not found["d view1"][2].any() and not found["d text"][1].any()


@pytest.mark.parametrize("op", ["open_set_loss", "nt_xent", "clip_loss"])
def test_loss_scaling_rescues_gradients_below_fp16(backend, op):
    given = case(6, 5, 16, anchored=True).mapped(lambda rows: (rows * 2e3).half(), EMBEDDINGS)
    given = given.but(scale=torch.tensor(0.01), temperature=torch.tensor(100.0))
    assert fused(op, given, backend)["d view1"].abs().max() < 1e-6
    assert assert_right(op, given, backend, upstream=2.0**20)["d view1"].abs().max() > 1e-3


def test_certainty_at_scale_100(backend):
    """p rounds to 1, and exp(100) overflows, but -log(1 - p) is 200."""
    text = torch.tensor([[1.0, 0], [-1, 0]], device=backend.device)
    given = case(1, 2, 2).but(view1=text[:1], view2=text[:1], text=text, anchors=torch.tensor([-1]))
    found = fused("open_set_loss", given, backend)
    assert (found["loss_out"].item(), found["d scale"].item()) == pytest.approx((200, 1.5 * 2))
    assert uota_fast.nt_xent(text, -text, 0.01, backend=backend.name).item() == pytest.approx(200)


@pytest.mark.parametrize("rows", [9, 130])
def test_unnormalised_logits_in_the_thousands(backend, rows):
    if rows > 100 and backend.kind == "cuda emulated":
        pytest.skip("only Triton's tiles change at this size")
    image, text = (3 * torch.randn(2, rows, 16, generator=torch.Generator().manual_seed(0))).to(backend.device)

    def loss_and_gradient(name, dtype):
        leaf = image.to(dtype, copy=True).requires_grad_()
        loss = paired_loss(leaf, text.to(dtype), 100.0, False, True, 0, name)
        return loss.float(), torch.autograd.grad(loss, leaf)[0].float()

    found, plain = (loss_and_gradient(name, torch.float32) for name in (backend.name, "reference"))
    loss, gradient = loss_and_gradient("reference", torch.float64)
    torch.testing.assert_close(found[0], loss)
    # A logit's rounding, a part in a thousand here, may show only in the few rows that hold a near tie.
    wrong_rows = [
        ((each[1] - gradient).abs().amax(dim=1) > 1e-5 * gradient.abs().max()).sum() for each in (found, plain)
    ]
    assert wrong_rows[0] <= 2 * wrong_rows[1] + 1
    torch.testing.assert_close(found[1], gradient, rtol=0, atol=1e-3 * gradient.abs().max().item())


def test_the_first_label_wins_a_tie(backend):
    text = torch.zeros(300, 8, device=backend.device)
    text[:, 1] = 1
    text[[37, 38, 70, 299]] = torch.eye(8, device=backend.device)[0]
    label, confidence = uota_fast.classify(torch.eye(8, device=backend.device)[:3], text, 100.0, backend=backend.name)
    assert label.tolist() == [37, 0, 0]
    assert confidence.tolist() == pytest.approx([1 / 4, 1 / 296, 1 / 300], rel=1e-4)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("op", LOSSES)
def test_a_non_finite_embedding_shows_in_the_loss_and_gradient(backend, op, value):
    """GradScaler and the trainer's guard rely on it."""
    given = case(6, 5, 16, torch.float16)
    given.view1[1, 3] = value
    found = fused(op, given, backend)
    assert not found["loss"].isfinite() and not found["d view1"].isfinite().all()


def test_a_bad_anchor_that_reaches_a_kernel_gives_nan(backend, monkeypatch):
    monkeypatch.setattr("uota_fast.ops.checks.anchors", lambda value, *_: value)
    for anchor in (5, -4, 1 << 40):
        assert fused("open_set_loss", case(2, 5, 16).but(anchors=torch.tensor([0, anchor])), backend)["loss"].isnan()


@pytest.mark.parametrize("op", ["objective", "clip_loss"])
def test_the_same_input_gives_the_same_bits(backend, op, monkeypatch):
    given = case(*((19, 35, 72) if backend.kind == "cuda emulated" else (70, 50, 256)))
    first, threads = fused(op, given, backend), torch.get_num_threads()
    monkeypatch.setenv("EMULATION_REVERSED", "1")
    torch.set_num_threads(3 if backend.kind == "cpu" else threads)
    try:
        same_bits(fused(op, given, backend), first)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_the_cpu_converts_half_precision_like_torch(dtype):
    from uota_fast.ops import cpu_tiles
    from uota_fast.ops.tiles import Finish

    every = torch.arange(-(1 << 15), 1 << 15).short().view(dtype).view(-1, 1)
    operand = cpu_tiles.prepare(every, None, False, dtype)
    torch.testing.assert_close(operand.values, every.float(), rtol=0, atol=0, equal_nan=True)
    halfway = (every.float() + every.float().roll(1, 0)) / 2
    for values in (every.float(), halfway, halfway * 1.0001, halfway * 0.9999):
        operand.values.zero_()
        sums, found, one = cpu_tiles.prepare(values, None, False, dtype).values, torch.empty_like(every), torch.ones(())
        cpu_tiles.finish(Finish(operand, sums, None, one, one, 1.0, False), 1.0, found, None)
        torch.testing.assert_close(found, values.to(dtype), rtol=0, atol=0, equal_nan=True)
