"""The labelled source images that turn a run's active labelling into AUAN."""

from pathlib import Path

import torch

from uota_fast import progress
from uota_fast.active.space import balanced_sample
from uota_fast.classifier import load
from uota_fast.data.classes import UNKNOWN_LABEL, fold
from uota_fast.data.labelled import open_labelled
from uota_fast.data.sources import none_readable
from uota_fast.errors import UotaError
from uota_fast.model.taught import Source
from uota_fast.run import Run

MOST_IMAGES = 20_000
MOST_CLASSES = 2000


def embed_source(run: Run, folder: Path, device: str = "auto", model: str | None = None) -> Source:
    """From class folders or a CSV of path,label. Images labelled unknown are left out."""
    images, labels = open_labelled(folder)
    labels = {path: name for path, name in labels.items() if fold(name) != UNKNOWN_LABEL}
    paths, (_, classes) = list(labels), _classes(list(labels.values()), folder)
    kept = balanced_sample(classes, MOST_IMAGES, torch.Generator().manual_seed(run.settings.seed))
    embedded = load(run.folder, device=device, model=model).embed(images.subset(paths[row] for row in kept.tolist()))
    if not embedded.paths:
        raise none_readable(embedded.skipped)
    if embedded.skipped:
        path, reason = next(iter(embedded.skipped.items()))
        progress.notice(f"Skipped {len(embedded.skipped):,} unreadable source images, such as {path!r} ({reason}).")
    names, classes = _classes([labels[path] for path in embedded.paths], folder)
    source = Source(str(folder.resolve()), names, *embedded.embeddings.shape)
    source.load_state_dict({"embeddings": embedded.embeddings, "classes": classes})
    return source


def remembered_source(run: Run) -> Source | None:
    """The source of earlier rounds. Training again may change the embeddings, so it is then embedded anew."""
    if run.taught is not None:
        return run.taught.source
    if not (config := (run.last_taught_config or {}).get("source")):
        return None
    try:
        return embed_source(run, Path(config["folder"]))
    except UotaError as error:
        progress.notice(f"{error}\nGoing on without source images; `uota teach --source` brings them back.")
        return None


def _classes(labels: list[str], folder: Path) -> tuple[list[str], torch.Tensor]:
    """The names, and the index of each label among them."""
    folded = {label: fold(label) for label in dict.fromkeys(labels)}
    names = {key: label for label, key in folded.items()}
    if not 2 <= len(names) <= MOST_CLASSES:
        raise UotaError(
            f"AUAN needs 2 to {MOST_CLASSES:,} source classes and {folder} has {len(names):,}; give another."
        )
    index = {key: position for position, key in enumerate(names)}
    return list(names.values()), torch.tensor([index[folded[label]] for label in labels])
