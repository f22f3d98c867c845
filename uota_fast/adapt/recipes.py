"""The two recipes, each with either adapter: from frozen embeddings to a trained head."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from uota_fast import progress, ranks
from uota_fast.adapt.anchored import Texts, discover, fit_head
from uota_fast.adapt.backend_check import checked_backend
from uota_fast.adapt.blocks import AugmentedViews, train_blocks
from uota_fast.adapt.checkpoint import Checkpoint, History
from uota_fast.adapt.loop import optimise
from uota_fast.adapt.objective import CleanViews, Objective, Sampler
from uota_fast.adapt.sample import Sample, take_sample
from uota_fast.data.pixels import Pixels
from uota_fast.model.embed import embed_images
from uota_fast.model.head import CLIP_SCALE, HeadAdapter, ThresholdHead
from uota_fast.model.tower import Tower
from uota_fast.ops import UOTALoss
from uota_fast.settings import Settings

_MOST_COUNTED = 2**17  # images that the class counts start from; a million would not fit a small GPU


class Adapted(NamedTuple):
    head: nn.Module
    embeddings: Tensor  # what the head takes
    history: History


@dataclass
class Job:
    """One run's inputs. Every rank calls `run`; all but the first leave, with None, once the images are embedded."""

    settings: Settings
    tower: Tower  # with adapters, where the settings ask for them
    pixels: Pixels  # the readable images
    frozen: Tensor  # their embeddings
    texts: Texts
    prompts: Tensor  # the paper's, one a class
    given: Tensor  # an anchor for each image; free unless an experiment knows better
    checkpoint: Checkpoint
    embedding_cache: Path
    lost: dict[str, str] = field(default_factory=dict)  # images that became unreadable during training, and why

    @cached_property
    def sample(self) -> Sample:
        return take_sample(self.frozen, self.texts, self.settings.seed)

    def run(self) -> Adapted | None:
        if self.tower.device.type == "cuda":
            backend = checked_backend(
                self.settings.backend, self.tower.device, self.settings.batch_size or 64, self.prompts
            )
            self.settings = replace(self.settings, backend=backend)
        return self._paper() if self.settings.recipe == "paper" else self._anchored()

    def _anchored(self) -> Adapted | None:
        settings, embeddings, history = self.settings, self.frozen, History()
        progress.notice("Finding anchors")
        found = ranks.from_first(lambda: discover(self.sample, self.texts)).overridden(self.given, len(self.prompts))
        if settings.adapter == "blocks":
            embeddings, history = self._train_blocks(
                self._objective(AugmentedViews(self.tower), found.columns), found.anchors
            )
        if not ranks.leave():
            return None
        head, head_history = fit_head(
            embeddings,
            self.texts,
            found,
            seed=settings.seed,
            backend=settings.backend,
            device=self.tower.device,
            **self._loss_options,
            **(self._schedule if settings.adapter == "head" else {}),
        )
        return Adapted(head, embeddings, history or head_history)

    def _paper(self) -> Adapted | None:
        head = ThresholdHead(len(self.prompts), self.prompts.shape[1], adapter=self.settings.adapter == "head")
        head.text.copy_(self.prompts)
        if isinstance(head.adapter, HeadAdapter):
            if not ranks.leave():
                return None
            head.adapter.mean.copy_(self.frozen.mean(0, dtype=torch.float32))
            objective = self._objective(CleanViews(head.adapter), self.prompts)
            embeddings, history = self.frozen, self._train_head(objective)
        else:
            objective = self._objective(AugmentedViews(self.tower), self.prompts)
            embeddings, history = self._train_blocks(objective, self.given)
            if not ranks.leave():
                return None
        head.scale.copy_(torch.as_tensor(objective.temperatures()[0]).detach())
        return Adapted(head, embeddings, history)

    def _objective(self, views: nn.Module, text: Tensor) -> Objective:
        settings, device = self.settings, self.tower.device
        criterion = UOTALoss(len(text), len(self.frozen), backend=settings.backend, **self._loss_options)
        objective = Objective(views, criterion, text, learn_temperatures=settings.recipe == "paper").to(device)
        counted = self.frozen[:: 1 + len(self.frozen) // _MOST_COUNTED]
        criterion.start(counted[ranks.index() :: ranks.count()].to(device).float(), objective.text, CLIP_SCALE)
        return objective

    def _train_head(self, objective: Objective) -> History:
        schedule = self._schedule
        sampler = Sampler(len(self.frozen), schedule.pop("batch_size"), self.settings.seed)

        def batch_at(step: int) -> tuple[Tensor, Tensor]:
            rows = sampler.rows(step)
            return self.given[rows], self.frozen[rows]

        return optimise(objective, batch_at, **schedule, label="Training the head", checkpoint=self.checkpoint)

    def _train_blocks(self, objective: Objective, anchors: Tensor) -> tuple[Tensor, History]:
        if self.settings.steps == 0:
            return self.frozen, {}
        history = train_blocks(
            objective,
            self.tower,
            self.pixels,
            anchors,
            **self._schedule,
            seed=self.settings.seed,
            checkpoint=self.checkpoint,
        )
        adapted = embed_images(
            self.pixels.images,
            self.tower,
            label="Embedding with the adapters",
            cache_file=self.embedding_cache,
            pixel_cache=self.pixels.cache,
        )
        self.lost = adapted.skipped
        if not self.lost:
            return adapted.embeddings, history
        readable = torch.tensor([path not in self.lost for path in self.pixels.images.paths])
        return self.frozen.index_put((readable,), adapted.embeddings), history

    @property
    def _schedule(self) -> dict[str, Any]:
        return {name: getattr(self.settings, name) for name in ("steps", "batch_size", "learning_rate")}

    @property
    def _loss_options(self) -> dict[str, Any]:
        return {name: getattr(self.settings, name) for name in ("delta_out", "omega", "terms")}
