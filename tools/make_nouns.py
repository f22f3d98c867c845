"""Write uota_fast/adapt/nouns/nouns.tsv from WordNet 3.0 (Debian's wordnet-base).

    python tools/make_nouns.py /usr/share/wordnet

A line is one meaning: how many lines back each of its parents is, its names that get an embedding (each with its
length in CLIP's tokens), and its other names.
"""

import argparse
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from open_clip.tokenizer import SimpleTokenizer
from timm.data import ImageNetInfo

OUT = Path(__file__).parents[1] / "uota_fast" / "adapt" / "nouns"

# WordNet's lexicographer files.
THINGS = {5, 6, 13, 17, 20}  # animals, artifacts, foods, natural objects, plants
VISIBLE = THINGS | {3, 8, 10, 15, 19, 21, 25, 27}  # and parts of the body, signs, places, money, shapes, substances
PERSON = 18

# People and their bodies get plain words only: a group of photos must never be named by an insult or by a guess
# at someone's origin.
PEOPLE = "person man woman child baby boy girl crowd face hand foot eye ear mouth nose hair brain skull skeleton tooth"
# Common in real folders, and missing from WordNet's things.
OTHERS = "screenshot selfie smartphone drone logo text document receipt chart diagram map sign landscape sunset sky"
RUDE = """ass bitch boob booby butt chink cock coon cracker cunt dick dike dildo dyke fag faggot gook gypsy jap jew
jew's kaffir negro nigger pecker piss poop prick pussy redskin shit spook squaw tit wop"""
MAX_TOKENS = 4

encode = cache(SimpleTokenizer().encode)


@dataclass
class Synset:
    file: int
    names: list[str]
    parents: list[str]


def read_synsets(folder: Path) -> tuple[dict[str, Synset], str]:
    """Every meaning that is not a proper name, by offset, and the licence."""
    synsets, licence = {}, []
    for line in (folder / "data.noun").read_text().splitlines():
        if line.startswith(" "):
            licence.append(line.strip().partition(" ")[2])
            continue
        offset, file, _, count, *rest = line.partition("|")[0].split()
        names, pointers = rest[: 2 * int(count, 16) : 2], rest[2 * int(count, 16) + 1 :]
        if "@i" not in pointers[::4]:
            parents = [target for kind, target in zip(pointers[::4], pointers[1::4], strict=True) if kind == "@"]
            synsets[offset] = Synset(int(file), [name.replace("_", " ").lower() for name in names], parents)
    return synsets, "\n".join(licence) + "\n"


def read_senses(folder: Path) -> dict[str, list[str]]:
    """Each name's meanings, the most usual first."""
    lines = (line.split() for line in (folder / "index.noun").read_text().splitlines() if not line.startswith(" "))
    return {fields[0].replace("_", " "): fields[-int(fields[2]) :] for fields in lines}


def choose_words(synsets: dict[str, Synset], senses: dict[str, list[str]]) -> set[str]:
    """Names of things that ImageNet-12k has pictures of, and names of things that CLIP knows as one token."""
    pictured = {name[1:] for name in ImageNetInfo("imagenet-12k").label_names()}
    words = set()
    for offset, synset in synsets.items():
        if synset.file not in VISIBLE - {3, 8}:
            continue
        for position, name in enumerate(synset.names):
            tokens, parts = len(encode(name)), name.replace("-", " ").split()
            if len(name) < 3 or tokens > MAX_TOKENS or set(parts) & set(RUDE.split()):
                continue
            plain = len(parts) == 1 or (tokens == 2 and synset.file in (6, 13))
            common = tokens == 1 and synset.file in THINGS and offset in senses[name][:2]
            if common or (offset in pictured and (position == 0 or (plain and synset.file in THINGS))):
                words.add(name)
    about_people = {word for word in words if senses[word][0] in synsets and synsets[senses[word][0]].file == 8}
    return (words - about_people) | set(PEOPLE.split()) | set(OTHERS.split())


def with_length(word: str) -> str:
    return f"{word}={len(encode(word))}"


def table(synsets: dict[str, Synset], senses: dict[str, list[str]], words: set[str]) -> list[str]:
    lines: list[str] = []
    line_of: dict[str, int] = {}

    def embedded(offset: str) -> list[str]:
        synset = synsets[offset]
        if synset.file == PERSON:
            return [name for name in synset.names if name in PEOPLE.split() and senses[name][0] == offset]
        return [name for name in synset.names if name in words and synset.file in VISIBLE]

    def add(offset: str) -> int:
        if offset not in line_of:
            parents = [add(parent) for parent in synsets[offset].parents if parent in synsets]
            line_of[offset] = len(lines)
            others = [name for name in synsets[offset].names if name not in embedded(offset)]
            others = [name for name in others if not set(name.replace("-", " ").split()) & set(RUDE.split())]
            back = " ".join(str(len(lines) - parent) for parent in parents)
            lines.append("\t".join([back, ",".join(map(with_length, embedded(offset))), ",".join(others)]))
        return line_of[offset]

    for offset in filter(embedded, synsets):
        add(offset)
    placed = {name for offset in line_of for name in embedded(offset)}
    return lines + [f"\t{with_length(word)}\t" for word in sorted(words - placed)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wordnet", type=Path)
    folder = parser.parse_args().wordnet
    (synsets, licence), senses = read_synsets(folder), read_senses(folder)
    words = choose_words(synsets, senses)
    (OUT / "nouns.tsv").write_text("\n".join(table(synsets, senses, words)) + "\n")
    (OUT / "LICENSE.txt").write_text(f"nouns.tsv is derived from WordNet 3.0.\n\n{licence}")
    print(f"{len(words)} nouns")


if __name__ == "__main__":
    main()
