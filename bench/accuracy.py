"""The default recipe's accuracy on cached embeddings: python -m bench.accuracy DATA [PART ...] [--model NAME]

DATA holds tasks.json and the folders that it names. Labels only score. Exits with 1 if a target is missed.
"""

import argparse
import json
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import mean

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.nn import functional as F

from bench import prototype
from bench.devdata import embedded, tasks, unseen_nouns
from uota_fast.adapt.anchored import STEPS, Texts, describe, discover, fit_head, take_sample
from uota_fast.adapt.belief import Round
from uota_fast.data.classes import Concept
from uota_fast.evaluate.metrics import score
from uota_fast.model.clip import load_clip
from uota_fast.model.text import PAPER_PROMPT, embed_texts
from uota_fast.model.verdict import UNKNOWN

OFFICE = ("amazon", "webcam", "dslr")
OFFICE_TARGETS = {"ViT-B-32": 96, "ViT-B-16": 96.5, "ViT-L-14": 98}
TEN_TASK_TARGET, SPLIT_LEAD_TARGET, UNSEEN_LOSS_TARGET = 91, 6, 2
PARTS = ("tasks", "splits", "lopsided", "edges")
FRESH_SPLITS = range(9000, 9020)  # no constant was chosen on these seeds


@dataclass(frozen=True)
class Task:
    embeddings: Tensor
    labels: list[str]
    classes: list[Concept]
    reject: tuple[Concept, ...] = ()
    steps: int = STEPS
    folder: str = ""

    @property
    def truth(self) -> Tensor:
        index = {concept.name: position for position, concept in enumerate(self.classes)}
        return torch.tensor([index.get(label, UNKNOWN) for label in self.labels])

    def take(self, rows: list[int]) -> "Task":
        return replace(self, embeddings=self.embeddings[rows], labels=[self.labels[row] for row in rows])

    def thinned(self, most: Callable[[str], int], seed: int = 0) -> "Task":
        """At most `most(label)` images of each label, drawn at random."""
        order = random.Random(seed).sample(range(len(self.labels)), len(self.labels))
        by_label = {label: [row for row in order if self.labels[row] == label] for label in sorted(set(self.labels))}
        return self.take([row for label, rows in by_label.items() for row in rows[: most(label)]])

    def with_classes(self, *names: str) -> "Task":
        return replace(self, classes=[Concept(name) for name in names])

    def score(self, label: Tensor) -> float:
        return score(self.truth, label).headline


class Bench:
    def __init__(self, data: Path, model: str, held_out: Path | None = None) -> None:
        self.held_out = json.loads(held_out.read_text()) if held_out else None
        self.data, self.model, self.clip = data, model, load_clip(model)
        self.missed: list[str] = []

    def task(self, name: str) -> Task:
        spec = tasks(self.data)[name]
        everything, wanted = self.collection(spec["folder"]), {*spec["known"], *spec["unknown"]}
        rows = [row for row, label in enumerate(everything.labels) if label in wanted]
        return everything.take(rows).with_classes(*spec["known"])

    def collection(self, folder: str) -> Task:
        _, labels, embeddings = embedded(self.data, folder, self.model)
        return Task(embeddings.half(), labels, [], folder=folder)

    def texts(self, task: Task) -> Texts:
        return describe(self.clip, task.classes, task.reject)

    def train(self, task: Task, seed: int = 0) -> nn.Module:
        texts = self.texts(task)
        rounds = [Round(**rows) for rows in self.held_out[task.folder]] if self.held_out else ()
        found = discover(take_sample(task.embeddings, texts, seed), texts, rounds)
        return fit_head(task.embeddings, texts, found, seed=seed, steps=task.steps, backend="native")[0]

    def otsu(self, task: Task) -> float:
        """Zero-shot, with the softmax at scale 1 and Otsu's threshold on its peak."""
        peak, label = (task.embeddings.float() @ self.texts(task).prototypes()[: len(task.classes)].T).softmax(1).max(1)
        if len(task.classes) == 1:  # the softmax is constant, so threshold the cosine
            peak = task.embeddings.float() @ self.texts(task).names[0]
        values, below = peak.double().sort().values, torch.arange(1, len(peak))
        sums, above = values.cumsum(0)[:-1], len(peak) - below
        between = below * above * (sums / below - (values.sum() - sums) / above) ** 2
        return task.score(torch.where(peak > values[between.argmax()], label, UNKNOWN))

    def check(self, name: str, value: float, least: float) -> None:
        print(f"{name}: {value:.1f} (target {least:.1f}{'' if value >= least else ', MISSED'})", flush=True)
        if value < least:
            self.missed.append(name)


