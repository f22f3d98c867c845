"""Label Studio's JSON: tasks with predictions out, and annotations back in, from a JSON or a JSON-MIN export."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit
from xml.etree import ElementTree

from uota_fast.active.questions import MARK, Entry, Question
from uota_fast.errors import UotaError

_CHOICE, _NEW_NAME, _IMAGE = "label", "new_name", "image"


def is_json(file: Path) -> bool:
    return file.suffix.lower() == ".json"


def tasks(questions: Sequence[Question], pictures: Mapping[str, str]) -> str:
    """The pictures are embedded, so Label Studio needs no access to the files."""

    def task(path: str, suggestion: str) -> dict[str, Any]:
        result = {"from_name": _CHOICE, "to_name": _IMAGE, "type": "choices", "value": {"choices": [suggestion]}}
        return {
            "data": {"path": path, "suggestion": suggestion, _IMAGE: pictures[path]},
            "predictions": [{"model_version": "uota_fast", "result": [result]}],
        }

    return json.dumps([task(*question) for question in questions], indent=1)


def interface(names: Sequence[str]) -> str:
    """The labelling configuration that the tasks fit."""
    view = ElementTree.Element("View")
    view.append(ElementTree.Comment(f" {MARK} "))
    ElementTree.SubElement(view, "Image", name=_IMAGE, value=f"${_IMAGE}", maxWidth="512px")
    choices = ElementTree.SubElement(view, "Choices", name=_CHOICE, toName=_IMAGE, choice="single", showInline="true")
    for name in names:
        ElementTree.SubElement(choices, "Choice", value=name)
    hint = "Or type a new name"
    ElementTree.SubElement(view, "TextArea", name=_NEW_NAME, toName=_IMAGE, maxSubmissions="1", placeholder=hint)
    ElementTree.indent(view)
    return ElementTree.tostring(view, encoding="unicode") + "\n"


def flat_answer(cells: Mapping[str, str]) -> str:
    """A typed name wins over the choice, which may still be the suggestion."""
    return cells.get(_NEW_NAME) or cells[_CHOICE]


def parse(text: str, file: Path) -> list[Entry]:
    """An entry for each annotation, oldest first. Predictions, drafts and skipped tasks are not answers."""
    try:
        exported = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UotaError(f"{file} is not valid JSON ({error}); export it from Label Studio again.") from error
    dated = []
    for number, task in enumerate(exported if isinstance(exported, list) else [exported], 1):
        try:
            dated += _entries(task, f"Task {number}")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UotaError(
                f"Task {number} of {file} is not a Label Studio task with one image and at most one choice; "
                "mend it, or export as JSON again."
            ) from error
    return [entry for _, entry in sorted(dated, key=lambda pair: pair[0])]


def _entries(task: dict[str, Any], where: str) -> list[tuple[str, Entry]]:
    data = task.get("data", task)
    path = data.get("path") or parse_qs(urlsplit(data[_IMAGE]).query).get("d", [data[_IMAGE]])[0]
    if not isinstance(path, str):
        raise TypeError
    if "data" in task:
        answers = [(note, _annotated(note)) for note in task.get("annotations") or ()]
    else:  # JSON-MIN has a flat record for each annotation
        answers = [(task, flat_answer({_NEW_NAME: _one(task.get(_NEW_NAME)), _CHOICE: _choice(task)}))]
    return [
        (str(note.get("updated_at") or note.get("created_at") or ""), Entry(where, path, label, "suggestion" in data))
        for note, label in answers or [({}, "")]
    ]


def _annotated(annotation: dict[str, Any]) -> str:
    results = [] if annotation.get("was_cancelled") else annotation.get("result") or []
    typed = [text for result in results if result["from_name"] == _NEW_NAME for text in result["value"]["text"]]
    choices = [result for result in results if result.get("type") == "choices"]
    ours = [result for result in choices if result["from_name"] == _CHOICE]
    return _one(typed) or _one([choice for result in ours or choices for choice in result["value"]["choices"]])


def _choice(record: dict[str, Any]) -> str:
    value = record.get(_CHOICE, record.get("choice"))  # the name in Label Studio's own template
    return _one(value["choices"] if isinstance(value, dict) else value)


def _one(value: Any) -> str:
    if isinstance(value, list):
        (value,) = value or [None]
    if isinstance(value, list | dict):
        raise TypeError
    return "" if value is None else str(value).strip()
