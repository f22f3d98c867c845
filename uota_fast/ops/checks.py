"""Argument checks. Each error names its argument, and none waits for a GPU."""

from numbers import Real

import torch
from torch import Tensor

from uota_fast.ops.reference import ANCHOR_KNOWN, Scalar

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8)


def _tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...], beside: Tensor | None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}.")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, not {value.dtype}.")
    if beside is not None and value.device != beside.device:
        raise ValueError(f"{name} must be on {beside.device} with the embeddings, not on {value.device}.")


def embeddings(name: str, value: Tensor, beside: Tensor | None = None) -> None:
    """A matrix with a row for each item, as wide as `beside` and on its device."""
    _tensor(name, value, _FLOATS, beside)
    shape = value.shape
    if len(shape) != 2 or shape[0] == 0 or shape[1] == 0:
        raise ValueError(f"{name} must be a non-empty [rows, features] matrix, not of shape {list(shape)}.")
    if beside is not None and shape[1] != beside.shape[1]:
        raise ValueError(f"{name} must have {beside.shape[1]} features like the other embeddings, not {shape[1]}.")


def same_rows(name: str, value: Tensor, beside: Tensor) -> None:
    if value.shape[0] != beside.shape[0]:
        raise ValueError(f"{name} must have {beside.shape[0]} rows, one for each image, not {value.shape[0]}.")


def views(view1: Tensor, view2: Tensor) -> None:
    embeddings("view1", view1)
    embeddings("view2", view2, view1)
    same_rows("view2", view2, view1)
    if view2.dtype != view1.dtype:
        raise TypeError(f"view2 must have view1's dtype, {view1.dtype}, not {view2.dtype}.")


def scalar(name: str, value: Scalar, beside: Tensor) -> Scalar:
    """A positive float, or a tensor of one element, which comes back without dimensions and in fp32 or better."""
    if isinstance(value, Tensor):
        _tensor(name, value, _FLOATS, beside)
        if value.numel() != 1:
            raise ValueError(f"{name} must hold one number, not have shape {list(value.shape)}.")
        value = value.reshape(()) if value.ndim else value
        return value if value.dtype == torch.float32 or value.dtype == beside.dtype == torch.float64 else value.float()
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a float or a tensor, not {type(value).__name__}.")
    if not 0 < value < torch.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}.")
    return float(value)


def share(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must lie from 0 to 1, not be {value}.")


def thresholds(name: str, value: Tensor, text: Tensor) -> None:
    _tensor(name, value, _FLOATS, text)
    if value.shape != (text.shape[0],):
        raise ValueError(f"{name} must have shape [{text.shape[0]}], one for each class, not {list(value.shape)}.")


def anchors(value: Tensor | None, view1: Tensor, classes: int) -> Tensor | None:
    if value is None:
        return None
    _tensor("anchors", value, _INTEGERS, view1)
    if value.shape != (view1.shape[0],):
        raise ValueError(f"anchors must have shape [{view1.shape[0]}], one for each image, not {list(value.shape)}.")
    # Reading a GPU's values would stall it; there the kernels answer a bad anchor with NaN.
    if value.is_cpu and not torch.compiler.is_compiling():
        least, most = map(int, torch.aminmax(value))
        if least < ANCHOR_KNOWN or most >= classes:
            raise ValueError(f"anchors must lie from {ANCHOR_KNOWN} to {classes - 1}, not from {least} to {most}.")
    return value.long().contiguous()
