"""What can be checked of the Triton kernels without a GPU. Triton fixes its mode on import, hence the processes."""

import json
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

SHARED_BYTES = 99 * 1024  # the most for one block on sm_86 and sm_89; sm_80 and sm_90 allow more


@pytest.fixture
def python(pytestconfig):
    def run(*arguments):
        result = subprocess.run([sys.executable, *arguments], cwd=pytestconfig.rootpath, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-5000:]
        return result.stdout

    return run


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs the Triton kernels themselves")
def test_in_the_interpreter(python):
    assert " passed" in python("-m", "pytest", "-q", "-p", "tests.ops.interpreter", "-k", "interpreted", "tests/ops")


def test_ahead_of_time(python):
    """This also fails if a new batch size needs a new kernel."""
    output = python("-m", "tests.ops.compile_ahead", "90:bfloat16", "80:float16", "80:float32")
    kernels = [json.loads(line) for line in output.splitlines()]
    tiles = [kernel for kernel in kernels if kernel["kernel"] in ("peaks_kernel", "rests_kernel", "weigh_kernel")]
    assert len({(kernel["target"], kernel["kernel"]) for kernel in tiles}) == 9
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_BYTES, kernel
    for kernel in tiles:
        assert kernel["HGMMA" if kernel["target"].startswith("90") else "HMMA"] and kernel["LDGSTS"], kernel
        assert kernel["stack"] <= 256 or "float32" in kernel["target"], kernel
