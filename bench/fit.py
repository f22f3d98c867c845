"""Fit uota_fast/adapt/weights.json: python -m bench.fit DATA DRAWINGS [--held-out FILE]

The weights maximise a smooth HOS over random tasks cut from labelled collections. DRAWINGS is what bench/drawings.py
writes. With --held-out, FILE gets weights for each folder instead, fitted without it or its relatives;
`bench.accuracy --held-out FILE` then shows what to expect of a new collection.
"""

import argparse
import json
import random
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from bench.devdata import embedded, unseen_nouns
from uota_fast import adapt
from uota_fast.adapt.belief import Weights, believe
from uota_fast.adapt.evidence import Evidence, gather
from uota_fast.adapt.groups import find_groups
from uota_fast.adapt.reading import read
from uota_fast.adapt.sample import NEIGHBOURS
from uota_fast.adapt.survey import survey
from uota_fast.adapt.texts import Texts, describe, families
from uota_fast.data.classes import Concept
from uota_fast.model.clip import load_clip

STEPS, TASKS_A_STEP, LEARNING_RATE = 1000, 8, 0.025
HIDDEN = 12
BY_IMAGE = 0.25  # the share of the known side's accuracy that counts images, not classes
SPLITS, MOST_IMAGES = 4, 1200  # of each scene: a random part of a collection

# The folder, the model, how labels are read, and the number of scenes.
SOURCES = [
    ("office31/amazon", "ViT-B-32", "folders", 53),
    ("office31/webcam", "ViT-B-32", "folders", 33),
    ("office31/dslr", "ViT-B-32", "folders", 22),
    ("caltech101", "ViT-B-32", "folders", 66),
    ("caltech101", "ViT-B-32", "coarse", 48),
    ("clothing", "ViT-B-32", "folders", 53),
    ("clothing", "ViT-B-16", "folders", 22),
    ("grocery", "ViT-B-32", "folders", 66),
    ("grocery", "ViT-B-32", "fine", 33),
    ("grocery", "ViT-B-16", "folders", 22),
    ("outlines", "ViT-B-32", "folders", 26),
    ("clipart", "ViT-B-32", "folders", 40),
    ("fashion", "ViT-B-32", "folders", 20),
    ("doodles", "ViT-B-32", "folders", 26),
]
FAMILIES = [
    ("office31/amazon", "office31/webcam", "office31/dslr"),
    ("caltech101", "outlines"),
    ("clothing", "fashion", "clipart"),
    ("grocery", "doodles"),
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


# How many images each class has, and how often a scene is like that.
SHAPES = {"few": 12, "dominant": 16, "long tail": 14, "uneven": 16, "even": 16, "strays": 12, "whole": 14, "narrow": 9}


@dataclass(frozen=True)
class Example:
    folder: str
    evidence: Evidence
    credit: Tensor  # like a belief: what each choice adds to the accuracy on the classes or, last, on the unknowns
    sides: Tensor  # [2] whether there are known images, and unknown ones

    @classmethod
    def of(cls, folder: str, evidence: Evidence, surveyed: Tensor, truth: Tensor) -> "Example":
        """`surveyed` is the row that stands for each image, and `truth` a concept, or their number for unknown."""
        counts, known = truth.bincount(minlength=evidence.concepts + 1), truth < evidence.concepts
        # Mean class accuracy alone would give away a third of a class that fills the folder.
        of_known = (1 - BY_IMAGE) / counts[truth] / counts[:-1].count_nonzero() + BY_IMAGE / known.sum()
        right = F.pad(evidence.candidates, (0, 1), value=evidence.concepts)[surveyed] == truth[:, None]
        credit = right * torch.where(known, of_known, 1 / counts[truth])[:, None]
        credit = torch.zeros(len(evidence.candidates), right.shape[1]).index_add_(0, surveyed, credit)
        return cls(folder, evidence, credit, torch.stack([known.any(), ~known.all()]))

    def loss(self, belief: Tensor) -> Tensor:
        """One minus HOS, in which an image is as right as the square root of the belief in its label."""
        earned = (self.credit * (belief + 1e-3).sqrt()).sum(0)
        return 1 - 1 / (torch.stack([earned[:-1].sum(), earned[-1]])[self.sides] + 1e-6).reciprocal().mean()


def relabelled(paths: list[str], folders: list[str], how: str) -> list[str]:
    if how == "fine":  # the grocery files are named after their variety
        return [Path(path).stem.rpartition("_")[0] for path in paths]
    kinds = {name: kind for kind, names in COARSE.items() for name in names.split()} if how == "coarse" else {}
    return [kinds.get(folder, folder) for folder in folders]


def scene(labels: list[str], chance: random.Random) -> tuple[list[int], list[str]]:
    """Some rows of a collection. If the rest are strays, also the common classes."""
    names = sorted(sorted(set(labels)), key=lambda name: -chance.random() - 0.4 * (name in COARSE))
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
    return rows, names[:count] if shape == "strays" else []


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
        texts.families + [[row] for row in rows],
        texts.nouns,
    )


