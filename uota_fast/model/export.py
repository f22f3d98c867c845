"""A tower and its decision rule as one ONNX graph: uint8 images in, verdicts out."""

import logging
import warnings
from collections.abc import Callable, Sequence

import onnx
import torch
from onnx import compose
from torch import Tensor, nn
from torch.nn import functional as F

from uota_fast.errors import UotaError
from uota_fast.model.int8.graph import IR_VERSION, OPSET
from uota_fast.model.int8.runtime import MAX_GRAPH_BYTES, int8_graph, probe_images
from uota_fast.model.plain import PlainEngine
from uota_fast.model.tower import Tower
from uota_fast.model.verdict import Verdict

OUTPUTS = (*Verdict._fields, "embedding")


class _Embedding(nn.Module):
    def __init__(self, engine: PlainEngine) -> None:
        super().__init__()
        self.engine = engine

    def forward(self, images: Tensor) -> Tensor:
        return F.normalize(self.engine(images.permute(0, 3, 1, 2).float() / 255), dim=-1)


class _Decision(nn.Module):
    def __init__(self, head: nn.Module, taught: nn.Module | None) -> None:
        super().__init__()
        self.head = head
        self.taught = taught

    def forward(self, embeddings: Tensor) -> tuple[Tensor, ...]:
        embeddings = embeddings.half().float()  # as training and predict round them
        verdict = self.head(embeddings)
        return *(verdict if self.taught is None else self.taught(embeddings, verdict)), embeddings


def classifier_graph(tower: Tower, head: nn.Module, taught: nn.Module | None) -> onnx.ModelProto:
    """In int8, the tower's part is the very graph that `Tower.embed` runs."""
    front = int8_graph(tower.clip, tower.adapters) if tower.precision == "int8" else _float_graph(tower)
    back = _trace(_Decision(head, taught), torch.eye(2, tower.clip.dim), "embeddings", OUTPUTS)
    compose.add_prefix(back, "decision/", rename_inputs=False, rename_outputs=False, inplace=True)
    # Appended in place: onnx's own merge would copy the tower's weights several times.
    front.graph.ClearField("output")
    for field in ("node", "initializer", "output"):
        getattr(front.graph, field).extend(getattr(back.graph, field))
    front.ClearField("metadata_props")
    return front


def _float_graph(tower: Tower) -> onnx.ModelProto:
    if sum(4 * weight.numel() for weight in tower.clip.model.visual.parameters()) > MAX_GRAPH_BYTES:
        raise UotaError("In fp32 this model is past the 2 GB that one ONNX file holds; use int8 or a smaller model.")
    embedding = _Embedding(PlainEngine(tower.clip, tower.adapters))
    return _trace(embedding, probe_images(tower.clip.size).contiguous(), "images", ["embeddings"])


def _trace(module: nn.Module, example: Tensor, input_name: str, output_names: Sequence[str]) -> onnx.ModelProto:
    def export() -> onnx.ModelProto:
        program = torch.onnx.export(
            module.eval(),
            (example,),
            input_names=[input_name],
            output_names=list(output_names),
            dynamic_shapes=({0: "batch"},),
            opset_version=OPSET,
            verbose=False,
        )
        assert program is not None
        return program.model_proto

    try:
        model = _quietly(export)
    except torch.onnx.OnnxExporterError as error:
        raise UotaError("torch cannot write this model as ONNX; upgrade torch, or train on a CLIP ViT.") from error
    model.ir_version = IR_VERSION
    # The exporter's notes hold stack traces, with the paths of the machine that they were made on.
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    graph.ClearField("value_info")
    return model


def _quietly(work: Callable[[], onnx.ModelProto]) -> onnx.ModelProto:
    """The exporter warns about its own internals, which a user can do nothing about."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            return work()
    finally:
        logging.disable(before)
