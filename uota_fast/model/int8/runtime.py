"""Prepare, cache and run the int8 graph of a model."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uota_fast.model.folded import FoldedViT, can_fold
from uota_fast.storage import atomic, cache_dir

if TYPE_CHECKING:
    from onnx import ModelProto

    from uota_fast.model.clip import Clip

GRAPH_VERSION = 1  # raise it whenever the graph's numbers change: it names cached graphs and embeddings
MIN_COSINE = 0.99
MAX_GRAPH_BYTES = 2_000_000_000  # one ONNX file holds 2 GiB
TOKENS_PER_CALL = 200  # enough to amortise reading the weights, few enough to stay in a core's cache


class Int8Embedder:
    """Each thread takes whole images, which scales better than splitting small products between threads."""

    def __init__(self, graph: Path | bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self._tokens = int(self._session.get_modelmeta().custom_metadata_map["tokens"])
        self._dim = self._session.get_outputs()[0].shape[1]

    def __call__(self, images: Tensor) -> Tensor:
        if len(images) == 0:
            return torch.empty(0, self._dim)
        threads = torch.get_num_threads()
        rounds = -(-len(images) * self._tokens // (threads * TOKENS_PER_CALL))
        chunks = np.array_split(images.contiguous().numpy(), min(len(images), rounds * threads))
        with ThreadPoolExecutor(threads) as pool:
            return torch.from_numpy(np.concatenate(list(pool.map(self._embed, chunks))))

    def _embed(self, images: np.ndarray) -> np.ndarray:
        return self._session.run(None, {"images": images})[0]


def int8_graph(clip: Clip, adapters: nn.ModuleList | None) -> ModelProto:
    from uota_fast.model.int8.graph import build_graph  # a cached graph needs no onnx import

    return build_graph(FoldedViT(clip), adapters)


def frozen_embedder(clip: Clip, exact: Callable[[Tensor], Tensor]) -> Int8Embedder | None:
    """The model's cached graph; None if it is no classic ViT, or if 8 bits stray from `exact`, its fp32 embedding."""
    path = cache_dir() / "int8" / f"{clip.key}-v{GRAPH_VERSION}.onnx"
    if path.exists():
        try:
            return Int8Embedder(path)
        except Exception:  # onnxruntime's errors share no base; a damaged file is simply made again
            pass
    visual, refusal = clip.model.visual, path.with_suffix(".inexact")
    if refusal.exists() or not can_fold(visual) or sum(w.numel() for w in visual.parameters()) > MAX_GRAPH_BYTES:
        return None

    graph = int8_graph(clip, None).SerializeToString()
    embedder, probes = Int8Embedder(graph), probe_images(clip.size)
    faithful = bool((embedder(probes) * exact(probes)).sum(1).min() >= MIN_COSINE)
    with atomic(path if faithful else refusal) as temporary:
        temporary.write_bytes(graph if faithful else b"")
    return embedder if faithful else None


def probe_images(size: int) -> Tensor:
    """Two fixed images of coloured blobs, one coarse and one fine."""
    generator = torch.Generator().manual_seed(0)
    blobs = [F.interpolate(torch.rand(1, 3, n, n, generator=generator), size, mode="bilinear") for n in (4, 24)]
    return (255 * torch.cat(blobs)).to(torch.uint8).permute(0, 2, 3, 1)
