"""Each way to compute an op, as a function of no arguments that runs it forwards and backwards."""

import pytest
import torch
from torch.nn import functional as F

import uota_fast
from bench.ops.inputs import embeddings
from uota_fast.ops import reference

SCALE, TEMPERATURE = 100.0, 0.01
# These two compute a plain cross-entropy on labels that they are given, which is only part of the open-set loss.
CROSS_ENTROPY_PEERS = ["cut-cross-entropy", "Liger"]


def contenders(case):
    names = ["fused", "eager", "compile"] + ["open_clip"] * (case.op == "clip_loss")
    if case.device == "cuda":
        names += ["fused + graph", "compile + graph"] + ["memeff"] * (case.op == "clip_loss")
        names += CROSS_ENTROPY_PEERS * (case.op == "open_set_loss" and case.dtype != torch.float32)
    return names


def inputs_of(case):
    return embeddings(case.batch, case.classes, case.features, case.dtype, case.device)


def thresholds_of(text):
    return (torch.full((len(text),), value, device=text.device) for value in (0.9, 0.45))


def _op(op, text, backend):
    ops, options = (reference, {}) if backend == "reference" else (uota_fast, {"backend": backend})
    threshold_in, threshold_out = thresholds_of(text)
    criterion = uota_fast.UOTALoss(len(text), 100_000, backend=backend).to(text.device)

    def open_set_loss(view1, view2):
        loss_in, loss_out, *counts = ops.open_set_loss(
            view1, view2, text, SCALE, threshold_in, threshold_out, **options
        )
        return loss_in + loss_out, counts

    return {
        "objective": lambda view1, view2: (criterion(view1, view2, text, SCALE),),
        "open_set_loss": open_set_loss,
        "nt_xent": lambda view1, view2: (ops.nt_xent(view1, view2, TEMPERATURE, **options),),
        "clip_loss": lambda image, text: (ops.clip_loss(image, text, SCALE, **options),),
        "classify": lambda image, _: ops.classify(image, text, SCALE, **options)[::-1],
    }[op]


def _peer(name, view1, view2, text):
    if name == "open_clip":
        loss, scale = pytest.importorskip("open_clip").ClipLoss(cache_labels=True), torch.tensor(SCALE).to(text.device)
        return lambda image, text: (loss(F.normalize(image), F.normalize(text), scale),)
    if name == "memeff":
        loss = pytest.importorskip("memeff").MemoryEfficientCLIPLoss(temperature=1 / SCALE, stable=False)
        return lambda image, text: (loss(image, text),)
    weight, label = F.normalize(text) * SCALE, uota_fast.classify(torch.cat([view2, view1]), text, SCALE).label
    if name == "cut-cross-entropy":
        loss = pytest.importorskip("cut_cross_entropy").linear_cross_entropy
        return lambda *views: (loss(F.normalize(torch.cat(views)), weight, label),)
    if name == "Liger":
        loss = pytest.importorskip("liger_kernel.transformers").LigerFusedLinearCrossEntropyLoss()
        return lambda *views: (loss(weight, F.normalize(torch.cat(views)), label),)
    assert name == "cross-entropy"
    return lambda *views: (F.cross_entropy(F.normalize(torch.cat(views)) @ weight.T, label),)


def _graphed(step):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()

    def replay():
        graph.replay()
        return results

    return replay


def step_of(name, op, view1, view2, text):
    """Gives the loss and the first view's gradient, or the confidences. The class texts are frozen."""
    kind, _, graph = name.partition(" + ")
    backend = {
        "fused": "auto",
        "eager": "reference",
        "compile": "reference",
        "native": "native",
        "triton": "triton",
    }.get(kind)
    function = _op(op, text, backend) if backend else _peer(kind, view1, view2, text)
    if kind == "compile":
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, dynamic=False)
    views = [view.detach().requires_grad_(op != "classify") for view in (view1, view2)]

    def step():
        value = function(*views)[0]
        return (value,) if op == "classify" else (value.detach(), torch.autograd.grad(value, views)[0])

    return _graphed(step) if graph else step


def waited(step, device):
    return (lambda: (step(), torch.cuda.synchronize())) if device == "cuda" else step
