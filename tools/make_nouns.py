"""Write uota_fast/adapt/nouns/nouns.tsv from WordNet 3.0 (Debian's wordnet-base).

    python tools/make_nouns.py /usr/share/wordnet

A line is one meaning: how many lines back each of its parents is, its names that get an embedding (each with how much
it surprises GPT-2 as the subject of a photo, in nats), and its other names.
"""

import argparse
import copy
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from open_clip.tokenizer import SimpleTokenizer
from timm.data import ImageNetInfo
from transformers import AutoModelForCausalLM, AutoTokenizer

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
LANGUAGE_MODEL, CAPTION = "openai-community/gpt2", "<|endoftext|>Pictures of everyday things. This is a photo of"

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


@torch.no_grad()
def surprises(words: list[str]) -> dict[str, int]:
    """Minus the log probability that the caption goes on with each word, with or without an article."""
    tokenizer = AutoTokenizer.from_pretrained(LANGUAGE_MODEL, pad_token="<|endoftext|>")
    model = AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL)
    caption = model(**tokenizer(CAPTION, return_tensors="pt"))

    def log_probabilities(endings: list[str]) -> torch.Tensor:
        tokens = tokenizer(endings, padding=True, return_tensors="pt")
        past = copy.deepcopy(caption.cache)
        past.batch_repeat_interleave(len(endings))
        logits = model(tokens.input_ids, cache=past).logits[:, :-1]
        logits = torch.cat([caption.logits[:, -1:].expand(len(endings), -1, -1), logits], dim=1)
        return (logits.log_softmax(2).gather(2, tokens.input_ids[..., None])[..., 0] * tokens.attention_mask).sum(1)

    found, words = {}, sorted(words, key=lambda word: len(tokenizer.encode(f" {word}")))  # for less padding
    for start in range(0, len(words), 128):
        batch = words[start : start + 128]
        bare = log_probabilities([f" {word}" for word in batch])
        counted = log_probabilities([f" {'an' if word[0] in 'aeiou' else 'a'} {word}" for word in batch])
        found.update(zip(batch, bare.logaddexp(counted).neg().round().int().tolist(), strict=True))
    return found


def table(synsets: dict[str, Synset], senses: dict[str, list[str]], words: set[str]) -> list[str]:
    lines: list[str] = []
    line_of: dict[str, int] = {}
    entry = {word: f"{word}={nats}" for word, nats in surprises(sorted(words)).items()}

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
            lines.append("\t".join([back, ",".join(entry[name] for name in embedded(offset)), ",".join(others)]))
        return line_of[offset]

    for offset in filter(embedded, synsets):
        add(offset)
    placed = {name for offset in line_of for name in embedded(offset)}
    return lines + [f"\t{entry[word]}\t" for word in sorted(words - placed)]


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
