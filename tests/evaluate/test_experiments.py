import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from uota_fast import pipeline
from uota_fast.errors import UotaError
from uota_fast.evaluate.experiments import Experiment
from uota_fast.evaluate.protocols import PROTOCOLS, find_domains
from uota_fast.evaluate.published import HOS, published
from uota_fast.evaluate.results import results_table
from uota_fast.run import Run

VISDA = ["aeroplane", "bicycle", "bus", "car", "horse", "knife", "motorcycle", "person", "plant", "skateboard"]
VISDA += ["train", "truck"]
VEHICLES = ("bicycle", "bus", "car", "motorcycle", "train", "truck")


def numbered(count):
    return [f"thing_{index:03}" for index in range(count)]


def draw(folder, classes, each=1):
    random = np.random.default_rng(0)
    for name in classes:
        (folder / name).mkdir(parents=True)
        for index in range(each):
            Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8)).save(folder / name / f"{index}.png")
    return folder


def write_list(file, folder, root):
    classes = sorted(path for path in folder.iterdir() if path.is_dir())
    lines = [f"{path.relative_to(root)} {index}\n" for index, name in enumerate(classes) for path in name.iterdir()]
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(lines))
    return file


def plan(kind, dataset, *data):
    return Experiment(kind, dataset, data, Path("unused"), {"recipe": "paper"})


@pytest.fixture(scope="module")
def visda(tmp_path_factory):
    return draw(tmp_path_factory.mktemp("visda") / "validation", VISDA, each=2).parent


