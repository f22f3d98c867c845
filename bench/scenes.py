"""Random labelled tasks, cut from whole collections, for bench/fit.py."""

import random
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from bench.devdata import embedded, unseen_nouns
from uota_fast.adapt.evidence import Evidence, gather
from uota_fast.adapt.nouns import Relatives, vocabulary
from uota_fast.adapt.sample import NEIGHBOURS
from uota_fast.adapt.study import study
from uota_fast.adapt.survey import survey
from uota_fast.adapt.texts import Texts, describe, relatives
from uota_fast.data.classes import Concept
from uota_fast.model.clip import load_clip

SPLITS, MOST_IMAGES = 4, 1200  # of each scene: a random part of a collection

# The folder, the model, how labels are read, and the number of scenes.
SOURCES = [
    ("office31/amazon", "ViT-B-32", "folders", 106),
    ("office31/webcam", "ViT-B-32", "folders", 66),
    ("office31/dslr", "ViT-B-32", "folders", 44),
    ("caltech101", "ViT-B-32", "folders", 132),
    ("caltech101", "ViT-B-32", "coarse", 96),
    ("clothing", "ViT-B-32", "folders", 106),
    ("clothing", "ViT-B-16", "folders", 44),
    ("grocery", "ViT-B-32", "folders", 132),
    ("grocery", "ViT-B-32", "fine", 66),
    ("grocery", "ViT-B-16", "folders", 44),
    ("outlines", "ViT-B-32", "folders", 52),
    ("clipart", "ViT-B-32", "folders", 80),
    ("fashion", "ViT-B-32", "folders", 40),
    ("doodles", "ViT-B-32", "folders", 52),
    ("icons", "ViT-B-32", "folders", 90),
    ("emoji_things", "ViT-B-32", "folders", 60),
    ("emoji_nature", "ViT-B-32", "folders", 50),
    ("emoji_food", "ViT-B-32", "folders", 40),
    ("thumbnails", "ViT-B-32", "folders", 70),
    ("caltech101", "ViT-B-32", "broad", 60),
    ("outlines", "ViT-B-32", "broad", 40),
]
RELATED = [
    ("office31/amazon", "office31/webcam", "office31/dslr"),
    ("caltech101", "outlines"),
    ("clothing", "fashion", "clipart"),
    ("grocery", "doodles"),
    ("icons", "emoji_things", "emoji_nature", "emoji_food", "thumbnails"),
]
# Users also name whole kinds. This grouping of Caltech-101's classes is model-labelled.
COARSE = {
    "aircraft": "airplanes helicopter",
    "bird": "emu flamingo flamingo_head ibis pigeon rooster",
    "boat": "ferry ketch schooner",
    "building": "minaret pagoda",
    "car": "car_side",
    "cartoon": "garfield snoopy",
    "chair": "chair windsor_chair",
    "crocodile": "crocodile crocodile_head",
    "crustacean": "crab crayfish lobster",
    "dinosaur": "brontosaurus stegosaurus",
    "dog": "dalmatian",
    "flower": "lotus sunflower water_lilly",
    "insect": "ant butterfly dragonfly mayfly",
    "lamp": "lamp chandelier",
    "musical instrument": "accordion electric_guitar euphonium grand_piano mandolin saxophone",
    "person": "Faces",
    "tree": "bonsai joshua_tree",
    "turtle": "hawksbill",
    "weapon": "cannon revolver",
    "wild cat": "cougar_body cougar_face Leopards wild_cat",
}
# And far wider ones, of those kinds and of other classes.
BROAD = {
    "animal": """bird crocodile crustacean dinosaur dog insect turtle wild_cat bass beaver dolphin elephant gerenuk
        hedgehog kangaroo llama nautilus octopus okapi panda platypus rhino scorpion sea_horse starfish tick
        trilobite""",
    "plant": "flower tree strawberry",
    "vehicle": "aircraft boat car Motorbikes wheelchair",
}


# How many images each class has, and how often a scene is like that.
SHAPES = {"few": 12, "dominant": 38, "long tail": 14, "uneven": 16, "even": 16, "strays": 12, "whole": 14, "narrow": 16}


class Scene(NamedTuple):
    rows: list[int]  # of a collection
    common: list[str]  # the classes beside which the rest are strays, if there are such
    dominant: list[str]  # likewise, the class that outnumbers the rest


class Task(NamedTuple):
    folder: str
    evidence: Evidence
    surveyed: Tensor  # for each image, the row of the evidence that stands for it
    truth: Tensor  # for each image, a concept, or their number for unknown


def relabelled(paths: list[str], folders: list[str], how: str) -> list[str]:
    if how == "fine":  # the grocery files are named after their variety
        return [Path(path).stem.rpartition("_")[0] for path in paths]
    for grouping in {"coarse": [COARSE], "broad": [COARSE, BROAD]}.get(how, []):
        kinds = {name: kind for kind, names in grouping.items() for name in names.split()}
        folders = [kinds.get(folder.replace(" ", "_"), folder) for folder in folders]
    return folders


