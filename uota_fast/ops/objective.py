"""The whole UOTA objective as a module."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch import distributed as dist

from uota_fast.ops import checks
from uota_fast.ops.backends import check_name, choose, is_fused, is_whole
from uota_fast.ops.distributed import gather, world_size
from uota_fast.ops.functional import classify, nt_xent, open_set_loss, run
from uota_fast.ops.reference import Scalar, class_weights
from uota_fast.ops.task import OPEN_SET, Rule, Task, Update, dense

TERMS = ("in", "out", "contrast")
_BUFFERS = ("count_in", "count_out", "threshold_in", "threshold_out")


class UOTALoss(nn.Module):
    """loss_in + loss_out + omega * loss_contrast, with class-wise thresholds that follow running class counts.

    A call uses the thresholds as they stand and then, in training mode, updates them. `beta` fixes them at
    `beta * delta` instead. `terms` names the terms that are added up; `parts` holds all three from the last call,
    unweighted and detached (a contrast that is switched off is not computed, and reads 0).
    `distributed` (the default once torch.distributed is initialised) makes DDP's ranks act as one batch.
    """

    count_in: Tensor
    count_out: Tensor
    threshold_in: Tensor
    threshold_out: Tensor

    def __init__(
        self,
        num_classes: int,
        dataset_size: int,
        *,
        delta_in: float = 0.95,
        delta_out: float = 0.5,
        gamma: float = 4.0,
        omega: float = 1.0,
        temperature: float = 0.01,
        beta: float | None = None,
        terms: Iterable[str] = TERMS,
        backend: str = "auto",
        distributed: bool | None = None,
    ) -> None:
        super().__init__()
        terms = tuple(terms)
        if not terms or not set(terms) <= set(TERMS):
            raise ValueError(f"terms must name some of {', '.join(TERMS)}, not {terms}.")
        for name, value in (("num_classes", num_classes), ("dataset_size", dataset_size), ("temperature", temperature)):
            if not value > 0:
                raise ValueError(f"{name} must be positive, not {value}.")
        for name, value in (("gamma", gamma), ("omega", omega), ("beta", beta or 0)):
            if not value >= 0:
                raise ValueError(f"{name} must be zero or more, not {value}.")
        checks.share("delta_in", delta_in)
        checks.share("delta_out", delta_out)
        check_name(backend)
        self.num_classes, self.dataset_size = num_classes, dataset_size
        self.delta_in, self.delta_out, self.gamma, self.beta = delta_in, delta_out, gamma, beta
        self.omega, self.temperature, self.terms = omega, temperature, terms
        self.backend, self.distributed = backend, distributed
        self.parts = torch.zeros(len(TERMS))
        for side, delta in (("in", delta_in), ("out", delta_out)):
            threshold = torch.full((num_classes,), delta * (1 if beta is None else beta), dtype=torch.float32)
            self.register_buffer(f"count_{side}", torch.zeros_like(threshold))
            self.register_buffer(f"threshold_{side}", threshold)

    @torch.no_grad()
    def start(self, embeddings: Tensor, text: Tensor, scale: Scalar) -> None:
        """Start the running counts from one pass over the data set, a sample of it, or this rank's share of it."""
        checks.embeddings("embeddings", embeddings)
        self._check_text(text, embeddings)
        label, confidence = classify(embeddings, text, scale, backend=self.backend)
        chosen = torch.stack([confidence >= self.delta_in, 1 - confidence >= self.delta_out, label >= 0])
        counts = label.new_zeros(3, self.num_classes).index_add_(1, label, chosen.long())
        if self._ranks() > 1:
            dist.all_reduce(counts)
        count_in, count_out = counts[:2] * (self.dataset_size / counts[2].sum())
        self._update(count_in, count_out, keep=0.0)

    def forward(
        self,
        view1: Tensor,  # [B, D]
        view2: Tensor,  # [B, D]
        text: Tensor,  # [K, D]
        scale: Scalar,
        anchors: Tensor | None = None,  # [B]
        temperature: Scalar | None = None,
    ) -> Tensor:
        checks.views(view1, view2)
        self._check_text(text, view1)
        temperature = checks.scalar("temperature", self.temperature if temperature is None else temperature, view1)
        ranks, rows, contrast = self._ranks(), 2 * view1.shape[0], "contrast" in self.terms
        # The max is of integers: Inductor truncates that of a symbolic float, which would forget the running counts.
        keep = max(0, self.dataset_size - rows * ranks) / self.dataset_size
        if (
            ranks > 1
            or torch.compiler.is_compiling()
            or not is_fused(self.backend, view1, text)
            or not is_whole(engine := choose(self.backend, view1, rows, self.num_classes, contrast))
        ):
            return self._composed(view1, view2, text, scale, anchors, temperature, ranks, keep)

        # nn.Module's attribute hooks would take longer than the kernels' launches.
        buffers: dict[str, Any] = self._buffers
        scale, anchors = checks.scalar("scale", scale, view1), checks.anchors(anchors, view1, self.num_classes)
        parts = self.__dict__["parts"] = view1.new_empty(len(TERMS), dtype=torch.float32)
        running = (buffers["count_in"], buffers["count_out"]) if self.training else (None, None)
        update = Update(running[0], running[1], keep, self.gamma if self.beta is None else -1.0, parts)
        thresholds = buffers["threshold_in"], buffers["threshold_out"]
        rule = Rule(*thresholds, self.delta_in, self.delta_out, anchors, None, update)
        task = Task(OPEN_SET, contrast, True, 0, self._weights(), rule)
        return run(engine, task, dense(view1), dense(view2), dense(text), scale, temperature if contrast else 1.0)[0]

    def _composed(
        self,
        view1: Tensor,
        view2: Tensor,
        text: Tensor,
        scale: Scalar,
        anchors: Tensor | None,
        temperature: Scalar,
        ranks: int,
        keep: float,
    ) -> Tensor:
        loss_in, loss_out, count_in, count_out = open_set_loss(
            view1,
            view2,
            text,
            scale,
            self.threshold_in,
            self.threshold_out,
            delta_in=self.delta_in,
            delta_out=self.delta_out,
            anchors=anchors,
            backend=self.backend,
        )
        if "contrast" not in self.terms:
            contrast = torch.zeros_like(loss_in)
        else:
            if ranks > 1:
                view1, view2 = gather(torch.stack([view1, view2], dim=1), "repeated").unbind(dim=1)
            contrast = nt_xent(view1, view2, temperature, backend=self.backend)
        if self.training:
            if ranks > 1:
                counts = torch.stack([count_in, count_out])
                dist.all_reduce(counts)
                count_in, count_out = counts
            self._update(count_in, count_out, keep)
        self.parts = torch.stack([loss_in, loss_out, contrast]).detach()
        weight_in, weight_out, weight_contrast = self._weights()
        return weight_in * loss_in + weight_out * loss_out + weight_contrast * contrast

    def _weights(self) -> tuple[float, float, float]:
        terms = self.terms
        return float("in" in terms), float("out" in terms), self.omega if "contrast" in terms else 0.0

    def _update(self, count_in: Tensor, count_out: Tensor, keep: float) -> None:
        for running, count, threshold, delta in (
            (self.count_in, count_in, self.threshold_in, self.delta_in),
            (self.count_out, count_out, self.threshold_out, self.delta_out),
        ):
            running.mul_(keep).add_(count)
            if self.beta is None:
                threshold.copy_(delta * class_weights(running, self.gamma))

    def _ranks(self) -> int:
        return 1 if self.distributed is False else dist.get_world_size() if self.distributed else world_size()

    def _check_text(self, text: Tensor, beside: Tensor) -> None:
        checks.embeddings("text", text, beside)
        shape, device = (self.num_classes,), text.device
        if text.shape[0] != self.num_classes:
            raise ValueError(f"text must have {self.num_classes} rows, one for each class, not {text.shape[0]}.")
        # The kernels write to the buffers, which a caller may have replaced.
        for name in _BUFFERS:
            buffer: Any = self._buffers[name]
            if buffer.device != device:
                raise ValueError(f"text is on {device}, but this UOTALoss is on {buffer.device}: move it with .to().")
            if buffer.dtype != torch.float32 or buffer.shape != shape or not buffer.is_contiguous():
                raise ValueError(f"{name} must stay a contiguous fp32 tensor of shape {list(shape)}.")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a model to its device, but never into half precision, where counts stop growing."""

        def move(buffer: Tensor) -> Tensor:
            moved = fn(buffer)
            return moved if moved.dtype == buffer.dtype else buffer.to(moved.device)

        return super()._apply(move, recurse)