@pytest.fixture(scope="module")
def experiment(uota, tiny_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("experiments")

    def run(*args):
        options = ["--model", tiny_model, "--steps", 2, "--device", "cpu", "--precision", "fp32", "--out", out]
        return json.loads(uota("experiment", *args, *options, "--json").stdout)

    return run


def test_office31_leaves_out_the_middle_classes(tmp_path, experiment):
    for domain in ("amazon", "dslr"):
        draw(tmp_path / domain / "images", numbered(31))
    result = experiment("zero-shot", "office31", tmp_path)
    assert (result["known"], result["unknown"]) == (numbered(10), numbered(31)[20:])
    assert [(row["domain"], row["images"]) for row in result["rows"]] == [("amazon", 21), ("dslr", 21)]
    run = Run.open(result["rows"][0]["run"])
    assert [path.split("/")[0] for path in run.paths] == numbered(10) + numbered(31)[20:]
    assert (run.before - run.verdict.known).abs().max() < 1e-4
    with Path(result["table"]).open(encoding="utf-8-sig") as file:
        assert [float(row["auroc"]) for row in csv.DictReader(file)] == [round(r["auroc"], 3) for r in result["rows"]]


def test_office_home_from_folders_and_from_lists(tmp_path):
    folder = draw(tmp_path / "Real World", numbered(65))
    listed = write_list(tmp_path / "image_list" / "Real_World.txt", folder, tmp_path)
    for data in (tmp_path, folder, listed):
        experiment = plan("benchmark", "officehome", data)
        assert [(name, len(images)) for name, (images, _) in experiment.domains.items()] == [("realworld", 65)]
        split = experiment.trials()[0].split
        assert (list(split.known), list(split.unknown)) == (numbered(25), numbered(65)[25:])


def test_domainnet_counts_the_classes_of_all_domains_in_the_lists_order(tmp_path):
    classes = [*numbered(344), "Zebra"]
    draw(tmp_path / "painting", classes[:5] + classes[6:])
    write_list(tmp_path / "real_test.txt", draw(tmp_path / "elsewhere", classes), tmp_path)
    experiment = plan("benchmark", "domainnet", tmp_path)
    assert list(experiment.domains) == ["painting", "real"]
    assert list(experiment.trials()[0].split.known) == numbered(100)
    assert experiment.is_complete


def test_the_papers_settings_with_block_adapters_from_a_list(visda, experiment):
    listed = write_list(visda / "validation" / "image_list.txt", visda / "validation", visda / "validation")
    zero_shot, trained = experiment("benchmark", "visda", listed)["rows"]
    assert (zero_shot["method"], trained["method"], trained["domain"]) == ("zero-shot", "UOTA", "validation")
    run = Run.open(trained["run"])
    settings = run.settings
    assert tuple(run.classes) == VEHICLES
    assert (settings.recipe, settings.adapter, settings.batch_size) == ("paper", "blocks", 32)
    assert (settings.learning_rate, settings.delta_out, settings.omega) == (1e-5, 0.8, 1)
    assert "Confusion matrix" in (run.folder / "report.html").read_text()


def test_the_oracle_is_told_the_split_and_no_class(visda, experiment, monkeypatch):
    told, train = [], pipeline.train
    monkeypatch.setattr(pipeline, "train", lambda *args, given: told.append(given) or train(*args, given=given))
    rows = experiment("oracle", "visda", visda, "--adapter", "head")["rows"]
    assert [row["method"] for row in rows] == ["zero-shot, oracle", "UOTA, oracle", "UOTA, oracle in training only"]
    assert told[0] is None
    assert {(path.split("/")[0] in VEHICLES, anchor) for path, anchor in told[1].items()} == {(True, -3), (False, -1)}
    run = Run.open(rows[1]["run"])
    guesses = run.head.probabilities(run.embeddings.float()).argmax(1)
    right = sum(path.startswith(f"{VEHICLES[guess]}/") for path, guess in zip(run.paths, guesses, strict=True))
    assert (rows[1]["os_star"], rows[1]["unk"], run.settings.omega) == (pytest.approx(100 * right / 12), 100, 10)


def test_the_ablation_trains_each_combination_and_shares_runs(visda, experiment):
    rows = experiment("ablation", "visda", visda, "--adapter", "head")["rows"]
    terms = {row["method"]: Run.open(row["run"]).settings.terms for row in rows[1:]}
    assert len(set(terms.values())) == 7
    assert terms.pop("UOTA") == ("in", "out", "contrast")
    assert all(method == " + ".join(used) for method, used in terms.items())
    distances = experiment("distances", "visda", visda, "--adapter", "head")["rows"]
    assert [row["run"] for row in distances] == [rows[0]["run"], rows[-1]["run"]]
    assert all(0 < row["mmd"] < 2**0.5 and 0 <= row["pad"] <= 2 for row in distances)


def test_the_default_recipe_keeps_its_own_settings(visda, experiment):
    settings = Run.open(experiment("oracle", "visda", visda, "--recipe", "anchored")["rows"][1]["run"]).settings
    assert (settings.recipe, settings.delta_out, settings.omega) == ("anchored", 0.5, 1)


def test_sweeps_and_backbones(tmp_path):
    folder = draw(tmp_path / "webcam", numbered(31))
    splits = [trial.split for trial in plan("openness", "office31", folder).trials() if trial.method == "UOTA"]
    sizes = [(len(split.known), len(split.unknown)) for split in splits]
    assert sizes == [(5, 11), (10, 11), (15, 11), (20, 11), (10, 3), (10, 6), (10, 16), (10, 21)]
    assert not any(set(split.known) & set(split.unknown) for split in splits)
    assert [trial.model for trial in plan("backbones", "office31", folder).trials()[::2]] == [
        "ViT-B-32",
        "ViT-B-16",
        "ViT-L-14",
    ]


def test_wrong_data_is_refused(tmp_path, visda):
    with pytest.raises(UotaError, match="25 known classes and then unknown ones, but the data has 12"):
        plan("benchmark", "officehome", visda)
    with pytest.raises(UotaError, match="no class 'bicycle'"):
        plan("benchmark", "visda", draw(tmp_path / "validation", numbered(12)))
    with pytest.raises(UotaError, match="does not exist"):
        plan("benchmark", "visda", tmp_path / "absent")
    for part in ("train", "test"):
        (tmp_path / f"sketch_{part}.txt").touch()
    with pytest.raises(UotaError, match="are both the domain sketch"):
        find_domains(PROTOCOLS["domainnet"], [tmp_path])


def test_the_table_sets_the_papers_figures_beside_ours():
    assert all(len(row) == len(PROTOCOLS[key[0]].domains) for key, rows in HOS.items() for row in rows.values())
    rows = [
        {"model": "ViT-B-32", "known": 10, "unknown": 11, "method": "UOTA", "domain": domain, "hos": hos}
        | {"paper_hos": published("office31", "ViT-B-32", "UOTA", domain)}
        for domain, hos in (("webcam", 50), ("dslr", 60), ("mine", 70))
    ]
    assert results_table(rows[:2], "hos").splitlines()[2] == "| UOTA | 50.0 (87.2) | 60.0 (88.6) | 55.0 (87.9) |"
    assert results_table(rows[:1], "hos").splitlines()[2] == "| UOTA | 50.0 (87.2) |"
    assert results_table(rows, "hos").splitlines()[2].endswith("| 70.0 | 60.0 |")
