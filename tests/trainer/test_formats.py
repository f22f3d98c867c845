"""Runs that released versions stored. They are never rewritten, and must always open whole."""

import csv
import shutil
from pathlib import Path

import pytest

from uota_fast.model.clip import load_clip
from uota_fast.model.tower import Tower
from uota_fast.run import FORMAT, Run

STORED = sorted((Path(__file__).parent / "formats").iterdir())


def rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_every_format_has_a_stored_run():
    assert {int(folder.name.partition("-")[0]) for folder in STORED} == set(range(1, FORMAT + 1))


@pytest.mark.parametrize("stored", STORED, ids=lambda folder: folder.name)
def test_a_stored_run_opens_and_decides_as_it_did(stored, uota, tiny_model, tmp_path):
    run = Run.open(shutil.copytree(stored, tmp_path / "run"))
    run.write_predictions()
    for now, then in zip(rows(run.folder / "predictions.csv"), rows(stored / "predictions.csv"), strict=True):
        assert float(now.pop("confidence")) == pytest.approx(float(then.pop("confidence")), abs=1e-3)
        assert now == then
    assert len(run.history["loss"]) == run.settings.steps
    assert set(run.answers.values()) <= {*run.labels, "unknown"}
    if run.settings.adapter == "blocks":
        Tower(load_clip(tiny_model), adapters=True).adapters.load_state_dict(run.adapter_weights)
    uota("report", run.folder)
