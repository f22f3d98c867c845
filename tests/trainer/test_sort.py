import shutil

import pytest

from uota_fast.data.sources import open_images
from uota_fast.run import Run


def files(folder):
    return {str(path.relative_to(folder)): path for path in folder.rglob("*.png")}


@pytest.mark.parametrize("how", ["--link", "--copy"])
def test_each_image_is_under_its_label(uota, trained_run, shapes, tmp_path, how):
    run = Run.open(trained_run)
    for _ in range(2):  # the second time finds it done
        uota("sort", trained_run, "--out", tmp_path / "sorted", how)
    placed = files(tmp_path / "sorted")
    assert len(placed) == len(files(shapes)) == 54
    for path, label in zip(run.paths, run.verdict.label.tolist(), strict=True):
        target = placed[f"{run.name(label)}/{path}"]
        assert target.read_bytes() == (shapes / path).read_bytes()
        assert target.is_symlink() == (how == "--link")


def test_labels_and_paths_cannot_lead_out_of_the_folder(uota, shapes, tmp_path):
    images = shutil.copytree(shapes, tmp_path / "images")
    rows = ["path,label", "heart/000.png,../..", "../images/heart/001.png,a/b", f"{images}/heart/002.png,'=x"]
    (tmp_path / "p.csv").write_text("\n".join([*rows, "heart/003.png,a:b"]))
    uota("sort", tmp_path / "p.csv", "--images", images, "--out", images / "sorted", "--copy")
    assert sorted(name.split("/")[0] for name in files(images / "sorted")) == ["=x", "_._..", "a_b", "a_b (2)"]
    assert len(files(tmp_path)) == 54 + 4
    assert len(open_images(images)) == 54


def test_a_folder_with_other_files_is_left_alone(uota, trained_run, shapes):
    assert "not empty" in uota("sort", trained_run, "--out", shapes, code=1).stderr
    assert len(files(shapes)) == 54
