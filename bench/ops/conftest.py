"""Keeps the sweep's results, a file for each kind of hardware, and rewrites the docs' table and plot from them."""

import json
import platform
from importlib.metadata import distributions

import pytest
import torch
from cpuinfo import get_cpu_info

from bench.ops.publish import RESULTS, publish
from uota_fast.ops import _native

PACKAGES = {"torch", "triton", "open_clip_torch", "memeff", "cut-cross-entropy", "liger_kernel", "liger-kernel"}


def hardware_of(device):
    if device == "cuda":
        return torch.cuda.get_device_name()
    return f"{torch.get_num_threads()} cores of an {get_cpu_info()['brand_raw']} ({_native.instructions()})"


@pytest.fixture(scope="session")
def record():
    found = {}

    def keep(case, name, result):
        found.setdefault(case.device, {}).setdefault(str(case), {})[name] = result

    yield keep
    versions = {each.name: each.version for each in distributions() if each.name in PACKAGES}
    for device, cases in found.items():
        hardware = hardware_of(device)
        file = RESULTS / f"{'-'.join(''.join(c if c.isalnum() else ' ' for c in hardware.lower()).split())}.json"
        # A case is replaced whole, so that every ratio comes from one run.
        earlier = json.loads(file.read_text())["cases"] if file.exists() else {}
        timed = {case: results for case, results in cases.items() if {"fused", "eager", "compile"} <= results.keys()}
        if timed:
            RESULTS.mkdir(exist_ok=True)
            versions["python"] = platform.python_version()
            file.write_text(
                json.dumps({"hardware": hardware, "versions": versions, "cases": earlier | timed}, indent=1) + "\n"
            )
            publish()