def scene(labels: list[str], chance: random.Random) -> Scene:
    names = sorted(sorted(set(labels)), key=lambda name: -chance.random() - 0.4 * (name in COARSE) - (name in BROAD))
    shape, few = chance.choices(list(SHAPES), list(SHAPES.values()))[0], chance.choice([1, 2, 3, 5, 10])
    count = chance.randint(5, min(len(names), 40)) if chance.random() < 0.93 else chance.randint(1, 4)
    full = MOST_IMAGES // count
    match shape:
        case "few":
            sizes = [chance.randint(0, few) + (position < 4) for position in range(count)]
        case "dominant":
            sizes = [200] * chance.choice([1, 1, 1, 2]) + [chance.randint((few + 1) // 2, few) for _ in range(count)]
        case "long tail":
            sizes = [min(full, round(100 ** chance.random())) for _ in range(count)]
        case "uneven":
            sizes = [round(min(full, 60) * chance.uniform(0.3, 1)) for _ in range(count)]
        case "even":
            sizes = [full] * count
        case "strays":
            count = max(1, min(count, len(names) // 3))
            sizes = [MOST_IMAGES // count] * count + [chance.choice([1, 1, 2]) for _ in names[count:]]
        case "whole":
            count = chance.randint(len(names) // 2, len(names))
            sizes = [2 * MOST_IMAGES // count] * count
        case "narrow":
            sizes = [chance.choice([10, 30, 120])] * chance.choice([1, 1, 2, 2, 3])
    rows = []
    for name, size in zip(names, sizes, strict=False):
        own = [row for row, label in enumerate(labels) if label == name]
        rows += chance.sample(own, min(len(own), size))
    return Scene(rows, names[:count] if shape == "strays" else [], names[:1] if shape == "dominant" else [])


def split(present: list[str], common: list[str], absent: list[str], chance: random.Random) -> list[str]:
    """The known classes: all, one or two, none, or some share; sometimes with classes that have no images."""
    if common:
        return chance.sample(common, chance.choice([len(common), chance.randint(1, len(common))]))
    shape = chance.random()
    count = round(len(present) * chance.uniform(0.15, 0.9))
    count = len(present) if shape < 0.1 else chance.randint(1, 2) if shape < 0.2 else max(1, count)
    known = [] if absent and shape > 0.96 else chance.sample(present, min(count, len(present)))
    if absent and (not known or chance.random() < 0.25):
        most = chance.choice([2, 1 + count // 2, 1 + count // 2, 30])
        known += chance.sample(absent, chance.randint(1, min(len(absent), most)))
    return known


def padded(texts: Texts, unseen: list[int], chance: random.Random) -> Texts:
    """With up to 600 more classes that have no images, as when a user pastes a long list of names."""
    rows = chance.sample(unseen, round(20 * 30 ** chance.random()))
    names, count = texts.nouns.embeddings[rows], texts.classes + len(rows)
    return Texts(
        count,
        texts.concepts + [texts.nouns.words[row] for row in rows],
        torch.cat([texts.names, names]),
        torch.cat([texts.reworded, names]),
        torch.arange(count),
        texts.relatives + [Relatives({row}, *vocabulary().wider_and_kin([texts.nouns.words[row]])) for row in rows],
        texts.nouns,
    )


def random_tasks(data: Path, drawings: Path) -> Iterator[Task]:
    clips = cache(load_clip)
    for folder, model, how, scenes in SOURCES:
        paths, labels, embeddings = embedded(data if (data / folder).exists() else drawings, folder, model)
        labels, chance = relabelled(paths, labels, how), random.Random(f"{folder} {model} {how}")
        names = sorted(set(labels))
        texts = describe(clips(model), [Concept(name) for name in names])
        nouns, padding = texts.nouns, random.Random(folder)
        unseen = unseen_nouns(embeddings, nouns.embeddings)
        for _ in range(scenes):
            rows, common, dominant = scene(labels, chance)
            present, surveyed = sorted({labels[row] for row in rows}), survey(embeddings[rows], nouns, NEIGHBOURS)
            studied, nearest = study(surveyed, nouns), (embeddings[rows] @ surveyed.images.T).argmax(1)
            for _ in range(SPLITS):
                known = split(present, common, [name for name in names if name not in present], chance)
                if chance.random() < 0.3:  # users tend to name what they have most of
                    known += dominant
                known = sorted(set(known))
                some = texts.only(torch.tensor([names.index(name) for name in known]))
                some = replace(some, relatives=relatives(list(map(Concept, known))))
                some = padded(some, unseen, padding) if padding.random() < 0.08 else some
                truth = [known.index(labels[row]) if labels[row] in known else some.classes for row in rows]
                yield Task(folder, gather(studied, some), nearest, torch.tensor(truth))
