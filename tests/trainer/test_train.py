import csv
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image

import uota_fast
from uota_fast.adapt.blocks import Feed
from uota_fast.data.drawn import KNOWN
from uota_fast.model.tower import Tower
from uota_fast.run import Run

CLASSES = ",".join(KNOWN)


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def labels(path):
    return {row["path"]: row["label"] for row in table(path)}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture
def train(uota, shapes, tiny_model, tmp_path):
    def run(*options, images=shapes, out=tmp_path / "out", code=0):
        common = ["--classes", CLASSES, "--out", out, "--model", tiny_model, "--steps", 6]
        return uota("train", images, *common, *options, code=code)

    return run


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("adapter", ["head", "blocks"])
@pytest.mark.parametrize("recipe", ["anchored", "paper"])
def test_each_recipe_and_adapter_learns_and_predicts_what_it_stored(
    train, uota, shapes, tmp_path, recipe, adapter, device
):
    summary = json.loads(train("--recipe", recipe, "--adapter", adapter, "--device", device, "--json").stdout)
    run = Run.open(tmp_path / "out")
    assert (summary["recipe"], sum(summary["counts"].values())) == (recipe, 54)
    assert len(run.history["loss"]) == 6
    trained = run.adapter_weights if adapter == "blocks" else run.head.state_dict()
    starts_at_zero = [value for name, value in trained.items() if name.endswith("up.weight")]
    assert starts_at_zero and all(value.any() for value in starts_at_zero)
    if recipe == "paper":
        assert run.history["scale"][-1] != run.history["scale"][0]
        assert run.history["temperature"][-1] != run.history["temperature"][0]
    uota("predict", run.folder, shapes, "--out", tmp_path / "again.csv", "--device", device)
    assert labels(tmp_path / "again.csv") == labels(run.folder / "predictions.csv")
    assert (run.folder / "report.html").exists()
    assert len(uota_fast.load(run.folder, device="cpu").predict(shapes)) == 54


def test_names_of_folders_and_files_do_not_steer_training(train, shapes, tmp_path):
    (flat := tmp_path / "flat").mkdir()
    for number, path in enumerate(sorted(shapes.glob("*/*.png"))):
        shutil.copy(path, flat / f"{number:03} heart.png")
    train()
    train(images=flat, out=tmp_path / "other")
    first, second = (list(labels(tmp_path / name / "predictions.csv").values()) for name in ("out", "other"))
    assert first == second


def test_unreadable_images_are_skipped_and_listed(train, uota, shapes, tmp_path):
    images = shutil.copytree(shapes, tmp_path / "images")
    (images / "empty.jpg").touch()
    (images / "cut.png").write_bytes((images / "heart/000.png").read_bytes()[:200])
    assert "Skipped 2 unreadable files" in train("--adapter", "blocks", images=images, out=images / "run").stdout
    assert [row["path"] for row in table(images / "run/skipped.csv")] == ["cut.png", "empty.jpg"]
    uota("predict", images / "run", images, "--out", tmp_path / "p.csv")
    assert table(tmp_path / "p.skipped.csv") == table(images / "run/skipped.csv")
    assert len(table(tmp_path / "p.csv")) == 54
    with pytest.raises(uota_fast.UotaError, match=r"empty\.jpg cannot be read"):
        uota_fast.load(images / "run").predict([images / "heart/000.png", images / "empty.jpg"])


def test_an_image_deleted_during_training_is_skipped_too(train, shapes, tmp_path, monkeypatch):
    images, call = shutil.copytree(shapes, tmp_path / "images"), Feed.__call__
    doomed = images / "heart/000.png"
    monkeypatch.setattr(Feed, "__call__", lambda self, step: doomed.unlink(missing_ok=True) or call(self, step))
    train("--adapter", "blocks", images=images)
    run = Run.open(tmp_path / "out")
    assert list(run.skipped) == ["heart/000.png"]
    assert len(run.paths) == len(run.states) == len(run.embeddings) == len(run.seems) == 53


def test_a_run_is_never_overwritten_silently(train, tmp_path):
    train()
    before = contents(tmp_path / "out")
    assert "already holds this run" in train().stderr
    assert "--overwrite" in train("--seed", 1, code=1).stderr
    assert contents(tmp_path / "out") == before
    train("--seed", 1, "--overwrite")
    assert Run.open(tmp_path / "out").settings.seed == 1
    assert len(list((tmp_path / "out").glob("*.safetensors"))) == 2


