import json
import shutil

import pytest

from uota_fast.active import teach as teaching
from uota_fast.data.drawn import KNOWN
from uota_fast.run import Run


def labels(rows, file):
    return {row["path"]: row["label"] for row in rows(file)}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != ".lock"}


def write(file, text, encoding="utf-8"):
    file.write_bytes(text.encode(encoding))
    return file


@pytest.fixture
def paths(trained_run):
    return Run.open(trained_run).paths


def test_rounds_update_everything_and_never_repeat(uota, trained_run, shapes, tmp_path, rows, fill):
    todo, answers = tmp_path / "todo.csv", {}
    for expected in (30, 24):
        uota("query", trained_run, "--budget", 30, "--out", todo)
        asked = rows(todo)
        assert list(asked[0]) == ["path", "label", "suggestion"]
        assert len(asked) == expected
        assert all(row["suggestion"] and not row["label"] and row["path"] not in answers for row in asked)
        answers |= fill(todo)
        uota("teach", trained_run, todo)
        assert labels(rows, trained_run / "predictions.csv").items() >= answers.items()
    assert "Every image" in uota("query", trained_run, "--out", todo, code=1).output
    assert "snowflake" in (trained_run / "report.html").read_text()
    uota("predict", trained_run, shutil.copytree(shapes, tmp_path / "copies"), "--out", tmp_path / "out.csv")
    assert labels(rows, tmp_path / "out.csv") == answers


def test_the_latest_answer_wins_and_a_mistyped_class_goes(uota, trained_run, tmp_path, paths, rows, no_report):
    a, b, c = paths[:3]
    first = write(tmp_path / "1.csv", f"path,label\n{a},heart\n{b},Tea Pot\n{c},tea_pot\n{a},tepot\n")
    result = json.loads(uota("teach", trained_run, first, "--json").stdout)
    assert result["new_classes"] == ["tepot", "Tea Pot"]
    uota("teach", trained_run, write(tmp_path / "2.csv", f"path,label\n{a},UNKNOWN\n"))
    run = Run.open(trained_run)
    assert run.answers == {a: "unknown", b: "Tea Pot", c: "Tea Pot"}
    assert run.labels == [*KNOWN, "Tea Pot"]
    assert labels(rows, trained_run / "predictions.csv").items() >= run.answers.items()


def test_a_csv_as_a_spreadsheet_saves_it(uota, trained_run, tmp_path, paths, no_report):
    a, b, c, d, e = paths[:5]
    lines = [" Suggestion ;PATH; Label", f"x; {a} ; HEART ", ";;", f"x;{b};", "", f"x;{d};-", f"x;{e};'=1+1"]
    lines.append(f'x;{c.replace("/", chr(92))};"tea;  pot"')
    uota("teach", trained_run, write(tmp_path / "todo.csv", "\r\n".join(lines), "utf-8-sig"))
    assert Run.open(trained_run).answers == {a: "heart", e: "=1+1", c: "tea; pot"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\n{0},heart\n\nnowhere.png,heart\n", "Row 4 of"),
        ("path,label\n{0},heart\nnowhere.png,\n", "Row 3 of"),
        ("path,label\n{0},heart\n,heart\n", "Row 3 of"),
        ("path,label\n{0},heart\n{1}," + "x" * 2000, "Row 3 of"),
        ('path,label\n{0},"heart\n{1},heart"\n', "Row 2 of"),
        ("path,label\n{0},tea, pot\n", "Line 2 has"),
        ("path,label,suggestion\n{0},,heart\n", "holds no answers"),
        ("path,answer\n{0},heart\n", "no header row"),
    ],
)
def test_a_bad_file_changes_nothing(uota, trained_run, tmp_path, paths, text, message):
    before = contents(trained_run)
    good = write(tmp_path / "good.csv", f"path,label\n{paths[5]},heart\n")
    assert message in uota("teach", trained_run, good, write(tmp_path / "bad.csv", text.format(*paths)), code=1).output
    assert contents(trained_run) == before


