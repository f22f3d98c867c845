"""The contact sheet: one self-contained page that shows the questions and saves their answers as CSV."""

import hashlib
import json
from collections.abc import Mapping, Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from uota_fast.active.questions import COLUMNS, MARK, Question
from uota_fast.data.classes import UNKNOWN_LABEL
from uota_fast.data.tables import escape


def contact_sheet(
    questions: Sequence[Question], pictures: Mapping[str, str], names: Sequence[str], file_name: str, run_folder: str
) -> str:
    environment = Environment(loader=PackageLoader(__package__, "page"), autoescape=True, undefined=StrictUndefined)
    sheet = {
        "id": hashlib.sha256(json.dumps([run_folder, questions]).encode()).hexdigest(),
        "file": file_name,
        "columns": COLUMNS,
        "unknown": UNKNOWN_LABEL,
        "cells": [[escape(path), escape(suggestion)] for path, suggestion in questions],
    }
    template = environment.get_template("sheet.html")
    return template.render(mark=MARK, questions=questions, pictures=pictures, names=names, sheet=sheet)