def test_other_peoples_files_are_not_replaced(train, uota, trained_run, shapes, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/predictions.csv").write_text("mine")
    train(code=1)
    for precious in (tmp_path / "out/predictions.csv", trained_run / "predictions.csv"):
        before = precious.read_bytes()
        uota("predict", trained_run, shapes, "--out", precious, code=1)
        assert precious.read_bytes() == before


def test_a_second_run_embeds_only_changed_files(train, shapes, tmp_path, monkeypatch):
    images = shutil.copytree(shapes, tmp_path / "images")
    train(images=images)
    shutil.copy(images / "knight/000.png", images / "heart/000.png")
    embedded, embed = [], Tower.embed
    monkeypatch.setattr(Tower, "embed", lambda self, batch: embedded.append(len(batch)) or embed(self, batch))
    train("--overwrite", images=images)
    run = Run.open(tmp_path / "out")
    assert embedded == [1]
    changed, source = (run.embeddings[run.paths.index(f"{name}/000.png")] for name in ("heart", "knight"))
    torch.testing.assert_close(changed, source, atol=1e-3, rtol=0)


def test_a_diverging_run_keeps_the_last_good_weights(train, tmp_path):
    train()
    before = contents(tmp_path / "out")
    assert "non-finite" in train("--recipe", "paper", "--learning-rate", 1e30, "--overwrite", code=1).stderr
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--model", "ViT-B-33"], "did you mean"),
        (["--model", "ViT-B-32", "--pretrained", "opnai"], "openai"),
        (["--classes", "cat,unknown"], "fit no class"),
        (["--reject", "heart"], "twice"),
        (["--device", "cuda:99"], "not available"),
    ],
)
def test_bad_input_gets_one_sentence_and_leaves_nothing(train, tmp_path, options, cause):
    message = train(*options, code=1).stderr
    assert cause in message
    assert message.count("\n") == 1
    assert not (tmp_path / "out").exists()


def test_a_failed_download_says_so(train, monkeypatch):
    def refuse(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr("open_clip.factory.download_pretrained", refuse)
    assert "could not be downloaded" in json.loads(train("--model", "ViT-B-32", "--json", code=1).stdout)["error"]


def test_a_config_file_and_a_run_each_repeat_a_run(uota, trained_run, shapes, tiny_model, tmp_path):
    options = {"images": str(shapes), "classes": list(KNOWN), "model": tiny_model, "steps": 99, "device": "cpu"}
    (tmp_path / "c.toml").write_text(
        "[train]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in options.items())
    )
    uota("train", "--config", tmp_path / "c.toml", "--steps", 20, "--out", tmp_path / "a")
    uota("train", "--config", trained_run / "run.json", "--out", tmp_path / "b")
    for repeat in "ab":
        assert table(tmp_path / repeat / "predictions.csv") == table(trained_run / "predictions.csv")
    (tmp_path / "c.toml").write_text("stepz = 3\n")
    assert "stepz" in uota("train", "--config", tmp_path / "c.toml", code=2).stderr


def test_tensorboard_holds_the_curves(train, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train("--tensorboard")
    logged = EventAccumulator(str(tmp_path / "out/tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in logged] == Run.open(tmp_path / "out").history["loss"]


def test_paths_and_pil_images_get_the_same_labels(trained_run, shapes):
    classifier, stored = uota_fast.load(trained_run), labels(trained_run / "predictions.csv")
    by_path = classifier.predict(shapes / path for path in stored)
    by_image = classifier.predict(Image.open(shapes / path).convert("RGBA") for path in stored)
    assert [one.label for one in by_path] == [one.label for one in by_image] == list(stored.values())
    assert classifier.predict([]) == []


def test_help_and_the_ops_load_only_what_they_need_and_onnxruntime_reports_nothing():
    script = (
        "import sys, uota_fast, uota_fast.cli; assert 'torch' not in sys.modules;"
        "uota_fast.open_set_loss; assert not {'open_clip', 'PIL', 'torchvision'} & set(sys.modules);"
        "uota_fast.load; import os; assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'"
    )
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)


def test_info_says_why_a_backend_does_not_work(uota):
    backends = json.loads(uota("info", "--json").stdout)["backends"]
    assert backends["reference"]["works"]
    assert all(status["works"] or status["why_not"] for status in backends.values())
