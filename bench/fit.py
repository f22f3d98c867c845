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

from bench.devdata import embedded
from uota_fast import adapt
from uota_fast.adapt.belief import Weights, believe
from uota_fast.adapt.evidence import Evidence, gather
from uota_fast.adapt.groups import find_groups
from uota_fast.adapt.reading import read
from uota_fast.adapt.sample import NEIGHBOURS
from uota_fast.adapt.survey import survey
from uota_fast.adapt.texts import describe, families
from uota_fast.data.classes import Concept
from uota_fast.model.clip import load_clip

STEPS, TASKS_A_STEP, LEARNING_RATE = 1000, 4, 0.03
SPLITS, MOST_IMAGES = 5, 1200  # of each scene: a random part of a collection

# The folder, the model, how labels are read, and the number of scenes.
SOURCES = [
    ("office31/amazon", "ViT-B-32", "folders", 24),
    ("office31/webcam", "ViT-B-32", "folders", 15),
    ("office31/dslr", "ViT-B-32", "folders", 10),
    ("caltech101", "ViT-B-32", "folders", 30),
    ("caltech101", "ViT-B-32", "coarse", 22),
    ("clothing", "ViT-B-32", "folders", 24),
    ("clothing", "ViT-B-16", "folders", 10),
    ("grocery", "ViT-B-32", "folders", 30),
    ("grocery", "ViT-B-32", "fine", 15),
    ("grocery", "ViT-B-16", "folders", 10),
    ("outlines", "ViT-B-32", "folders", 12),
    ("clipart", "ViT-B-32", "folders", 18),
    ("fashion", "ViT-B-32", "folders", 9),
    ("doodles", "ViT-B-32", "folders", 12),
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


@dataclass(frozen=True)
class Example:
    folder: str
    evidence: Evidence
    surveyed: Tensor  # [N] the surveyed image that stands for each image
    truth: Tensor  # [N] a concept, or their number for unknown

    def loss(self, belief: Tensor) -> Tensor:
        """One minus HOS, in which an image is as right as the square root of the belief in its label."""
        right = (belief[self.surveyed, self.truth] + 1e-3).sqrt()
        counts = self.truth.bincount(minlength=belief.shape[1])
        accuracy = torch.zeros(len(counts)).index_add(0, self.truth, right) / counts.clamp_min(1)
        sides = [
            side[present]
            for side, present in zip(accuracy.tensor_split([-1]), (counts > 0).tensor_split([-1]), strict=True)
        ]
        return 1 - 1 / torch.stack([1 / side.mean() for side in sides if len(side)]).mean()


def relabelled(paths: list[str], folders: list[str], how: str) -> list[str]:
    if how == "fine":  # the grocery files are named after their variety
        return [Path(path).stem.rpartition("_")[0] for path in paths]
    kinds = {name: kind for kind, names in COARSE.items() for name in names.split()} if how == "coarse" else {}
    return [kinds.get(folder, folder) for folder in folders]


def scene(labels: list[str], chance: random.Random) -> tuple[list[int], list[str]]:
    """Rows: mostly many of each class, but also very few, or lopsided. If most are strays, also the common classes."""
    names = sorted(sorted(set(labels)), key=lambda name: -chance.random() - 0.4 * (name in COARSE))
    count = chance.randint(5, min(len(names), 40)) if chance.random() < 0.92 else chance.randint(1, 4)
    shape, few = chance.random(), chance.choice([1, 2, 3, 5, 10])
    if shape > 0.85:
        count = max(1, min(count, len(names) // 3))
    sizes = [MOST_IMAGES // count] * count
    if shape < 0.12:
        sizes = [chance.randint(0, few) + (position < 4) for position in range(count)]
    elif shape < 0.18:
        sizes = [100] + [chance.choice([1, 1, 2]) for _ in sizes[1:]]
    elif shape < 0.3:
        sizes = [min(size, round(100 ** chance.random())) for size in sizes]
    elif shape < 0.5:
        sizes = [round(min(size, 60) * chance.uniform(0.3, 1)) for size in sizes]
    elif shape > 0.85:
        sizes += [chance.choice([1, 1, 2]) for _ in names[count:]]
    rows = []
    for name, size in zip(names, sizes, strict=False):
        own = [row for row, label in enumerate(labels) if label == name]
        rows += chance.sample(own, min(len(own), size))
    return rows, names[:count] if shape > 0.85 else []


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


def examples(data: Path, drawings: Path) -> Iterator[Example]:
    clips = cache(load_clip)
    for folder, model, how, scenes in SOURCES:
        paths, labels, embeddings = embedded(data if (data / folder).exists() else drawings, folder, model)
        labels, chance = relabelled(paths, labels, how), random.Random(f"{folder} {model} {how}")
        names = sorted(set(labels))
        texts = describe(clips(model), [Concept(name) for name in names])
        nouns = texts.nouns
        for _ in range(scenes):
            rows, common = scene(labels, chance)
            present, surveyed = sorted({labels[row] for row in rows}), survey(embeddings[rows], nouns, NEIGHBOURS)
            reading, nearest = read(surveyed, nouns), (embeddings[rows] @ surveyed.images.T).argmax(1)
            groups = find_groups(surveyed, reading, nouns)
            for _ in range(SPLITS):
                known = sorted(split(present, common, [name for name in names if name not in present], chance))
                truth = torch.tensor([[*known, labels[row]].index(labels[row]) for row in rows])
                some = texts.only(torch.tensor([names.index(name) for name in known]))
                evidence = gather(
                    surveyed, reading, groups, replace(some, families=families(list(map(Concept, known))))
                )
                yield Example(folder, evidence, nearest, truth)


def fit(tasks: list[Example], steps: int = STEPS) -> dict[str, dict[str, list[float]]]:
    """Adam on each task's clipped gradient, so that no odd task outweighs the rest."""
    parts = [defaultdict(lambda: torch.zeros(2, requires_grad=True)) for _ in Weights._fields]
    weights, chance = Weights(*parts), random.Random(0)
    believe(tasks[0].evidence, weights)  # creates every weight
    with torch.no_grad():
        weights.clues["family lead"][0] += 2
        weights.clues["choice"][0] += 1
        weights.clues["constant"][0] += 2
        weights.rounds["clues"][0] += 1
    parameters = [weight for part in parts for weight in part.values()]
    optimiser = torch.optim.Adam(parameters, LEARNING_RATE, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        total = torch.zeros(len(parameters), 2)
        for task in chance.choices(tasks, k=TASKS_A_STEP):
            first, *_, last = believe(task.evidence, weights)
            gradient = torch.stack(torch.autograd.grad(task.loss(last) + 0.3 * task.loss(first), parameters))
            total += gradient / (gradient.norm() / 0.3).clamp_min(1)
        for weight, part in zip(parameters, total, strict=True):
            weight.grad = part
        optimiser.step()
        schedule.step()
    return {
        field: {name: [round(value, 2) for value in weight.tolist()] for name, weight in part.items()}
        for field, part in weights._asdict().items()
    }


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
        text = re.sub(r"\[\s+(\S+)\s+(\S+)\s+\]", r"[\1 \2]", json.dumps(fit(tasks), indent=2))  # a pair a line
        (Path(adapt.__file__).parent / "weights.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
