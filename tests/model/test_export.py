import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image, ImageOps

import uota_fast
from uota_fast import export
from uota_fast.data.drawn import KNOWN
from uota_fast.data.tables import write_table
from uota_fast.model.export import classifier_graph
from uota_fast.model.head import ThresholdHead
from uota_fast.model.tower import Tower


def assert_agrees_with_predict(file, run, folder, precision="auto"):
    """Uses the file as docs/export.md tells a stranger to: through its metadata alone."""
    session = onnxruntime.InferenceSession(file)
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    size = metadata["preprocessing"]["size"]
    pictures = [Image.open(path).convert("RGB") for path in sorted(folder.glob("*/*"))]
    images = np.stack([ImageOps.fit(picture, (size, size), Image.Resampling.BICUBIC) for picture in pictures])
    batches = [session.run(["label", "confidence"], {"images": batch}) for batch in np.split(images, [1, 8])]
    labels, confidences = map(np.concatenate, zip(*batches, strict=True))
    names = ["unknown" if label == metadata["unknown_label"] else metadata["classes"][label] for label in labels]

    expected = uota_fast.load(run, device="cpu", precision=precision).predict(pictures)
    assert names == [prediction.label for prediction in expected]
    assert confidences == pytest.approx([prediction.confidence for prediction in expected], abs=5e-3)
    return names


@pytest.mark.parametrize("source", [False, True])
def test_a_taught_run_gives_predicts_labels(uota, trained_run, shapes, tmp_path, tiny_model, source):
    folders = [folder for folder in sorted(shapes.iterdir()) if folder.name not in KNOWN]
    first = [str(min(folder.iterdir()).relative_to(shapes)) for folder in (*folders[:2], shapes / "umbrella")]
    write_table(
        tmp_path / "answers.csv", ("path", "label"), zip(first, ['新しい "class"', "unknown", "umbrella"], strict=True)
    )
    for name in list(KNOWN)[:2]:
        shutil.copytree(shapes / name, tmp_path / "source" / name)
    uota("teach", trained_run, tmp_path / "answers.csv", *["--source", tmp_path / "source"] * source)

    file = tmp_path / "out" / "model.onnx"
    assert json.loads(uota("export", trained_run, "--out", file, "--json").stdout)["precision"] == "int8"
    assert {'新しい "class"', "unknown", "umbrella"} <= set(assert_agrees_with_predict(file, trained_run, shapes))
    assert list(file.parent.iterdir()) == [file]
    onnx.checker.check_model(file, full_check=True)
    for private in (tmp_path, Path(tiny_model.removeprefix("local-dir:")).parent, Path(uota_fast.__file__).parent):
        assert str(private).encode() not in file.read_bytes()


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_block_adapters_are_in_the_file(uota, shapes, tiny_model, tmp_path, precision):
    run, file = tmp_path / "run", tmp_path / "model.onnx"
    options = ["--model", tiny_model, "--recipe", "paper", "--steps", 3, "--learning-rate", 0.01, "--device", "cpu"]
    uota("train", shapes, "--classes", ",".join(KNOWN), "--out", run, *options)
    uota("export", run, "--out", file, "--precision", precision)
    assert_agrees_with_predict(file, run, shapes, precision)


def test_a_convolutional_tower_exports_with_its_adapters(make_clip, perturb):
    tower = Tower(make_clip("resnet"), adapters=True)
    perturb(tower)
    session = onnxruntime.InferenceSession(classifier_graph(tower, ThresholdHead(3, 32), None).SerializeToString())
    images = torch.randint(256, (5, 64, 64, 3), dtype=torch.uint8)
    assert session.run(["embedding"], {"images": images.numpy()})[0] == pytest.approx(tower.embed(images), abs=1e-3)


def test_nothing_is_replaced_unasked_or_by_a_wrong_graph(uota, trained_run, tmp_path, monkeypatch):
    file = tmp_path / "model.onnx"
    file.write_text("mine")
    assert "--overwrite" in uota("export", trained_run, "--out", file, code=1).stderr
    assert ".onnx" in uota("export", trained_run, "--out", trained_run / "run.json", "--overwrite", code=1).stderr
    assert "not a run" in uota("export", tmp_path, "--out", file, "--overwrite", code=1).stderr

    wrong_head = ThresholdHead(7, 32)
    monkeypatch.setattr(export, "classifier_graph", lambda tower, *_: classifier_graph(tower, wrong_head, None))
    assert "disagrees" in uota("export", trained_run, "--out", file, "--overwrite", code=1).stderr
    assert file.read_text() == "mine"
