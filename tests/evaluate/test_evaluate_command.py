import csv
import json
import shutil

import pytest

from uota_fast.data.drawn import KNOWN
from uota_fast.model.tower import Tower
from uota_fast.run import Run


def scores(uota, run, labelled, *options):
    return json.loads(uota("evaluate", run, labelled, "--json", "--no-report", *options).stdout)


@pytest.fixture
def embedded(monkeypatch):
    """The size of each batch that goes through the image tower."""
    sizes, embed = [], Tower.embed
    monkeypatch.setattr(Tower, "embed", lambda tower, pixels: sizes.append(len(pixels)) or embed(tower, pixels))
    return sizes


def test_scores_are_those_of_the_runs_predictions(uota, trained_run, shapes, embedded):
    with (trained_run / "predictions.csv").open(encoding="utf-8-sig") as file:
        pairs = [(row["path"].split("/")[0], row["label"]) for row in csv.DictReader(file)]
    os_star = 100 * sum(truth == label for truth, label in pairs) / (6 * len(KNOWN))
    rejected = [label == "unknown" for truth, label in pairs if truth not in KNOWN]
    unk = 100 * sum(rejected) / len(rejected)
    found = scores(uota, trained_run, shapes)
    assert (found["os_star"], found["unk"]) == pytest.approx((os_star, unk))
    assert found["hos"] == pytest.approx(2 * os_star * unk / (os_star + unk))
    assert found["images"] == len(pairs)
    assert not embedded
    assert "Confusion matrix" not in (trained_run / "report.html").read_text()
    assert f"HOS   {found['hos']:5.1f}" in uota("evaluate", trained_run, shapes).stdout
    assert "Confusion matrix" in (trained_run / "report.html").read_text()


def test_other_spellings_and_formats_give_the_same_scores(uota, trained_run, shapes, tmp_path):
    copy = shutil.copytree(shapes, tmp_path / "labelled")
    (copy / "heart").rename(copy / "04_Hearts")
    files = sorted(path.relative_to(copy) for path in copy.glob("*/*"))
    folders = sorted({file.parent.name for file in files})
    (copy / "list.txt").write_text("".join(f"{file} {folders.index(file.parent.name)}\n" for file in files))
    rows = "".join(f"{file};{file.parent.name.upper()}\r\n" for file in files)
    (copy / "labels.csv").write_text(f"Path;Label\r\n{rows}", encoding="utf-8-sig")
    expected = scores(uota, trained_run, shapes)
    for source in (copy, copy / "list.txt", copy / "labels.csv"):
        found = scores(uota, trained_run, source)
        for name in ("hos", "os_star", "unk", "auroc", "wrong"):
            assert found[name] == pytest.approx(expected[name])
        assert "04_hearts = heart" in " ".join(found["notes"]).lower()


def test_a_copy_of_the_predictions_serves_as_labels(uota, trained_run):
    found = scores(uota, trained_run, trained_run / "predictions.csv")
    assert (found["images"], found["wrong"]) == (54, 0)


def test_says_what_was_left_out(uota, trained_run, shapes, tmp_path):
    shutil.copytree(shapes / "heart", tmp_path / "labelled" / "heart")
    (tmp_path / "labelled" / "heart" / "broken.jpg").touch()
    found = scores(uota, trained_run, tmp_path / "labelled")
    assert (found["hos"], found["unk"], found["auroc"], found["images"], found["skipped"]) == (None, None, None, 6, 1)
    assert found["notes"] == [
        "Classes with no labelled image, which OS* leaves out: umbrella, scissors, airplane, anchor.",
        "Unreadable, and not scored: heart/broken.jpg (empty file).",
    ]


def test_says_when_scored_images_were_taught(uota, trained_run, shapes):
    run = Run.open(trained_run)
    run.record_answers(dict.fromkeys(run.paths[:3], "heart"))
    assert "the answer for 3 of these images" in scores(uota, trained_run, shapes)["notes"][-1]


def test_labels_that_name_no_class_are_refused_before_embedding(uota, trained_run, shapes, tmp_path, embedded):
    for split in ("train", "test"):
        shutil.copytree(shapes / "heart", tmp_path / "labelled" / split / "heart")
    assert "None of the labels (test, train)" in uota("evaluate", trained_run, tmp_path / "labelled", code=1).stderr
    assert not embedded
