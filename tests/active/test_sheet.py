from uota_fast.active.answers import read_entries
from uota_fast.active.questions import Question
from uota_fast.active.sheet import contact_sheet
from uota_fast.evaluate.thumbnails import MISSING
from uota_fast.run import Run


def saved(page, folder, keys="Control+s"):
    with page.expect_download() as download:
        page.keyboard.press(keys)
    download.value.save_as(file := folder / download.value.suggested_filename)
    return file


def test_a_round_by_keyboard_alone(uota, trained_run, tmp_path, browser_page, rows, no_report):
    page = browser_page
    uota("query", trained_run, "--budget", 6, "--out", tmp_path / "todo.csv")
    asked = rows(tmp_path / "todo.csv")
    page.goto((tmp_path / "todo.html").as_uri())
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [48] * 6
    assert [box.input_value() for box in page.locator("input").all()] == [row["suggestion"] for row in asked]

    page.keyboard.press("Enter")
    page.keyboard.type("tepot\n")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("teapot\n")
    for keys in ("Alt+r", "Alt+u", "Alt+n"):
        page.keyboard.press(keys)
    page.on("dialog", lambda dialog: dialog.accept())
    page.reload()
    assert page.locator("#status").inner_text().startswith("5 of 6")
    page.keyboard.press("Enter")  # the focus is back on the last picture, and goes on to the button
    file = saved(page, tmp_path / "downloads", "Enter")

    assert file.name == "todo.csv"
    uota("teach", trained_run, file)
    given = [asked[0]["suggestion"], "teapot", "teapot", "unknown", "", asked[5]["suggestion"]]
    expected = {row["path"]: label for row, label in zip(asked, given, strict=True) if label}
    assert Run.open(trained_run).answers == expected


def test_names_stay_text(tmp_path, browser_page, rows):
    names = ["</script><img src=x onerror=document.title='run'>", '=1+1, "a"; b', "{{ 7*7 }} 茶 &amp;", "-x"]
    questions = [Question(f"{name}.png", name) for name in names]
    html = contact_sheet(questions, {path: MISSING for path, _ in questions}, names, "<b>.csv", "run")
    (tmp_path / "sheet.html").write_text(html, encoding="utf-8")
    browser_page.goto((tmp_path / "sheet.html").as_uri())
    assert browser_page.locator(".path").all_inner_texts() == [path for path, _ in questions]
    assert browser_page.locator("img").count() == len(names)
    file = saved(browser_page, tmp_path)
    assert [(entry.path, entry.label) for entry in read_entries(file)] == questions
    assert not any(cell.startswith(("=", "-")) for row in rows(file) for cell in row.values())
