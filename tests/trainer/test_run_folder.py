import json
import pickle
import shutil

import pytest
import torch

import uota_fast
from uota_fast.data.drawn import KNOWN
from uota_fast.errors import UotaError
from uota_fast.run import Run


def test_it_works_after_moving_with_its_images_and_model(uota, shapes, tiny_model, tmp_path, monkeypatch):
    old, new = tmp_path / "old", tmp_path / "new"
    shutil.copytree(shapes, old / "images")
    shutil.copytree(tiny_model.removeprefix("local-dir:"), old / "model")
    options = ["--model", old / "model", "--steps", 2, "--adapter", "blocks", "--out", old / "run"]
    uota("train", old / "images", "--classes", ",".join(KNOWN), *options)
    before = uota_fast.load(old / "run").predict(old / "images")
    old.rename(new)
    for module, name in ((pickle, "load"), (pickle, "loads"), (torch, "load")):
        monkeypatch.setattr(module, name, lambda *args, **kwargs: pytest.fail("loading a run unpickled"))
    after = uota_fast.load(new / "run", model=str(new / "model")).predict(new / "images")
    assert [one[:2] for one in after] == [one[:2] for one in before]
    assert Run.open(new / "run").images.open("heart/000.png").size == (48, 48)


def test_other_weights_under_the_same_name_are_refused(trained_run, shapes, tiny_model, tmp_path):
    from safetensors.torch import load_file, save_file

    model = shutil.copytree(tiny_model.removeprefix("local-dir:"), tmp_path / "model")
    weights = {name: value * 1.01 for name, value in load_file(model / "open_clip_model.safetensors").items()}
    save_file(weights, model / "open_clip_model.safetensors")
    with pytest.raises(UotaError, match="not the model that this run was trained with"):
        uota_fast.load(trained_run, model=str(model), precision="fp32").predict(shapes)


def test_a_later_format_is_refused(trained_run):
    manifest = json.loads((trained_run / "run.json").read_text())
    (trained_run / "run.json").write_text(json.dumps(manifest | {"format": 99}))
    with pytest.raises(UotaError, match="upgrade"):
        Run.open(trained_run)


@pytest.mark.parametrize("name", ["run.json", "weights-1.safetensors", "images-1.safetensors"])
def test_a_file_cut_short_is_named_as_damage(trained_run, name):
    (trained_run / name).write_bytes((trained_run / name).read_bytes()[:50])
    with pytest.raises(UotaError, match="damaged"):
        Run.open(trained_run).write_predictions()
