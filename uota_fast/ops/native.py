"""The engine for small problems: one native call forwards and one backwards, on the CPU or a GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from uota_fast.ops import _native
from uota_fast.ops.reference import Scalar
from uota_fast.ops.task import Inputs, Rule, Task, Tensors

_DTYPES = {torch.float32: (0, 4), torch.bfloat16: (1, 2), torch.float16: (2, 2)}  # code and bytes


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def rows_at(first: Tensor | None, second: Tensor | None = None) -> tuple | None:
    if first is None:
        return None
    code, size = _DTYPES[first.dtype]
    if second is None:
        return first.data_ptr(), 0, first.stride(0) * size, 0, first.shape[0], code
    return (
        first.data_ptr(),
        second.data_ptr(),
        first.stride(0) * size,
        second.stride(0) * size,
        2 * first.shape[0],
        code,
    )


def rule_at(rule: Rule) -> tuple:
    threshold_in, threshold_out, delta_in, delta_out, anchors, counts, update = rule
    count_in = address(counts)
    count_out = count_in and count_in + 8 * threshold_in.shape[0]
    running_in, running_out, keep, gamma, _ = update or (None, None, 0.0, 0.0, None)
    return (
        (threshold_in.data_ptr(), delta_in, count_in, address(running_in)),
        (threshold_out.data_ptr(), delta_out, count_out, address(running_out)),
        address(anchors),
        keep,
        gamma,
    )


def _problem(task: Task, inputs: Inputs) -> tuple:
    first, second, columns, scale, temperature = inputs
    return (
        rows_at(first, second),
        rows_at(columns),
        first.shape[1],
        task.cross,
        task.contrast,
        task.normalise,
        task.offset,
        scale if isinstance(scale, float) else scale.data_ptr(),
        temperature if isinstance(temperature, float) else temperature.data_ptr(),
        task.weights or (1.0, 1.0, 0.0),
    )


def _place(tensor: Tensor) -> tuple[int, int]:
    """The device's index and its current stream, or -1 and the number of threads."""
    device = tensor.get_device()
    return device, torch.get_num_threads() if device < 0 else torch._C._cuda_getCurrentRawStream(device)


def _run(task: Task, inputs: Inputs, results: tuple) -> Tensor:
    problem, (device, queue) = _problem(task, inputs), _place(inputs[0])
    workspace = inputs[0].new_empty(_native.workspace_floats(problem, device), dtype=torch.float32)
    _native.forward(problem, task.rule and rule_at(task.rule), results, workspace.data_ptr(), device, queue)
    return workspace


def classify(task: Task, image: Tensor, text: Tensor, scale: Scalar) -> tuple[Tensor, Tensor]:
    count = image.shape[0]
    label, confidence = image.new_empty(count, dtype=torch.int64), image.new_empty(count, dtype=torch.float32)
    _run(task, (image, None, text, scale, 1.0), (0, None, label.data_ptr(), confidence.data_ptr()))
    return label, confidence


def forward(task: Task, inputs: Inputs, wanted: Sequence[bool]) -> tuple[tuple[Tensor, ...], Tensors]:
    loss = inputs[0].new_empty((), dtype=torch.float32)
    if task.weights is None:
        loss_out = torch.empty_like(loss)
        return (loss, loss_out), (_run(task, inputs, (0, (loss.data_ptr(), loss_out.data_ptr(), 0), 0, 0)),)
    parts = None
    if task.rule and task.rule.update:
        start = task.rule.update.parts.data_ptr()
        parts = start, start + 4, start + 8
    return (loss,), (_run(task, inputs, (loss.data_ptr(), parts, 0, 0)),)


def backward(task: Task, inputs: Inputs, saved: Tensors, upstream: Tensors, gradients: Tensors) -> None:
    first, second, columns, scale, temperature = gradients
    leading = address(upstream[0])
    _native.backward(
        _problem(task, inputs),
        (
            (leading, leading, leading) if task.weights else (leading, address(upstream[1]), 0),
            rows_at(first, second),
            rows_at(columns),
            address(scale),
            address(temperature),
        ),
        address(saved[0]),
        *_place(inputs[0]),
    )
