"""The vocabulary of things that an image may show, and which of them are kinds of which."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from uota_fast.data.classes import fold

NARROW = 700  # nouns. Two things are kin if a kind this narrow holds both: "garment" does, "artifact" does not.


class Relatives(NamedTuple):
    """Rows of the vocabulary, by how they stand to a concept. A noun counts in the first field that holds it."""

    family: Set[int]  # other names for it, kinds of it, and nouns that mention it
    wider: Set[int] = frozenset()  # what it is a kind of
    kin: Set[int] = frozenset()  # siblings and cousins


class Vocabulary:
    """Reads the table that tools/make_nouns.py writes."""

    def __init__(self, table: str) -> None:
        rows: dict[str, int] = {}
        surprises: dict[str, int] = {}
        self._words_of: list[list[int]] = []
        self._parents: list[list[int]] = []
        self._children: dict[int, list[int]] = defaultdict(list)
        self._meanings: dict[str, list[int]] = defaultdict(list)
        for meaning, line in enumerate(table.splitlines()):
            parents, embedded, others = line.split("\t")
            entries = [entry.partition("=") for entry in embedded.split(",") if entry]
            surprises.update({word: int(nats) for word, _, nats in entries})
            self._words_of.append([rows.setdefault(word, len(rows)) for word, _, _ in entries])
            self._parents.append([meaning - int(back) for back in parents.split()])
            for parent in self._parents[-1]:
                self._children[parent].append(meaning)
            for name in filter(None, [word for word, _, _ in entries] + others.split(",")):
                self._meanings[_squeezed(name)].append(meaning)
        self.words = list(rows)
        self.surprises = [surprises[word] for word in rows]
        self._holding: dict[str, set[int]] = defaultdict(set)
        for word, row in rows.items():
            for stem in _stems(word):
                self._holding[stem].add(row)
        # Many names share their kin, so a long list of classes holds each set once.
        self._under, self._around = cache(self._find_under), cache(self._find_around)

    def family(self, name: str) -> set[int]:
        """The rows of `words` that are other names for `name`, name a kind of it, or mention it."""
        mentions = [self._holding.get(stem, set()) for stem in _stems(name)]
        return self._under(frozenset(self._senses(name))) | (set.intersection(*mentions) if mentions else set())

    def wider_and_kin(self, names: Iterable[str]) -> tuple[Set[int], Set[int]]:
        """A name that is not listed is taken for a kind of its last word: "oat milk" of milk."""
        level: set[int] = set()
        for name in names:
            parents = {parent for meaning in self._senses(name) for parent in self._parents[meaning]}
            level.update(parents or self._senses(fold(name).rpartition(" ")[2]))
        return self._around(frozenset(level))

    def _senses(self, name: str) -> list[int]:
        return [meaning for form in _singulars(_squeezed(name)) for meaning in self._meanings.get(form, ())]

    def _find_around(self, parents: Set[int]) -> tuple[Set[int], Set[int]]:
        ancestors, level = set(parents), parents
        while level := {parent for meaning in level for parent in self._parents[meaning]}:
            ancestors |= level
        narrow = {meaning for meaning in ancestors if len(self._under(frozenset([meaning]))) < NARROW}
        widest = frozenset(meaning for meaning in narrow if narrow.isdisjoint(self._parents[meaning]))
        return {row for meaning in ancestors for row in self._words_of[meaning]}, self._under(widest)

    def _find_under(self, meanings: Set[int]) -> set[int]:
        rows, pending = set(), list(meanings)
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
