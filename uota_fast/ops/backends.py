"""Which backends work here, and which one `auto` takes."""

import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from uota_fast.ops.strips import Strips
from uota_fast.ops.task import Engine

BACKENDS = ("auto", "native", "triton", "reference")

# The crossovers, up to which one native call beats strips. `pytest bench/ops -k crossover` prints a machine's own.
WHOLE_ON_CPU = 512, 4096  # the shorter and the longer side of the logits; measured
WHOLE_ON_GPU = 1 << 20, 4096  # logits and classes; estimated from memory traffic and launch counts, never timed

try:
    import_module("uota_fast.ops._native")  # on its own, since `from` would blame a missing file on a circular import
    from uota_fast.ops import _native, cpu_tiles, native

    _NO_NATIVE = None
except ImportError as error:
    _NO_NATIVE = f"the compiled module did not load ({error}); install uota_fast with pip to build it"

_NO_TRITON = None if find_spec("triton") else "Triton is not installed"
_SOME_GPU_KERNELS = torch.version.cuda is not None and not (_NO_TRITON and (_NO_NATIVE or not _native.has_cuda))


@cache
def _gpu_problem(index: int) -> str | None:
    if torch.version.cuda is None:
        return "this build of torch has no CUDA"
    if not torch.cuda.is_available():
        return "torch finds no CUDA GPU"
    capability = torch.cuda.get_device_capability(index)
    return None if capability >= (8, 0) else "this GPU is sm_{}{}, and sm_80 or newer is needed".format(*capability)


@cache
def _native_problem(index: int) -> str | None:
    """On the GPU of that index, or on the CPU for -1."""
    if _NO_NATIVE or index < 0:
        return _NO_NATIVE
    return (_native.has_cuda and _gpu_problem(index)) or _native.cuda_problem(index)


def _triton_problem(index: int) -> str | None:
    if index < 0 and os.environ.get("TRITON_INTERPRET") != "1":
        return "it needs tensors on a CUDA GPU"
    return _NO_TRITON or (_gpu_problem(index) if index >= 0 else None)


def backend_status() -> dict[str, str | None]:
    """For each backend, None if it works here, and otherwise the reason why not."""
    gpu = torch.cuda.current_device() if torch.cuda.is_available() else 0
    return {
        "reference": None,
        "native (CPU)": _native_problem(-1),
        "native (CUDA)": _native_problem(gpu),
        "triton": _triton_problem(gpu),
    }


def check_name(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}.")


def is_fused(backend: str, rows: Tensor, columns: Tensor) -> bool:
    """Whether a fused backend runs, rather than the reference. torch.compile traces this, so it looks at no sizes."""
    double = rows.dtype == torch.float64 or columns.dtype == torch.float64
    if backend == "auto":
        if rows.is_cuda:
            return not double and _SOME_GPU_KERNELS and _gpu_is_served(rows.device)
        return not double and rows.is_cpu and not _NO_NATIVE
    check_name(backend)
    if backend == "reference":
        return False
    if double:
        raise TypeError(f"backend {backend!r} takes fp32, bf16 and fp16 embeddings, not fp64.")
    if not (rows.is_cpu or rows.is_cuda):
        raise ValueError(f"backend {backend!r} cannot run on {rows.device}.")
    return True


def _gpu_is_served(device: torch.device) -> bool:
    if torch.compiler.is_compiling():
        return torch.cuda.get_device_properties(device.index).major >= 8  # which the compiler folds to a constant
    return not (_native_problem(device.index) and _triton_problem(device.index))


@cache
def _strips(backend: str) -> Strips:
    if backend == "native":
        return Strips(cpu_tiles)
    from uota_fast.ops.triton import tiles  # Triton takes a second to import.

    return Strips(tiles)


def choose(backend: str, beside: Tensor, rows: int, classes: int, contrast: bool, forward_only: bool = False) -> Engine:
    """The engine for logits of `rows` by `classes`, and of the rows among themselves if `contrast`."""
    index = beside.get_device()
    if index < 0:
        columns, (shorter, longer) = classes + contrast * rows // 2, WHOLE_ON_CPU  # Symmetry halves the work.
        small = (rows <= shorter or columns <= shorter) and (forward_only or (rows <= longer and columns <= longer))
    else:
        small = rows * max(classes + contrast * rows, 32) <= WHOLE_ON_GPU[0] and classes <= WHOLE_ON_GPU[1]
    if backend == "auto":
        use_native = index < 0 or (not _native_problem(index) and (small or _triton_problem(index)))
        backend = "native" if use_native else "triton"
    if problem := _native_problem(index) if backend == "native" else _triton_problem(index):
        raise ValueError(f"backend {backend!r} cannot run: {problem}.")
    return native if backend == "native" and (small or index >= 0) else _strips(backend)


def is_whole(engine: Engine) -> bool:
    """Whether the engine takes the whole objective in one call."""
    return not isinstance(engine, Strips)
