"""What can be checked of the Triton kernels without a GPU. Triton fixes its mode on import, hence the processes."""

import json
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

# Bytes a thread. Two programs a multiprocessor leave 128 registers, and sm_80 holds its operands in them too.
MOST_SPILLED = {"90:bfloat16": 256, "80:float16": 512}
TARGETS = list(MOST_SPILLED)
SHARED_BYTES = 99 * 1024  # the most for one block on sm_86 and sm_89; sm_80 and sm_90 allow more


@pytest.fixture(scope="module")
def output_of(pytestconfig):
    """The processes start together, since each takes one core for a good while."""
    commands = {target: ["tests.ops.compile_ahead", target] for target in TARGETS}
    if not torch.cuda.is_available():
        commands["interpreter"] = ["pytest", "-q", "-p", "tests.ops.interpreter", "-k", "interpreted", "tests/ops"]
    options = {"cwd": pytestconfig.rootpath, "stdout": subprocess.PIPE, "text": True}
    running = {
        name: subprocess.Popen([sys.executable, "-m", *command], **options) for name, command in commands.items()
    }

    def finished(name):
        output, _ = running[name].communicate()
        assert running[name].returncode == 0, output[-5000:]
        return output

    yield finished
    for process in running.values():
        process.kill()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs the Triton kernels themselves")
def test_in_the_interpreter(output_of):
    assert " passed" in output_of("interpreter")


@pytest.mark.parametrize("target", TARGETS)
def test_ahead_of_time(output_of, target):
    """This also fails if a new batch size needs a new kernel."""
    output = output_of(target)
    kernels = [json.loads(line) for line in output.splitlines()]
    tiles = [kernel for kernel in kernels if kernel["kernel"] in ("peaks_kernel", "rests_kernel", "weigh_kernel")]
    assert len({kernel["kernel"] for kernel in tiles}) == 3
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_BYTES, kernel
    for kernel in tiles:
        assert kernel["HGMMA" if target.startswith("90") else "HMMA"] and kernel["LDGSTS"], kernel
        assert kernel["stack"] <= MOST_SPILLED[target], kernel


@pytest.mark.parametrize("op", ["open_set_loss", "nt_xent", "clip_loss"])
def test_memory_grows_no_faster_than_the_inputs(op):
    from bench.ops.gpu_memory import peak_mebibytes

    assert peak_mebibytes(op, 65536, 100_000) <= 4 * peak_mebibytes(op, 16384, 25_000)
