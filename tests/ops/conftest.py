"""Every way that the fused ops can run, as the `backend` fixture."""

import hashlib
import importlib.util
import os
import subprocess
import sysconfig
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pybind11
import pytest
import torch

from uota_fast.ops import backends, cpu_tiles, native, strips

ROOT = Path(__file__).parents[2]
ON_GPU = [pytest.param(kind, marks=pytest.mark.gpu) for kind in ("cuda", "triton")]
# Triton fixes its mode on import, so test_triton.py runs these tests again in a process of their own.
INTERPRETED = ["triton interpreted"] if os.environ.get("TRITON_INTERPRET") == "1" else []
KINDS = ["cpu", "cpu strips", "cuda emulated", *INTERPRETED, *ON_GPU]
CPU_VARIANTS = ["cpu 4 lanes", "cpu 16 lanes", "cpu strips 16 lanes", "cpu strips kept"]


class Backend(NamedTuple):
    kind: str
    name: str
    device: str


@pytest.fixture(scope="session")
def emulated(request):
    """The native module built for the host alone: its CUDA kernels emulated, its CPU kernels as wide as AVX-512's."""
    emulation = Path(__file__).parent / "emulation"
    sources = sorted(file for folder in (ROOT / "kernels", ROOT / "csrc", emulation) for file in folder.rglob("*.*"))
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()[:16]
    folder = request.config.cache.mkdir(f"emulated-{digest}")
    module = folder / f"_native{sysconfig.get_config_var('EXT_SUFFIX')}"
    if not module.exists():
        includes = [emulation, ROOT / "kernels", pybind11.get_include(), sysconfig.get_path("include")]
        flags = ["-std=c++17", "-Og", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-Wno-psabi"]
        defines = ["-DUOTA_CUDA", "-DUOTA_ISA=baseline", "-DUOTA_LANES=16"]
        units = ["csrc/module.cpp", "kernels/cpu/dispatch.cpp", "kernels/cpu/kernels.cpp", "kernels/cuda/launch.cu"]
        command = ["c++", *flags, *defines, *(f"-I{path}" for path in includes), "-xc++", *units, "-o", folder / "new"]
        subprocess.run(command, cwd=ROOT, check=True)
        (folder / "new").rename(module)
    specification = importlib.util.spec_from_file_location("emulated._native", module)
    loaded = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(loaded)
    return loaded


@pytest.fixture(params=KINDS)
def backend(request, monkeypatch):
    kind = request.param
    if kind == "cuda" and (problem := backends.backend_status()["native (CUDA)"]):
        pytest.skip(problem)
    if kind.startswith("cpu"):
        monkeypatch.setattr(backends, "WHOLE_ON_CPU", (0, 0) if "strips" in kind else (1 << 40, 1 << 40))
    if "strips" in kind:  # So little memory that small problems take several strips.
        monkeypatch.setattr(cpu_tiles, "STRIP_BYTES", 4096)
        monkeypatch.setattr(cpu_tiles, "PAIRED_STRIP_BYTES", 4096)
        monkeypatch.setattr(cpu_tiles, "KEPT_BYTES", 1 << 30 if "kept" in kind else 0)
    if kind.startswith("triton"):
        from uota_fast.ops.triton import tiles

        monkeypatch.setattr(tiles, "STRIP_BYTES", 1 << 17)
        monkeypatch.setattr(tiles, "PAIRED_STRIP_BYTES", 1 << 17)
        monkeypatch.setattr(strips, "_FEW_CLASSES", 100)
    if kind == "triton interpreted" and "ragged" not in request.node.name:
        # The interpreter's time goes by the number of programs, so most tests give each program more rows.
        for name in ("embeddings.ROWS", "open_set.JUDGED_ROWS", "open_set.SCALED_ROWS", "paired.MERGED"):
            monkeypatch.setattr(f"uota_fast.ops.triton.{name}", tiles.core.tl.constexpr(64))
    if "16 lanes" in kind or kind == "cuda emulated":
        for user in (native, cpu_tiles):
            monkeypatch.setattr(user, "_native", request.getfixturevalue("emulated"))
    if kind == "cuda emulated":
        monkeypatch.setattr(backends, "WHOLE_ON_CPU", (1 << 40, 1 << 40))
        monkeypatch.setattr(native, "_place", lambda tensor: (0, 0))
    if "4 lanes" in kind:
        request.addfinalizer(partial(native._native.use_instructions, native._native.instructions()))
        assert native._native.use_instructions("baseline")

    # In this mode torch.empty fills its memory with NaN, which shows up whatever a kernel leaves unwritten.
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    yield Backend(kind, "triton" if "triton" in kind else "native", "cuda" if kind in ("cuda", "triton") else "cpu")
    torch._C._set_deterministic_algorithms(False)