def examples(data: Path, drawings: Path) -> Iterator[Example]:
    clips = cache(load_clip)
    for folder, model, how, scenes in SOURCES:
        paths, labels, embeddings = embedded(data if (data / folder).exists() else drawings, folder, model)
        labels, chance = relabelled(paths, labels, how), random.Random(f"{folder} {model} {how}")
        names = sorted(set(labels))
        texts = describe(clips(model), [Concept(name) for name in names])
        nouns, padding = texts.nouns, random.Random(folder)
        unseen = unseen_nouns(embeddings, nouns.embeddings)
        for _ in range(scenes):
            rows, common = scene(labels, chance)
            present, surveyed = sorted({labels[row] for row in rows}), survey(embeddings[rows], nouns, NEIGHBOURS)
            reading, nearest = read(surveyed, nouns), (embeddings[rows] @ surveyed.images.T).argmax(1)
            groups = find_groups(surveyed, reading, nouns)
            for _ in range(SPLITS):
                known = sorted(split(present, common, [name for name in names if name not in present], chance))
                some = texts.only(torch.tensor([names.index(name) for name in known]))
                some = replace(some, families=families(list(map(Concept, known))))
                some = padded(some, unseen, padding) if padding.random() < 0.08 else some
                truth = [known.index(labels[row]) if labels[row] in known else some.classes for row in rows]
                yield Example.of(folder, gather(surveyed, reading, groups, some), nearest, torch.tensor(truth))


def fit(tasks: list[Example], steps: int = STEPS) -> dict[str, dict[str, list[float]]]:
    """Adam on each task's clipped gradient, so that no odd task outweighs the rest."""
    generator, chance = torch.Generator().manual_seed(0), random.Random(0)
    gated = [defaultdict(lambda: torch.zeros(3, requires_grad=True)) for _ in range(2)]
    parts = [*gated, defaultdict(lambda: (0.15 * torch.randn(HIDDEN, generator=generator)).requires_grad_())]
    weights = Weights(*parts)
    believe(tasks[0].evidence, weights)  # creates every weight
    with torch.no_grad():
        weights.clues["family lead"][0] += 2
        weights.clues["choice"][0] += 1
        weights.clues["constant"][0] += 2
        weights.votes["clues"][0] += 1
        weights.hidden["output"].mul_(0.1)
    parameters = [weight for part in parts for weight in part.values()]
    optimiser = torch.optim.Adam(parameters, LEARNING_RATE, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    often = [(len(task.credit) + 30) ** 0.25 for task in tasks]  # a small task's score is mostly luck
    for _ in range(steps):
        total = torch.zeros(sum(map(len, parameters)))
        for task in chance.choices(tasks, often, k=TASKS_A_STEP):
            first, *_, last = believe(task.evidence, weights)
            gradient = torch.cat(torch.autograd.grad(task.loss(last) + 0.3 * task.loss(first), parameters))
            total += gradient / gradient.norm().clamp_min(1)
        for weight, part in zip(parameters, total.split(list(map(len, parameters))), strict=True):
            weight.grad = part
        optimiser.step()
        schedule.step()
    return {
        field: {name: [round(value, 2) for value in weight.tolist()] for name, weight in part.items()}
        for field, part in weights._asdict().items()
    }


def write(weights: dict[str, dict[str, list[float]]]) -> None:
    text = re.sub(r"\[(.*?)\]", lambda row: f"[{' '.join(row[1].split())}]", json.dumps(weights, indent=2), flags=re.S)
    (Path(adapt.__file__).parent / "weights.json").write_text(text + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("drawings", type=Path)
    parser.add_argument("--held-out", type=Path)
    options = parser.parse_args()
    torch.set_flush_denormal(True)
    tasks = list(examples(options.data, options.drawings))
    if options.held_out:
        fitted = {family: fit([task for task in tasks if task.folder not in family]) for family in FAMILIES}
        options.held_out.write_text(json.dumps({folder: fitted[family] for family in FAMILIES for folder in family}))
    else:
        write(fit(tasks))


if __name__ == "__main__":
    main()
