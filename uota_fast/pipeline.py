"""Training from start to finish: images and settings in, a run folder out."""

import hashlib
import platform
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from uota_fast import __version__, progress, ranks
from uota_fast.adapt.anchored import describe, name_images
from uota_fast.adapt.checkpoint import Checkpoint
from uota_fast.adapt.recipes import Job
from uota_fast.data.pixel_cache import DEFAULT_CAP_GIB, PixelCache
from uota_fast.data.pixels import Pixels
from uota_fast.data.sources import Images, none_readable
from uota_fast.errors import UotaError
from uota_fast.model.clip import Clip, load_clip
from uota_fast.model.device import choose_device
from uota_fast.model.embed import embed_images
from uota_fast.model.head import CLIP_SCALE
from uota_fast.model.text import paper_prompts
from uota_fast.model.tower import Tower
from uota_fast.ops import ANCHOR_FREE, classify
from uota_fast.run import Run, Trained, Workspace
from uota_fast.settings import Settings


def train(
    images: Images,
    settings: Settings,
    out: Path,
    *,
    given: Mapping[str, int] | None = None,
    overwrite: bool = False,
    finish: Callable[[Run], object] = Run.write_predictions,
    cache_gib: float = DEFAULT_CAP_GIB,
    checkpoint_seconds: float = Checkpoint.seconds,
) -> Run | None:
    """Train, or resume, or return the run that `out` already holds for the same job. None on a later rank.

    `given` fixes the anchors of some images. `finish` writes what is derived from the stored run.
    """
    workspace = Workspace(out)
    device = choose_device(settings.device)
    _check_backend(settings.backend, device)
    settings = settings.with_defaults(on_gpu=device.type != "cpu")
    clip = load_clip(str(settings.model), settings.pretrained)
    settings = replace(settings, model=clip.name, pretrained=clip.pretrained)
    ranks.join(device)
    with ExitStack() as stack, torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed)
        tower = _tower(clip, settings, device, adapters=settings.adapter == "blocks")
        states = ranks.from_first(images.states)
        job = hashlib.sha256(ascii((settings, clip.key, given)).encode() + states.tobytes()).hexdigest()[:16]
        if ranks.from_first(lambda: _claim(workspace, job, overwrite, stack)):
            cache = None
            if settings.adapter == "blocks" and cache_gib:
                cache = stack.enter_context(closing(PixelCache(images, clip.resize, int(cache_gib * 2**30))))
            pixels = Pixels(images, clip.resize, cache)
            trained = _adapt(settings, tower, pixels, states, given or {}, workspace, checkpoint_seconds)
            if trained is None:
                return None
            Run.write(workspace.folder, job, trained)
        elif not ranks.leave():
            return None
        run = Run.open(out)
        if workspace.started_job() == job:
            finish(run)
            workspace.clear()
        else:
            progress.notice(f"{out} already holds this run, and is unchanged.")
        return run


def _check_backend(backend: str, device: torch.device) -> None:
    if backend == "auto":
        return
    probe = torch.ones(1, 8, device=device)
    try:
        classify(probe, probe, 1.0, backend=backend)
    except (RuntimeError, ValueError) as error:
        raise UotaError(f"{str(error).rstrip('.')}; use --backend auto.") from error


def _tower(clip: Clip, settings: Settings, device: torch.device, adapters: bool) -> Tower:
    return Tower(clip, adapters=adapters, device=device, engine=settings.engine, precision=settings.precision)


def _claim(workspace: Workspace, job: str, overwrite: bool, held: ExitStack) -> bool:
    """Lock the folder for this job, and say whether there is training left to do."""
    out = workspace.folder
    if out.exists() and not out.is_dir():
        raise UotaError(f"{out} is a file; give --out a folder.")
    if not overwrite and (foreign := workspace.foreign_files()):
        raise UotaError(f"{out} already has a {foreign[0]}; choose another --out, or pass --overwrite to replace it.")
    out.mkdir(parents=True, exist_ok=True)
    held.enter_context(workspace.lock())
    stored, started = workspace.stored_job(), workspace.started_job()
    if stored == job and not overwrite:
        return False
    if started == job:
        progress.notice(f"Resuming the unfinished run in {out}")
        return True
    if not overwrite and (stored is not None or workspace.checkpoint.exists()):
        raise UotaError(
            f"{out} holds {'a' if stored is not None else 'an unfinished'} run with other settings or images; "
            "choose another --out, or pass --overwrite to replace it."
        )
    workspace.start(job)
    return True


def _adapt(
    settings: Settings,
    tower: Tower,
    pixels: Pixels,
    states: np.ndarray,
    given: Mapping[str, int],
    workspace: Workspace,
    checkpoint_seconds: float,
) -> Trained | None:
    clip, device, images = tower.clip, tower.device, pixels.images
    environment = _environment(tower)
    prompts = paper_prompts(clip, settings.classes, device)
    frozen_tower = tower if tower.adapters is None else _tower(clip, settings, device, adapters=False)
    paths, frozen, skipped = embed_images(images, frozen_tower, pixel_cache=pixels.cache)
    del frozen_tower
    if not paths:
        raise none_readable(skipped)
    texts = ranks.from_first(lambda: describe(clip, settings.classes, settings.reject, device))
    readable = replace(pixels, images=images.subset(paths))
    anchors = torch.tensor([given.get(path, ANCHOR_FREE) for path in paths])
    checkpoint = Checkpoint(workspace.checkpoint, checkpoint_seconds)
    job = Job(settings, tower, readable, frozen, texts, prompts, anchors, checkpoint, workspace.embedding_cache)
    if (adapted := job.run()) is None:
        return None
    embeddings, seems = adapted.embeddings, name_images(job.sample, texts)
    if job.lost:
        rows = [row for row, path in enumerate(paths) if path not in job.lost]
        paths, seems = [paths[row] for row in rows], [seems[row] for row in rows]
        frozen, embeddings = frozen[rows], embeddings[rows]
        skipped |= job.lost
    return Trained(
        settings=settings,
        clip=clip,
        environment=environment,
        head=adapted.head,
        adapters=tower.adapters,
        images=images.subset(paths),
        embeddings=embeddings,
        states=torch.from_numpy(states[[path not in skipped for path in images.paths]]),
        before=torch.cat([classify(chunk.float(), prompts, CLIP_SCALE)[1] for chunk in frozen.split(65536)]),
        seems=seems,
        history=adapted.history,
        skipped=skipped,
    )


def _environment(tower: Tower) -> dict[str, Any]:
    device = tower.device
    libraries = {name: version(name) for name in ("torch", "open_clip_torch", "timm", "pillow", "onnxruntime")}
    return {
        "device": device.type,
        "processor": torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine(),
        "threads": torch.get_num_threads(),
        "ranks": ranks.count(),
        "engine": tower.engine,
        "precision": tower.precision,
        "versions": {"uota_fast": __version__, "python": platform.python_version(), **libraries},
    }
