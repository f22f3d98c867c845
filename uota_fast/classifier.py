"""A trained run, ready for new images."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from uota_fast.data.decode import Unreadable, to_rgb
from uota_fast.data.find import find
from uota_fast.data.pixels import Pixels, in_parallel
from uota_fast.data.sources import Images
from uota_fast.errors import UotaError
from uota_fast.model.device import choose_device
from uota_fast.model.embed import Embedded, batch_size, embed_images, embed_pixels, stream_embeddings
from uota_fast.model.tower import Tower
from uota_fast.run import Run

Picture = str | PathLike[str] | Image.Image


class Prediction(NamedTuple):
    label: str  # a class as the user spelled it, or "unknown"
    confidence: float  # in that label
    path: str | None  # None for a PIL image


class Classifier:
    def __init__(self, run: Run, tower: Tower) -> None:
        self.run = run
        self.tower = tower

    @property
    def classes(self) -> list[str]:
        """Those it was trained on, then those it was taught."""
        return list(self.run.labels)

    def predict(self, images: Picture | Iterable[Picture]) -> list[Prediction]:
        """One prediction for each path or PIL image, in order; a folder gives one for each image in it.

        An unreadable file raises, since leaving it out would shift the rest. `stream` skips it instead.
        """
        pictures = self._pictures([images] if isinstance(images, str | PathLike | Image.Image) else images)
        pixels, size = Pixels(Images(Path.cwd(), []), self.tower.clip.resize), batch_size(self.tower)
        decoded = in_parallel(lambda item: item if not isinstance(item, str) else pixels.read(item), pictures, 2 * size)
        predictions = []
        while batch := list(islice(decoded, size)):
            paths = [item if isinstance(item, str) else None for item, _ in batch]
            arrays = []
            for item, array in batch:
                if isinstance(array, Unreadable):
                    raise UotaError(f"{item} cannot be read ({array}); mend it or leave it out.")
                arrays.append(array)
            predictions += self._decide(pixels.images.root, paths, embed_pixels(self.tower, arrays))
        return predictions

    def stream(self, source: str | PathLike[str]) -> Iterator[tuple[list[Prediction], dict[str, str]]]:
        """For a folder, list or shard, a batch at a time: the predictions, and the reason for each skipped path."""
        root, paths = find(Path(source))
        for batch in stream_embeddings(Pixels(Images(root, []), self.tower.clip.resize), paths, self.tower):
            yield self._decide(root, list(batch.paths), batch.embeddings), batch.skipped

    def embed(self, images: Images) -> Embedded:
        """What the run's head takes. The run's own images are not embedded again unless they have changed."""
        stored = {state: row for row, state in enumerate(self.run.states.tolist())}
        states = zip(images.paths, images.states().tolist(), strict=True)
        rows = {path: stored[state] for path, state in states if state in stored}
        if len(rows) == len(images):
            return Embedded(images.paths, self.run.embeddings[list(rows.values())], {})
        new = embed_images(images.subset(path for path in images.paths if path not in rows), self.tower)
        rows |= {path: len(self.run.embeddings) + row for row, path in enumerate(new.paths)}
        paths = [path for path in images.paths if path in rows]
        embeddings = torch.cat([self.run.embeddings, new.embeddings])[[rows[path] for path in paths]]
        return Embedded(paths, embeddings, new.skipped)

    def _pictures(self, images: Iterable[Picture]) -> Iterator[str | np.ndarray]:
        """A PIL image is read here and now, since a generator may close or reuse it."""
        for image in images:
            if isinstance(image, Image.Image):
                yield self.tower.clip.resize(to_rgb(ImageOps.exif_transpose(image)))
            elif not isinstance(image, str | PathLike):
                raise TypeError(f"images must be paths or PIL images, not {type(image).__name__}")
            elif Path(image).is_dir():
                yield from (str(Path(image, path)) for path in find(Path(image))[1])
            else:
                yield os.fspath(image)

    def _decide(self, root: Path, paths: list[str | None], embeddings: Tensor) -> list[Prediction]:
        if not paths:
            return []
        verdict = self.run.decide(embeddings)
        predictions = []
        for path, label, confidence in zip(paths, verdict.label.tolist(), verdict.confidence.tolist(), strict=True):
            answer = self._answer(root / path) if path and self.run.answers else None
            decided = (label, confidence) if answer is None else (answer, 1.0)
            predictions.append(Prediction(self.run.name(decided[0]), decided[1], path))
        return predictions

    def _answer(self, file: Path) -> int | None:
        """The user's own answer, where this is one of the run's images."""
        return self.run.answered(self._answered_files.get(file.resolve(), ""))

    @cached_property
    def _answered_files(self) -> dict[Path, str]:
        return {(self.run.root / path).resolve(): path for path in self.run.answers}


def load(
    run: str | PathLike[str],
    *,
    device: str = "auto",
    precision: str = "auto",
    engine: str = "auto",
    model: str | None = None,
) -> Classifier:
    """Open a run folder. `model` says where the run's CLIP weights are, if they have moved."""
    opened = Run.open(Path(run))
    clip, chosen = opened.clip, choose_device(device)
    if model is not None:
        if Path(model).is_file() and not clip.name.startswith(("local-dir:", "hf-hub:")):
            clip = replace(clip, pretrained=model)
        else:
            clip = replace(clip, name=model, pretrained=None)
    if precision == "auto" and opened.settings.precision == "fp32":
        precision = "fp32"
    tower = Tower(clip, adapters=bool(opened.adapter_weights), device=chosen, engine=engine, precision=precision)
    if tower.adapters is not None:
        tower.adapters.load_state_dict(opened.adapter_weights)
    return Classifier(opened, tower)
