"""The vocabulary of things that an image may show, and which of them are kinds of which."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from importlib.resources import files

from uota_fast.data.classes import fold


class Vocabulary:
    """Reads the table that tools/make_nouns.py writes."""

    def __init__(self, table: str) -> None:
        rows: dict[str, int] = {}
        lengths: dict[str, int] = {}
        self._words_of: list[list[int]] = []
        self._children: dict[int, list[int]] = defaultdict(list)
        self._meanings: dict[str, list[int]] = defaultdict(list)
        for meaning, line in enumerate(table.splitlines()):
            parents, embedded, others = line.split("\t")
            entries = [entry.partition("=") for entry in embedded.split(",") if entry]
            lengths.update({word: int(length) for word, _, length in entries})
            self._words_of.append([rows.setdefault(word, len(rows)) for word, _, _ in entries])
            for back in parents.split():
                self._children[meaning - int(back)].append(meaning)
            for name in filter(None, [word for word, _, _ in entries] + others.split(",")):
                self._meanings[_squeezed(name)].append(meaning)
        self.words = list(rows)
        self.tokens = [lengths[word] for word in rows]
        self._holding: dict[str, set[int]] = defaultdict(set)
        for word, row in rows.items():
            for stem in _stems(word):
                self._holding[stem].add(row)

    def family(self, name: str) -> set[int]:
        """The rows of `words` that are other names for `name`, name a kind of it, or mention it."""
        pending = [meaning for form in _singulars(_squeezed(name)) for meaning in self._meanings.get(form, ())]
        mentions = [self._holding.get(stem, set()) for stem in _stems(name)]
        rows = set.intersection(*mentions) if mentions else set()
        while pending:
            meaning = pending.pop()
            rows.update(self._words_of[meaning])
            pending += self._children.get(meaning, ())
        return rows


@cache
def vocabulary() -> Vocabulary:
    return Vocabulary(files(__name__).joinpath("nouns.tsv").read_text())


def _squeezed(name: str) -> str:
    return fold(name).replace(" ", "")


def _stems(name: str) -> list[str]:
    return [word.removesuffix("s") for word in fold(name).split()]


def _singulars(name: str) -> Iterator[str]:
    yield name
    for plural, singular in (("s", ""), ("es", ""), ("ies", "y"), ("ves", "f"), ("ves", "fe")):
        if name.endswith(plural):
            yield name.removesuffix(plural) + singular
