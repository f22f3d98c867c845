"""A pytest plugin that runs Triton kernels in the interpreter, with a GPU's rounding to bf16 and e4m3.

The interpreter alone truncates instead of rounding, and multiplies bf16 matrices as if they held integers.
"""

import os
from types import SimpleNamespace

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

DTYPES = {tl.float32: torch.float32, tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn}
BITS = {8: torch.uint8, 16: torch.uint16, 32: torch.uint32}


def convert(data, source, target, rounding=None):
    values = torch.from_numpy(np.array(data)).view(DTYPES[source]).float()
    if target == tl.float8e4nv:
        assert not (values.abs() > 448).any(), "a value saturates e4m3"
    return values.to(DTYPES[target]).view(BITS[target.primitive_bitwidth]).numpy()


def dot(builder, a, b, accumulator, *options):
    a, b = (convert(x.data, x.dtype.scalar, tl.float32).view(np.float32) for x in (a, b))
    return interpreter.TensorHandle(a @ b + accumulator.data, tl.float32)


def patch_language_once(function, patch=interpreter._patch_lang, patched=set()):  # noqa: B006
    """The interpreter would redo this, at some milliseconds, on every call of a helper."""
    if function.__module__ not in patched:
        patched.add(function.__module__)
        patch(function)
        tl.tensor.__index__ = lambda self: self.handle.data.item()  # Triton 3.6's own fails with NumPy 2.4
    return SimpleNamespace(restore=lambda: None)


triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: SimpleNamespace(arch=90)))
interpreter._patch_lang = patch_language_once
interpreter._convert_float = convert
interpreter.InterpreterBuilder.create_dot = dot