@torch.no_grad()
def judged(head: nn.Module, task: Task) -> float:
    return task.score(head(task.embeddings.float()).label)


@torch.no_grad()
def sureness(head: nn.Module, task: Task) -> tuple[float, float]:
    """The mean confidence less the share that is right, and how well confidence tells right from wrong (AUROC)."""
    verdict = head(task.embeddings.float())
    right = verdict.label == task.truth
    return 100 * float(verdict.confidence.mean() - right.float().mean()), 100 * roc_auc_score(right, verdict.confidence)


def unseen(bench: Bench, task: Task) -> float:
    """Each third is labelled by a head that was trained on the other two. Identical images stay together."""
    groups = task.embeddings.float().unique(dim=0, return_inverse=True)[1]
    thirds = torch.randperm(len(groups), generator=torch.Generator().manual_seed(0))[groups] % 3
    label = torch.empty_like(thirds)
    for third in range(3):
        head = bench.train(task.take((thirds != third).nonzero()[:, 0].tolist()))
        label[thirds == third] = head(task.embeddings[thirds == third].float()).label
    return task.score(label)


def run_tasks(bench: Bench, names: list[str], seeds: int) -> None:
    print(f"{'task':14} {'default':>7} {'range':>9} {'Otsu':>5} {'unseen':>6} {'too sure':>8} {'AUROC':>5}")
    scores, leads, losses = {}, [], []
    for name in names:
        task = bench.task(name)
        heads = [bench.train(task, seed) for seed in range(seeds)]
        each, sure = [judged(head, task) for head in heads], "{:8.1f} {:5.1f}".format(*sureness(heads[0], task))
        scores[name], baseline, new = mean(each), bench.otsu(task), unseen(bench, task)
        leads.append(scores[name] - baseline)
        losses.append(scores[name] - new)
        spread = f"{min(each):.1f}-{max(each):.1f}"
        print(f"{name:14} {scores[name]:7.1f} {spread:>9} {baseline:5.1f} {new:6.1f} {sure}", flush=True)
    if set(OFFICE) <= set(names):
        bench.check("Office-31", mean(scores[name] for name in OFFICE), OFFICE_TARGETS.get(bench.model, 0))
    if len(names) == len(tasks(bench.data)):
        bench.check("all tasks", mean(scores.values()), TEN_TASK_TARGET)
    bench.check("least lead over Otsu", min(leads), 0)
    bench.check("mean change on unseen images", -mean(losses), -UNSEEN_LOSS_TARGET)


def random_split(everything: Task, seed: int) -> Task:
    """A fifth to four fifths of a collection's classes are known, and the rest unknown."""
    names, chance = sorted(set(everything.labels)), random.Random(seed)
    return everything.with_classes(*chance.sample(names, round(len(names) * chance.uniform(0.2, 0.8))))


@cache
def prototype_nouns(bench: Bench) -> Tensor:
    from timm.data import ImageNetInfo

    words = sorted({names.split(",")[0].strip() for names in ImageNetInfo("imagenet-12k").label_descriptions()})
    return embed_texts(bench.clip, [PAPER_PROMPT.format(word) for word in words])


def run_splits(bench: Bench) -> None:
    print(f"{'collection':16} {'classes':>7} {'default':>7} {'prototype':>9} {'Otsu':>5}")
    rows = []
    for seed in FRESH_SPLITS:
        folder = (f"office31/{OFFICE[seed // 4 % 3]}", "caltech101", "clothing", "grocery")[seed % 4]
        task = random_split(bench.collection(folder), seed)
        simple = prototype.assign(task.embeddings.float(), bench.texts(task).names, prototype_nouns(bench))
        rows.append((judged(bench.train(task), task), task.score(simple), bench.otsu(task)))
        print(f"{folder:16} {len(task.classes):7}", "{:7.1f} {:9.1f} {:5.1f}".format(*rows[-1]), flush=True)
    print(f"{'mean':24}", "{:7.1f} {:9.1f} {:5.1f}".format(*map(mean, zip(*rows, strict=True))))
    bench.check("lead over the prototype", mean(row[0] - row[1] for row in rows), SPLIT_LEAD_TARGET)
    bench.check("least lead over Otsu on a split", min(row[0] - row[2] for row in rows), 0)


