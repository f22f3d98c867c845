"""What goes out to whoever labels, and what comes back."""

from typing import NamedTuple

COLUMNS = ("path", "label", "suggestion")
MARK = "Written by uota query"  # near the start of the files that go with the questions


class Question(NamedTuple):
    path: str
    suggestion: str


class Entry(NamedTuple):
    where: str  # "Row 7" or "Task 7"
    path: str
    label: str
    from_query: bool


def picture_size(questions: int) -> int:
    """Pictures are embedded, so many questions get smaller ones."""
    return 384 if questions <= 300 else 192
