import json
from xml.etree import ElementTree

import pytest

from uota_fast.active.answers import read_answers
from uota_fast.errors import UotaError
from uota_fast.run import Run


def choice(*names, control="label"):
    return {"from_name": control, "to_name": "image", "type": "choices", "value": {"choices": list(names)}}


def annotation(day, *results, **more):
    return {"result": list(results), "was_cancelled": False, "updated_at": f"2026-03-{day:02}T10:00:00Z"} | more


def test_tasks_go_out_and_annotations_come_back(uota, trained_run, tmp_path, no_report):
    out = tmp_path / "tasks.json"
    uota("query", trained_run, "--budget", 5, "--out", out)
    tasks, view = json.loads(out.read_text()), ElementTree.parse(tmp_path / "tasks.xml")
    offered = {element.get("value") for element in view.iter("Choice")}
    assert offered >= {"heart", "unknown"}
    for task in tasks:
        assert task["data"][view.find("Image").get("value")[1:]].startswith("data:image/jpeg;base64,")
        assert task["predictions"][0]["result"] == [choice(task["data"]["suggestion"])]
        assert task["data"]["suggestion"] in offered
    assert "holds no answers" in uota("teach", trained_run, out, code=1).output

    typed = {"from_name": view.find("TextArea").get("name"), "type": "textarea", "value": {"text": [" teapot "]}}
    tasks[0]["annotations"] = [annotation(9, choice("heart")), annotation(2, choice("anchor"))]
    tasks[1]["annotations"] = [annotation(1, choice("heart"), typed)]
    tasks[2]["annotations"] = [annotation(1, choice("unknown")), annotation(2, choice("heart"), was_cancelled=True)]
    tasks[3] |= {"annotations": [], "drafts": [annotation(1, choice("heart"))]}
    out.write_text(json.dumps(tasks))
    assert "not taught yet" in uota("query", trained_run, "--out", out, code=1).output
    uota("teach", trained_run, out)
    paths = [task["data"]["path"] for task in tasks]
    assert Run.open(trained_run).answers == dict(zip(paths, ["heart", "teapot", "unknown"], strict=False))
    uota("query", trained_run, "--out", out)


def test_other_exports(trained_run, tmp_path):
    run, file = Run.open(trained_run), tmp_path / "export.json"
    a, b, c = run.paths[:3]
    local = {"image": f"/data/local-files/?d={run.root.name}/{c}"}
    minimal = [{"path": a, "label": "Heart"}, {"path": b, "label": "heart", "new_name": "teapot"}, {"path": c}]
    for exported, expected in (
        (minimal, {a: "heart", b: "teapot"}),
        ([local | {"choice": "anchor"}], {c: "anchor"}),
        ({"data": local, "annotations": [annotation(1, choice("anchor", control="choice"))]}, {c: "anchor"}),
    ):
        file.write_text(json.dumps(exported))
        assert read_answers(run, file) == expected


@pytest.mark.parametrize(
    "task",
    [
        7,
        {"data": {"text": "hello"}},
        {"path": "nowhere.png", "label": "heart"},
        {"path": ["a"], "label": "heart"},
        {"image": "/data/local-files/?d=elsewhere/PATH", "label": "heart"},
        {"data": {"path": "PATH"}, "annotations": [annotation(1, choice("heart", "anchor"))]},
        {"path": "PATH", "label": {"choices": ["heart", "anchor"]}},
    ],
)
def test_a_bad_task_is_named(trained_run, tmp_path, task):
    run, file = Run.open(trained_run), tmp_path / "export.json"
    file.write_text(json.dumps([{"path": "PATH", "label": "heart"}, task]).replace("PATH", run.paths[0]))
    with pytest.raises(UotaError, match="Task 2 of"):
        read_answers(run, file)
