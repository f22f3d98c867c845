"""Every backend against the reference, on seeded shapes."""

import random

import pytest
import torch

from tests.ops.conftest import CPU_VARIANTS, KINDS, Backend
from tests.ops.oracle import DTYPES, LEAVES, LOSSES, OPS, assert_right, case, evaluate, fused

everywhere = pytest.mark.parametrize("backend", [*KINDS, *CPU_VARIANTS], indirect=True)


@everywhere
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("op", OPS)
def test_random_shapes(backend, op, dtype):
    draw = random.Random(f"{op} {dtype}")
    slow = backend.kind in ("cuda emulated", "triton interpreted")
    for seed in range(2 if slow else 8):
        # Widths that are multiples of 8 take the vector loads.
        features = draw.randint(2, 70) if seed % 2 else 8 * draw.randint(1, 12)
        given = case(draw.randint(2, 40), draw.randint(2, 70), features, dtype, seed, anchored=draw.random() < 0.5)
        assert_right(op, given, backend)


@everywhere
@pytest.mark.parametrize("op", OPS)
def test_ragged_shape_of_several_tiles(backend, op):
    shape = (37, 69, 264) if backend.kind == "cuda emulated" else (141, 291, 123)
    found = assert_right(op, case(*shape, anchored=True), backend)
    if op == "open_set_loss":
        assert found["count_in"].sum() > 10 and found["count_out"].sum() > 10


@everywhere
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 2, 8), (3, 1, 16), (2, 3, 2)], ids=str)
def test_smallest_shapes(backend, shape):
    for op in OPS:
        assert_right(op, case(*shape), backend)


@pytest.mark.parametrize("op", ["open_set_loss", "classify"])
def test_many_classes(backend, op):
    classes = {"cuda emulated": 300, "triton interpreted": 4200}.get(backend.kind, 100_000)
    assert_right(op, case(3, classes, 24, anchored=True), backend, trained=("view1", "view2", "scale"))


def test_many_features(backend):
    assert_right("objective", case(3, 4, 1160, anchored=True), backend)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_half_views_with_fp32_text(backend, dtype):
    given = case(9, 5, 32, dtype)
    assert_right("objective", given.but(text=given.text.float()), backend)


@pytest.mark.parametrize("op", LOSSES)
def test_each_gradient_alone(backend, op):
    given = case(6, 5, 16, anchored=True)
    everything = fused(op, given, backend)
    for trained in [(), *((name,) for name in LEAVES)]:
        found = fused(op, given, backend, trained=trained)
        assert {name for name in found if name.startswith("d ")} == {
            f"d {name}" for name in trained
        } & everything.keys()
        torch.testing.assert_close(found, {name: everything[name] for name in found})


@pytest.mark.parametrize("op", OPS)
def test_floats_act_like_tensors(backend, op):
    given, trained = case(6, 5, 16).to(backend.device), ("view1", "view2")
    found = evaluate(op, given.but(scale=100.0, temperature=0.01), backend.name, trained)
    torch.testing.assert_close(found, evaluate(op, given, backend.name, trained))


@pytest.mark.parametrize("op", OPS)
def test_auto_across_the_cpu_crossover(op):
    for shape in [(32, 10, 768), (700, 1100, 48)]:
        assert_right(op, case(*shape), Backend("cpu", "auto", "cpu"))