def test_query_never_overwrites_answers_or_other_files(uota, trained_run, tmp_path, fill, no_report):
    todo = tmp_path / "todo.csv"
    uota("query", trained_run, "--budget", 3, "--out", todo)
    fill(todo)
    before = todo.read_bytes(), contents(trained_run)
    assert "not taught yet" in uota("query", trained_run, "--out", todo, code=1).output
    write(tmp_path / "notes.csv", "milk,eggs\n")
    write(tmp_path / "page.html", "<p>mine")
    for out in (tmp_path / "notes.csv", tmp_path / "page.csv", trained_run / "report.csv"):
        assert "not written by" in uota("query", trained_run, "--out", out, code=1).output
    for out in (trained_run / "predictions.csv", trained_run / "answers.json", tmp_path / "todo.html"):
        uota("query", trained_run, "--out", out, code=1)
    assert (todo.read_bytes(), contents(trained_run)) == before
    uota("teach", trained_run, todo)
    uota("query", trained_run, "--out", todo)


def test_answers_are_stored_before_anything_is_fitted(uota, trained_run, tmp_path, paths, monkeypatch, no_report):
    def full_disk(*args):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(teaching, "fit", full_disk)
        uota("teach", trained_run, write(tmp_path / "1.csv", f"path,label\n{paths[0]},teapot\n"), code=3)
    uota("teach", trained_run, write(tmp_path / "2.csv", f"path,label\n{paths[9]},kettle\n"))
    assert Run.open(trained_run).labels[-2:] == ["teapot", "kettle"]


@pytest.fixture
def source(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("uota_fast.model.transfer.HIDDEN", 64)
    monkeypatch.setattr("uota_fast.active.learning.default_steps", lambda classes: 60)
    for name, spelling in (("heart", "Heart"), ("anchor", "anchor"), ("knight", "knight"), ("notes", "notes")):
        shutil.copytree(shapes / name, tmp_path / "source" / spelling)
    return tmp_path / "source"


def test_rounds_with_a_source(uota, trained_run, shapes, source, tmp_path, rows, fill, no_report):
    todo, before = tmp_path / "todo.csv", Run.open(trained_run).verdict.label
    uota("query", trained_run, "--budget", 8, "--out", todo, "--source", source)
    assert Run.open(trained_run).verdict.label.equal(before)
    shutil.rmtree(source)
    answers = fill(todo)
    assert "by AUAN" in uota("teach", trained_run, todo).stdout
    uota("query", trained_run, "--budget", 8, "--out", todo)
    answers |= fill(todo)
    uota("teach", trained_run, todo)

    run = Run.open(trained_run)
    assert len(answers) == 16
    assert sorted(run.name(label) for label in run.taught.source_labels) == ["anchor", "heart", "knight", "notes"]
    uota("predict", trained_run, shutil.copytree(shapes, tmp_path / "copies"), "--out", tmp_path / "out.csv")
    predicted = labels(rows, tmp_path / "out.csv")
    assert predicted == labels(rows, trained_run / "predictions.csv")
    assert predicted.items() >= answers.items()

    uota("teach", trained_run, "--no-source")
    run = Run.open(trained_run)
    assert (run.taught.network, run.taught.source, run.answers) == (None, None, answers)


def test_a_bad_source_changes_nothing(uota, trained_run, shapes, tmp_path, paths):
    before = contents(trained_run)
    todo = write(tmp_path / "todo.csv", f"path,label\n{paths[0]},heart\n")
    for source in (shapes / "heart", tmp_path / "nowhere"):
        uota("teach", trained_run, todo, "--source", source, code=1)
    assert contents(trained_run) == before


@pytest.mark.parametrize("with_source", [False, True])
def test_training_again_keeps_the_answers(uota, trained_run, shapes, tiny_model, source, tmp_path, rows, with_source):
    answers = {path: "teapot" for path in Run.open(trained_run).paths if path.startswith("telephone/")}
    todo = write(tmp_path / "todo.csv", "path,label\n" + "".join(f"{path},teapot\n" for path in answers))
    uota("teach", trained_run, todo, *(["--source", source] if with_source else []))
    options = ["--model", tiny_model, "--steps", 5, "--overwrite"]
    uota("train", shapes, "--classes", "heart,anchor", "--out", trained_run, *options)
    assert labels(rows, trained_run / "predictions.csv").items() >= answers.items()
    assert (Run.open(trained_run).taught.network is not None) == with_source