def run_lopsided(bench: Bench) -> None:
    """Fresh splits in which one class has a hundred images, or all that there are, and every other has one.

    "Kept" is the large class's accuracy, and "evenly" that on the same images where no class was thinned.
    """
    print(f"{'collection':16} {'large class':16} {'default':>7} {'Otsu':>5} {'kept':>5} {'evenly':>6}")
    line = "{:7.1f} {:5.1f} {:5.1f} {:6.1f}"
    for folder in ("office31/amazon", "clothing"):
        rows = []
        for seed in FRESH_SPLITS:
            even = random_split(bench.collection(folder), seed)
            large = random.Random(seed).choice(even.classes).name
            task = even.thinned(lambda label, large=large: 100 if label == large else 1, seed)
            head, own = bench.train(task), task.take([row for row, label in enumerate(task.labels) if label == large])
            rows.append((judged(head, task), bench.otsu(task), judged(head, own), judged(bench.train(even), own)))
            print(f"{folder:16} {large:16}", line.format(*rows[-1]), flush=True)
        print(f"{'mean':33}", line.format(*map(mean, zip(*rows, strict=True))))
        bench.check(f"lead over Otsu at 100:1, {folder}", mean(row[0] - row[1] for row in rows), 0)
        bench.check(f"least lead over Otsu at 100:1, {folder}", min(row[0] - row[1] for row in rows), 0)


def jittered(embeddings: Tensor, generator: torch.Generator, cosine: float = 0.99) -> Tensor:
    """Near duplicates, at about this cosine to their originals."""
    noise = F.normalize(torch.randn(embeddings.shape, generator=generator), dim=1)
    return F.normalize(embeddings.float() + (cosine**-2 - 1) ** 0.5 * noise, dim=1).half()


def grown(task: Task, size: int) -> Tensor:
    """Any number of distinct embeddings like the task's: each is moved by a difference between two of its label."""
    generator, real = torch.Generator().manual_seed(0), task.embeddings.float()
    labels = sorted(set(task.labels))
    kinds, order = torch.tensor([labels.index(label) for label in task.labels]).sort()
    counts = kinds.bincount()
    starts, embeddings = counts.cumsum(0) - counts, torch.empty(size, real.shape[1], dtype=torch.half)
    for chunk in embeddings.split(8192):
        rows = torch.randint(len(real), (len(chunk),), generator=generator)
        others = starts[kinds[rows]] + torch.randint(2**30, (2, len(chunk)), generator=generator) % counts[kinds[rows]]
        chunk.copy_(F.normalize(real[order[rows]] + 0.3 * (real[order[others[0]]] - real[order[others[1]]]), dim=1))
    return embeddings


