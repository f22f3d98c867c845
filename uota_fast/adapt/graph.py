"""Replay a whole training step (augmentation, forward, loss, backward and optimiser) as one CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor

WARM_UP_STEPS = 3


class _GraphedStep:
    def __init__(self, step: Callable[..., Tensor]) -> None:
        self.step = step
        self.calls = 0
        self.graph: torch.cuda.CUDAGraph | None = None
        self.stream: torch.cuda.Stream | None = None
        self.inputs: tuple[Tensor, ...] = ()
        self.output = torch.empty(0)

    def __call__(self, *inputs: Tensor) -> Tensor:
        if not all(tensor.is_cuda for tensor in inputs):
            return self.step(*inputs)
        self.calls += 1
        with torch.cuda.device(inputs[0].device):
            if self.calls <= WARM_UP_STEPS:
                return self._warm_up(inputs)
            if self.graph is None:
                self.graph = self._capture(inputs)
            if [(t.shape, t.dtype) for t in inputs] != [(t.shape, t.dtype) for t in self.inputs]:
                return self.step(*inputs)
            for static, tensor in zip(self.inputs, inputs, strict=True):
                static.copy_(tensor)
            self.graph.replay()
            return self.output.clone()

    def _warm_up(self, inputs: tuple[Tensor, ...]) -> Tensor:
        """A real step on the capture's stream: kernels compile, and the optimiser makes its state."""
        self.stream = self.stream or torch.cuda.Stream()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            output = self.step(*inputs)
        torch.cuda.current_stream().wait_stream(self.stream)
        return output.clone()

    def _capture(self, inputs: tuple[Tensor, ...]) -> torch.cuda.CUDAGraph:
        self.inputs = tuple(tensor.clone() for tensor in inputs)
        graph = torch.cuda.CUDAGraph()
        # Loader threads may pin memory meanwhile, which the default mode would count as an error.
        with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
            self.output = self.step(*self.inputs)
        return graph


def graphed(step: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`step(*tensors)`, captured after a few ordinary calls. Every call takes exactly one step.

    The step must not synchronise with the host (no `.item()`, no branch on a tensor), must start with
    `zero_grad(set_to_none=True)`, and needs an optimiser made with `capturable=True`. Inputs off the GPU,
    or of another shape than those captured, take an ordinary call.
    """
    return _GraphedStep(step)
