"""A run as one ONNX file that describes itself (docs/export.md)."""

import json
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch

from uota_fast import __version__
from uota_fast.classifier import Classifier
from uota_fast.errors import UotaError
from uota_fast.model.export import classifier_graph
from uota_fast.model.int8.runtime import probe_images
from uota_fast.model.verdict import UNKNOWN
from uota_fast.storage import atomic


def export(classifier: Classifier, out: Path) -> dict[str, Any]:
    """Write a CPU classifier to `out`, once onnxruntime has been seen to agree with it. Returns the metadata."""
    model = classifier_graph(classifier.tower, classifier.run.head, classifier.run.taught)
    metadata = _describe(classifier)
    model.producer_name, model.producer_version = "uota_fast", __version__
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    content = model.SerializeToString()
    del model
    _check(content, classifier)
    with atomic(out) as temporary:
        temporary.write_bytes(content)
    return metadata


def _describe(classifier: Classifier) -> dict[str, Any]:
    clip = classifier.tower.clip
    return {
        "classes": classifier.classes,
        "unknown_label": UNKNOWN,
        "preprocessing": {
            "input": "uint8 RGB [batch, size, size, 3], upright by its EXIF orientation",
            "size": clip.size,
            "resize_mode": clip.resize.mode,
            "interpolation": clip.resize.interpolation,
            "normalised_in_graph": {"mean": clip.mean, "std": clip.std},
        },
        # The file is made to be handed on, so it names no folder of this machine.
        "model": Path(clip.name).name if clip.name.startswith("local-dir:") else clip.name,
        "precision": classifier.tower.precision,
    }


def _check(content: bytes, classifier: Classifier) -> None:
    images = probe_images(classifier.tower.clip.size)[[0, 1, 0]]  # not the batch size that was traced
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    label, confidence, _, embedding = map(torch.from_numpy, session.run(None, {"images": images.contiguous().numpy()}))
    expected = classifier.run.decide(embedding)
    if not (
        torch.allclose(embedding, classifier.tower.embed(images), atol=2e-3)
        and torch.equal(label, expected.label)
        and torch.allclose(confidence, expected.confidence, atol=1e-2)
    ):
        raise UotaError(
            "onnxruntime disagrees with predict on this model, so nothing was written; upgrade onnxruntime."
        )