def edge_cases(bench: Bench) -> Iterator[tuple[str, Task]]:
    webcam, amazon, clothing = bench.task("webcam"), bench.task("amazon_all"), bench.task("clothing")
    known = [concept.name for concept in webcam.classes]
    few, chairs = webcam.thinned(lambda _: 20), webcam.thinned(lambda label: 99 * (label == "desk_chair"))
    yield "as it is", webcam
    for names in (["bike"], ["calculator"], ["stapler"], ["bottle", "bookcase"], ["desk_lamp", "scissors"]):
        yield f"only {' and '.join(names)}", webcam.with_classes(*names)
    yield "no unknowns", webcam.thinned(lambda label: 1000 * (label in known))
    yield "one class, no unknowns", chairs.with_classes("desk_chair")
    for name in ("calculator", "desk_lamp", "file_cabinet", "stapler"):
        rows = [row for row, label in enumerate(amazon.labels) if label == name]
        yield f"nothing but {name} (amazon)", amazon.take(rows).with_classes(name)
    yield "95% unknowns (amazon)", amazon.thinned(lambda label: 11 if label in known else 1000)
    yield "each unknown one of a kind (caltech)", bench.task("caltech_30").thinned(_lone_unknowns(bench))
    yield "classes with no images", webcam.with_classes(*known, "giraffe", "mug", "keyboard")
    absent = tasks(bench.data)["grocery"]["known"] + tasks(bench.data)["caltech_30"]["known"][:15]
    yield "35 classes with no images", webcam.with_classes(*known, *absent)
    caltech = bench.task("caltech_30")
    yield "500 classes with no images (caltech)", replace(caltech, classes=caltech.classes + _absent(bench, caltech))
    yield "100:1 (amazon)", amazon.thinned(lambda label: 100 if label == "calculator" else 1)
    for name in ("dress", "hat"):
        lopsided = clothing.thinned(lambda label, name=name: 120 if label == name else 5)
        yield f"24:1 (clothing, {name})", lopsided
        yield "and shorts to reject", replace(lopsided, reject=(Concept("shorts"),))
        yield f"120:1 (clothing, {name})", clothing.thinned(lambda label, name=name: 120 if label == name else 1)
    crowd = torch.cat([few.embeddings, grown(chairs, 2000)])
    yield "100:1, 2,000 blended chairs", replace(few, embeddings=crowd, labels=few.labels + ["desk_chair"] * 2000)
    copies = webcam.take(list(range(len(webcam.labels))) * 10)
    yield "every image 10 times", copies
    yield "10 near copies of each", replace(copies, embeddings=jittered(copies.embeddings, torch.Generator()))
    yield "one image 5,000 times", webcam.take(list(range(len(webcam.labels))) + [0] * 5000)
    frames = torch.cat([webcam.embeddings, jittered(webcam.embeddings[[0] * 2000], torch.Generator())])
    yield (
        "2,000 near copies of one",
        replace(webcam, embeddings=frames, labels=webcam.labels + webcam.labels[:1] * 2000),
    )
    for seed in range(3):
        yield f"20 images, draw {seed}", webcam.take(random.Random(seed).sample(range(len(webcam.labels)), 20))
    yield "ten times the steps", replace(webcam, steps=10 * STEPS)
    yield "clothing as it is", clothing
    aliases = {"outwear": ("jacket", "coat"), "longsleeve": ("sweater", "top with long sleeves")}
    described = replace(clothing, classes=[Concept(name, aliases.get(name, ())) for name, _ in clothing.classes])
    yield "clothing with aliases", described
    yield "and names to reject", replace(described, reject=tuple(map(Concept, ("shorts", "skirt", "t-shirt"))))


def _absent(bench: Bench, task: Task) -> list[Concept]:
    nouns = bench.texts(task).nouns
    words = [nouns.words[row] for row in unseen_nouns(task.embeddings, nouns.embeddings)]
    words = [word for word in words if word not in task.labels]
    return [Concept(word) for word in random.Random(0).sample(words, 500)]


def _lone_unknowns(bench: Bench) -> Callable[[str], int]:
    known = tasks(bench.data)["caltech_30"]["known"]
    return lambda label: 1000 if label in known else 1


def run_edges(bench: Bench) -> None:
    print("On webcam unless named. The target is zero-shot with Otsu's threshold on the same images.")
    for name, task in edge_cases(bench):
        bench.check(name, judged(bench.train(task), task), bench.otsu(task))
    closed, foreign = bench.task("webcam_closed"), bench.collection("grocery")
    foreign = replace(foreign, classes=closed.classes)
    bench.check("groceries rejected after training on offices alone", judged(bench.train(closed), foreign), 90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
    parser.add_argument("--model", default="ViT-B-32")
    parser.add_argument("--tasks", nargs="+", help="the names of some tasks (default: all)")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--held-out", type=Path, help="weights that bench.fit made without each collection")
    options = parser.parse_args()
    bench = Bench(options.data, options.model, options.held_out)
    parts = {
        "tasks": lambda: run_tasks(bench, options.tasks or list(tasks(options.data)), options.seeds),
        "splits": lambda: run_splits(bench),
        "lopsided": lambda: run_lopsided(bench),
        "edges": lambda: run_edges(bench),
    }
    for part in options.parts:
        parts[part]()
    sys.exit(f"Missed: {'; '.join(bench.missed)}" if bench.missed else 0)


if __name__ == "__main__":
    main()
