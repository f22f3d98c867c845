import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.manifold import trustworthiness

from uota_fast.data.sources import Images
from uota_fast.evaluate import charts
from uota_fast.evaluate.galleries import class_galleries, unknown_galleries
from uota_fast.evaluate.layout import lay_out
from uota_fast.evaluate.report import write_report
from uota_fast.evaluate.thumbnails import MISSING
from uota_fast.model.verdict import Verdict
from uota_fast.run import Run

HOSTILE = ["<img src=x onerror=alert(1)>", '"><script>alert(2)', "{{ 7 * 7 }} &amp; $x$", "猫 \u202eقطة"]


def made_up_run(folder, count, classes):
    generator = torch.Generator().manual_seed(0)
    Image.effect_noise((16, 16), 50).save(folder / "image.png")
    paths = ["image.png"] * count
    confidence = torch.rand(count, generator=generator)
    return SimpleNamespace(
        folder=folder,
        settings=SimpleNamespace(recipe="anchored", adapter="head", model="model", seed=0),
        classes=(names := [f"class {index} " * 100 for index in range(classes)]),
        labels=names,
        paths=paths,
        images=Images(folder, paths),
        embeddings=torch.randn(count, 8, generator=generator).half(),
        verdict=Verdict(torch.randint(-classes, classes, (count,), generator=generator).clamp(-1), *[confidence] * 2),
        before=confidence,
        seems=[f"noun {row % 5000}" for row in range(count)],
        history={"loss": [1.0] * count},
        answers={},
        skipped={f"broken {row}": "empty file" for row in range(count // 10)},
    )


def test_galleries_hold_the_surest_and_the_most_doubtful():
    label = np.array([1] * 20 + [0] * 3 + [-1] * 3)
    confidence = np.linspace(0, 1, 26)
    large, small, empty = class_galleries(["small", "large", "empty"], label, confidence)
    assert (large.name, large.count, large.surest, large.doubtful) == ("large", 20, [*range(19, 13, -1)], [*range(6)])
    assert (small.surest, small.doubtful) == ([22, 21], [20])
    assert (empty.count, empty.surest, empty.doubtful) == (0, [], [])
    groups = unknown_galleries(["x"] * 23 + ["pen", "mug", "mug"], label, confidence)
    assert [(group.name, group.surest, group.doubtful) for group in groups] == [("mug", [25], [24]), ("pen", [23], [])]


def test_histograms_count_every_image_and_curves_follow_the_history():
    (histogram,) = charts.histograms({"": np.array([0, 0.5, 1, 1])}, np.array([False, True, True, False]))
    assert {at: bar for at, bar in enumerate(histogram.bars) if any(bar)} == {0: [0, 1], 12: [1, 0], 24: [1, 1]}
    loss, threshold = charts.curves({"loss": [10, float("nan"), 5, 0], "loss_in": [], "threshold_in": [0.9] * 4})
    assert loss.lines == {"loss": [[0.25, 1], [0.75, 0.5], [1, 0]]}
    assert (loss.y_ticks[0], loss.y_ticks[-1]) == ((0, "0"), (1, "10"))
    assert all(0 < up < 1 for _, up in threshold.lines["threshold_in"])


def test_the_map_keeps_neighbours_together():
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(20, 32, generator=generator).repeat(15, 1) + 0.5 * torch.randn(300, 32, generator=generator)
    assert trustworthiness(points, lay_out(points), n_neighbors=10) > 0.99


@pytest.mark.parametrize("count", [1, 2, 3, 4, 50])
def test_the_map_of_few_or_identical_images_is_in_bounds(count):
    for points in (torch.ones(count, 8), torch.eye(count, 64)):
        assert ((lay_out(points) - 0.5).abs() <= 0.5 + 1e-6).all()


def test_size_is_bounded(tmp_path):
    page = write_report(made_up_run(tmp_path, 100_000, 5000)).read_text()
    assert 720 < page.count("<img ") <= 864
    assert len(re.sub(r'src="[^"]*"', "", page)) < 1_500_000
    assert "<td>3,000 more</td>" in page


def test_one_image_and_one_class(tmp_path):
    assert write_report(made_up_run(tmp_path, 1, 1)).read_text().count("<img ") == 1


def test_pictures_outlive_the_images_but_not_a_change(tmp_path):
    run = made_up_run(tmp_path, 10, 2)
    first = write_report(run).read_text()
    (tmp_path / "image.png").unlink()
    assert MISSING not in first
    assert write_report(run).read_text() == first
    run.embeddings[0] += 1
    page = write_report(run).read_text()
    assert page.count(MISSING) == 1
    assert "1 picture below could not be read" in page


def test_the_command_writes_the_page_again(uota, trained_run):
    (trained_run / "report.html").unlink()
    uota("report", trained_run)
    page, run = (trained_run / "report.html").read_text(), Run.open(trained_run)
    assert "Recipe <b>anchored</b>" in page
    assert "data:image/jpeg" in page and MISSING not in page
    assert page.count("<circle") == len(run.paths) + page.count("<polyline")


def test_in_a_browser_with_hostile_names(uota, shapes, tiny_model, tmp_path, browser_page):
    images, run = tmp_path / "images", tmp_path / "<b>run"
    for name, symbol in zip([*HOSTILE, "<i>other"], sorted(shapes.iterdir()), strict=False):
        shutil.copytree(symbol, images / name)
    next((images / HOSTILE[0]).iterdir()).rename(images / HOSTILE[0] / "' onload='alert(3)\udcff.png")
    (images / HOSTILE[1] / "<svg onload=alert(4)>.jpg").touch()
    (tmp_path / "classes.txt").write_text("\n".join(f'"{name.replace(chr(34), chr(34) * 2)}"' for name in HOSTILE))
    options = ["--model", tiny_model, "--recipe", "paper", "--adapter", "head", "--steps", 5, "--device", "cpu"]
    uota("train", images, "--classes", tmp_path / "classes.txt", "--out", run, *options)
    uota("evaluate", run, images)
    shutil.rmtree(images)

    events = []
    for kind in ("request", "console", "dialog", "pageerror"):
        browser_page.on(kind, lambda event: events.append(getattr(event, "url", event)))
    browser_page.goto((run / "report.html").as_uri())
    assert [event for event in events if not str(event).startswith("data:")] == [browser_page.url]
    assert browser_page.locator("script, [onerror], [onload], h1 b").count() == 0
    assert browser_page.inner_text("h1") == "<b>run"
    assert "Recipe paper" in browser_page.inner_text("header")
    assert sorted(browser_page.locator(".bars.class bdi").all_text_contents()) == sorted(HOSTILE)
    assert browser_page.locator(".matrix tbody th").all_text_contents() == [*HOSTILE, "unknown"]
    assert "<svg onload=alert(4)>.jpg" in browser_page.inner_text("#skipped")
    assert browser_page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    for part, least in {".mistakes img": 1, ".histogram rect": 3, ".map circle": 30, ".curves polyline": 8}.items():
        assert browser_page.locator(part).count() >= least
    browser_page.set_viewport_size({"width": 380, "height": 700})
    assert browser_page.evaluate("document.documentElement.scrollWidth") == 380
