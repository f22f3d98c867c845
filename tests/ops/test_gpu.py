"""What only a GPU can show."""

import math
import os
import shutil
import subprocess
import sys

import pytest
import torch

import uota_fast
from tests.ops.conftest import ON_GPU
from tests.ops.oracle import DTYPES, LEAVES, OPS, assert_right, call, case, evaluate

pytestmark = pytest.mark.gpu
on_gpu = pytest.mark.parametrize("backend", ON_GPU, indirect=True)


def stepper(op, given, backend):
    """A function that runs the op on `given`'s tensors as they then are, without touching the host."""
    leaves = given.mapped(torch.Tensor.requires_grad_, LEAVES)
    criterion = uota_fast.UOTALoss(len(given.text), 100, backend=backend).cuda().eval()

    def step():
        if op == "objective":
            loss, results = criterion(leaves.view1, leaves.view2, leaves.text, leaves.scale, leaves.anchors), {}
        else:
            loss, results = call(op, leaves, backend)
        if loss is not None:
            results |= {"loss": loss, "gradient": torch.autograd.grad(loss, leaves.view1)[0]}
        return {name: value.detach() for name, value in results.items()}

    return step


@on_gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("op", OPS)
def test_training_sizes(backend, op, dtype):
    for shape in [(32, 10, 768), (252, 507, 123)]:
        assert_right(op, case(*shape, dtype, anchored=True), backend)


@on_gpu
@pytest.mark.parametrize("op", OPS)
def test_never_waits_for_the_gpu(backend, op):
    step = stepper(op, case(40, 9, 64, anchored=True).to("cuda"), backend.name)
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@on_gpu
@pytest.mark.parametrize("op", OPS)
def test_runs_on_the_current_stream_and_replays_with_new_values(backend, op):
    given, other = (case(40, 9, 64, seed=seed, anchored=True).to("cuda") for seed in range(2))
    other.scale.fill_(50)
    other.temperature.fill_(0.1)
    step, expected = stepper(op, given, backend.name), stepper(op, other, backend.name)()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)  # A launch on another stream would overtake the copies.
        with torch.no_grad():
            for name, value in vars(other).items():
                getattr(given, name).copy_(value)
        direct = step()
        graph.replay()
        graph.replay()
    stream.synchronize()
    torch.testing.assert_close(direct, expected)
    torch.testing.assert_close(replayed, expected)


@on_gpu
def test_a_replayed_objective_keeps_counting(backend):
    given = case(40, 9, 64).to("cuda")
    arguments = given.view1, given.view2, given.text, 100.0
    replayed, called = (uota_fast.UOTALoss(9, 1000, backend=backend.name).cuda() for _ in range(2))
    for _ in range(3):
        called(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed(*arguments)
    for _ in range(3):
        graph.replay()
    torch.testing.assert_close(replayed.state_dict(), called.state_dict())


@on_gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("op", OPS)
def test_a_gpu_that_is_not_the_current_one(backend, op):
    given = case(40, 9, 64)
    torch.testing.assert_close(*(evaluate(op, given.to(device), backend.name) for device in ("cuda:1", "cuda:0")))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize(("backend", "batch"), [("triton", 65536), ("native", 23200)])
def test_more_than_2_to_the_31_logits(backend, batch):
    if backend == "native" and torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GiB of GPU memory")
    # Sixteen groups of equal rows: each row meets its group at cosine 1 and the rest at 0.
    view = torch.eye(16, device="cuda", dtype=torch.bfloat16).repeat(batch // 16, 1).requires_grad_()
    temperature = torch.tensor(1.0, device="cuda", requires_grad=True)
    loss = uota_fast.nt_xent(view, view, temperature, backend=backend)
    loss.backward()
    alike, unlike = (2 * batch / 16 - 1) * math.e, 2 * batch * 15 / 16
    assert loss.item() == pytest.approx(math.log(alike + unlike) - 1, rel=1e-5)
    assert temperature.grad.item() == pytest.approx(unlike / (alike + unlike), rel=1e-2)
    torch.testing.assert_close(view.grad[-16:], view.grad[:16], rtol=2e-2, atol=1e-7)


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer(tool, pytestconfig):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on PATH")
    chosen = "cuda and not emulated and (random_shapes or ragged or smallest)"
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--kernel-name=kns=uota"]
    command += [sys.executable, "-m", "pytest", "-q", "tests/ops/test_backends.py", "-k", chosen]
    # Without torch's pool, each tensor's bounds are the sanitizer's.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, check=True)
