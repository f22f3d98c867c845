"""What can be checked of the fused engine without a GPU. Triton fixes its mode on import, hence the subprocesses."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton", reason="Triton is not installed")
HERE = Path(__file__).parent


def run(*arguments):
    result = subprocess.run([sys.executable, *arguments], cwd=HERE.parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_kernels_pass_their_tests_in_the_interpreter():
    output = run("-m", "pytest", "-q", "-p", "tests.model.emulation", HERE / "test_fused.py")
    assert "passed" in output and "skipped" not in output


def test_a_real_step_compiles_to_tensor_core_code_that_fits():
    cases = ["90:ViT-L-14:fp8", "80:ViT-B-16:bf16"]
    kernels = [json.loads(line) for line in run("-m", "tests.model.compile_ahead", *cases).splitlines()]
    assert [sum(kernel["case"] == case for kernel in kernels) for case in cases] == [14, 12]
    for kernel in kernels:
        assert kernel["shared"] <= 99 * 1024, kernel
        assert kernel["stack"] <= 64, kernel
        hopper, name = kernel["case"].startswith("90"), kernel["kernel"]
        if name in ("_expand", "_contract_backward") and hopper:
            assert kernel["QGMMA"] and kernel["UTMALDG"] and kernel["registers"] <= 128, kernel
        elif "norm" not in name and "quantise" not in name:
            assert kernel["HGMMA" if hopper else "HMMA"] and kernel["LDGSTS"], kernel
