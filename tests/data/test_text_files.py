import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from uota_fast.data.classes import MAX_CLASSES, Concept, read_classes
from uota_fast.data.tables import escape, read_table, unescape, write_table
from uota_fast.errors import UotaError

NAMES = ["cat", "crème brûlée", "Back_Pack"]


@pytest.mark.parametrize(
    "content",
    [
        "cat\ncrème brûlée\nBack_Pack".encode(),
        "cat\r\ncrème brûlée\r\nBack_Pack\r\n".encode("utf-8-sig"),
        "cat\r\ncrème brûlée\r\nBack_Pack\r\n".encode("utf-16"),
        "cat\r\ncrème brûlée\r\nBack_Pack\r\n".encode("cp1252"),
        "cat\rcrème brûlée\rBack_Pack\r".encode(),
        "# mine\n\n cat \n\ncrème\u00a0 brûlée\t\nBack_Pack\n\n".encode(),
        '"cat",,\n"crème brûlée",,\n,,\n"Back_Pack",,\n'.encode(),
        "sep=;\ncat;\ncrème brûlée;\nBack_Pack;\n".encode(),
        "Class\ncat\ncrème brûlée\nBack_Pack\n".encode(),
        "id;Name;count\n1;cat;3\n2;crème brûlée;4\n3;Back_Pack;5\n".encode(),
        "0,cat\n1,crème brûlée\n2,Back_Pack\n".encode(),
        "cat, crème brûlée, Back_Pack\n".encode(),
    ],
)
def test_a_class_file_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "classes.txt").write_bytes(content)
    assert read_classes(tmp_path / "classes.txt") == [Concept(name) for name in NAMES]


@pytest.mark.parametrize(
    "content",
    [
        "cat | kitten | a small, furry pet\ndog\n",
        'name,alias,description\ncat,kitten,"a small, furry pet"\ndog,,\n',
        "cat\tkitten\ta small, furry pet\ndog\n",
    ],
)
def test_aliases_and_descriptions(tmp_path, content):
    (tmp_path / "classes.txt").write_text(content)
    assert read_classes(tmp_path / "classes.txt") == [Concept("cat", ("kitten", "a small, furry pet")), Concept("dog")]


def test_commas_in_a_file_with_no_header(tmp_path):
    (tmp_path / "classes.txt").write_text("Washington, D.C.\nParis\n")
    assert read_classes(tmp_path / "classes.txt") == [Concept("Washington, D.C."), Concept("Paris")]
    (tmp_path / "classes.txt").write_text("fish\ncat,dog\n")
    with pytest.raises(UotaError, match=r"Line 2 .* several names"):
        read_classes(tmp_path / "classes.txt")


def test_a_typed_list():
    assert read_classes("cat|kitten, dog ,") == [Concept("cat", ("kitten",)), Concept("dog")]
    assert len(read_classes(",".join(f"class {number}" for number in range(2000)))) == 2000


def test_a_class_named_like_a_folder_here_is_a_name(tmp_path, monkeypatch):
    (tmp_path / "cat").mkdir()
    monkeypatch.chdir(tmp_path)
    assert read_classes("cat") == [Concept("cat")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cat,Cat", "twice"),
        ("back_pack,back pack", "twice"),
        ("cat,Unknown", "fit no class"),
        (" , ", "No class names"),
        ("clases.txt", "does not exist"),
        ("./no/such/file", "not a class file"),
        ("x" * 2000, "characters"),
    ],
)
def test_bad_classes_name_their_cause(text, cause):
    with pytest.raises(UotaError, match=cause):
        read_classes(text)


def test_too_many_classes(tmp_path):
    (tmp_path / "many.txt").write_text("".join(f"c{number}\n" for number in range(MAX_CLASSES + 1)))
    with pytest.raises(UotaError, match="limit"):
        read_classes(tmp_path / "many.txt")


@settings(derandomize=True, max_examples=300)
@given(st.text(st.sampled_from("='+-@ \ta\udce9é")))
def test_escaped_text_is_no_formula_and_round_trips(text):
    assert not escape(text).lstrip().startswith(("=", "+", "-", "@"))
    assert unescape(escape(text)) == text


def test_a_table_round_trips_and_holds_no_formula(tmp_path):
    names = ["=1+1.jpg", "-x.jpg", "'=quoted.jpg", 'a,"b";c.jpg', "两\n行.jpg", "caf\udce9.jpg"]
    write_table(tmp_path / "t.csv", ["path", "score"], [(name, -0.5) for name in names])
    assert [row.cells["path"] for row in read_table(tmp_path / "t.csv")] == names
    with (tmp_path / "t.csv").open(encoding="utf-8", newline="") as file:
        assert list(csv.reader(file))[1] == ["'=1+1.jpg", "-0.5"]


def test_a_table_as_a_spreadsheet_saves_it(tmp_path):
    text = "My answers;;\r\n;;\r\n Path ;LABEL;\r\na.jpg; mug, blue ;\r\n;;\r\nb.jpg\r\n"
    (tmp_path / "t.csv").write_text(text, encoding="utf-8-sig", newline="")
    rows = read_table(tmp_path / "t.csv", ("path", "label"))
    assert [(row.line, row.cells["path"], row.cells["label"]) for row in rows] == [
        (4, "a.jpg", "mug, blue"),
        (6, "b.jpg", ""),
    ]


@pytest.mark.parametrize("row", ['a.jpg,"mug', "a.jpg,tea, pot"])
def test_a_missing_quote_is_not_guessed_at(tmp_path, row):
    (tmp_path / "t.csv").write_text(f"path,label\n{row}\nb.jpg,pen\n")
    with pytest.raises(UotaError, match="Line 2"):
        read_table(tmp_path / "t.csv", ("path", "label"))


def test_a_failed_write_keeps_the_old_table(tmp_path):
    def rows():
        yield ["new"]
        raise OSError("full")

    write_table(tmp_path / "t.csv", ["path"], [["old"]])
    with pytest.raises(OSError, match="full"):
        write_table(tmp_path / "t.csv", ["path"], rows())
    assert [row.cells["path"] for row in read_table(tmp_path / "t.csv")] == ["old"]
    assert [path.name for path in tmp_path.iterdir()] == ["t.csv"]
