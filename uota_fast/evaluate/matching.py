"""Matching the labels of a labelled set to a run's classes, as people spell them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from uota_fast.data.classes import UNKNOWN_LABEL, Concept, fold
from uota_fast.errors import UotaError
from uota_fast.model.verdict import UNKNOWN

_NUMBERING = r"^\s*n?\d+[\s._\-]+(?=[^\W\d])"


def match_labels(labels: Iterable[str], classes: Sequence[Concept]) -> dict[str, int]:
    """The class index of each distinct label, or UNKNOWN for one that names no class.

    A label matches a class's name or alias whatever its case and separators. Plurals and numbered folders ("003.bikes")
    match only a class that has no closer label, so that "glasses" stays unknown beside "glass".
    """
    matched = dict.fromkeys(labels, UNKNOWN)
    names = [(concept.name, index) for index, concept in enumerate(classes)]
    aliases = [(alias, index) for index, concept in enumerate(classes) for alias in concept.aliases]
    for spellings, forms in ((names, _folded), (names, _joined), (aliases, _joined)):
        _match(matched, spellings, forms)
    taken = set(matched.values())
    for spellings in (names, aliases):
        left = [(text, index) for text, index in spellings if index not in taken]
        _match(matched, left, _singular)
        _match(matched, left, _singular, drop=_NUMBERING)
    return matched


def _match(
    matched: dict[str, int], spellings: list[tuple[str, int]], forms: Callable[[str], set[str]], drop: str = ""
) -> None:
    """Fill in the labels that are still unmatched. The pattern `drop` is taken out of them first."""
    owners: dict[str, dict[int, str]] = defaultdict(dict)
    for text, index in spellings:
        for form in forms(text):
            owners[form][index] = text
    for label in matched:
        if matched[label] == UNKNOWN and fold(label) != UNKNOWN_LABEL:
            found = {index: text for form in forms(re.sub(drop, "", label)) for index, text in owners[form].items()}
            if len(found) > 1:
                choices = " or ".join(repr(found[index]) for index in sorted(found))
                raise UotaError(f"The label {label!r} could mean {choices}: spell it as one class is spelled.")
            matched[label] = next(iter(found), UNKNOWN)


def _folded(name: str) -> set[str]:
    return {fold(name)}


def _joined(name: str) -> set[str]:
    return {re.sub(r"[\s_\-'’]|(?<!\d)\.|\.(?!\d)", "", fold(name))}  # noqa: RUF001


def _singular(name: str) -> set[str]:
    """The name, and what its singular could be."""
    (word,) = _joined(name)
    endings = (("s$", ""), ("(s|x|z|ch|sh|o)es$", r"\1"), ("ies$", "y"), ("ves$", "f"), ("ves$", "fe"))
    return {word, *(re.sub(plural, singular, word) for plural, singular in endings)}
