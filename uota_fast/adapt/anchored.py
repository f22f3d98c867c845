"""The default recipe on embeddings: find anchors, then train the head on them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from uota_fast.adapt.loop import History, optimise
from uota_fast.adapt.objective import CleanViews, Objective, Sampler
from uota_fast.data.classes import Concept
from uota_fast.model.anchored_head import AnchoredHead
from uota_fast.model.clip import Clip
from uota_fast.model.text import PAPER_PROMPT, embed_texts, paper_prompts
from uota_fast.ops import ANCHOR_FREE, UOTALoss
from uota_fast.storage import atomic, cache_dir


class Texts(NamedTuple):
    classes: Tensor
    nouns: Tensor
    words: list[str]


class Discovery(NamedTuple):
    anchors: Tensor
    columns: Tensor


def describe(
    clip: Clip, classes: Sequence[Concept], reject: Sequence[Concept], device: str | torch.device = "cpu"
) -> Texts:
    from timm.data import ImageNetInfo

    words = sorted({name.split(",")[0] for name in ImageNetInfo("imagenet-12k").label_descriptions()})
    file = cache_dir() / "nouns" / f"{clip.key}-12k.safetensors"
    if not file.exists():
        nouns = embed_texts(clip, [PAPER_PROMPT.format(word) for word in words], device, "Embedding nouns")
        with atomic(file) as temporary:
            save_file({"nouns": nouns.half()}, temporary)
    nouns = torch.cat([load_file(file)["nouns"].float(), paper_prompts(clip, reject, device)])
    return Texts(paper_prompts(clip, classes, device), nouns, words + [concept.name for concept in reject])


def discover(embeddings: Tensor, texts: Texts, *, seed: int) -> Discovery:
    rows = torch.randperm(len(embeddings), generator=torch.Generator().manual_seed(seed))[:4096]
    images = embeddings[rows].float()
    best, noun = (images @ texts.nouns.T).max(1)
    peak, label = (images @ texts.classes.T).max(1)
    rivals, rival = noun.unique(return_inverse=True)
    anchors = torch.full((len(embeddings),), ANCHOR_FREE)
    anchors[rows] = torch.where(best - peak > 0.035, len(texts.classes) + rival, label)
    return Discovery(anchors, torch.cat([texts.classes, texts.nouns[rivals]]))


def fit_head(
    embeddings: Tensor,
    texts: Texts,
    discovery: Discovery,
    *,
    seed: int,
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    omega: float = 1.0,
    delta_out: float = 0.5,
    terms: Iterable[str] = ("in", "out", "contrast"),
    backend: str = "auto",
    device: str | torch.device = "cpu",
) -> tuple[AnchoredHead, History]:
    columns, classes = discovery.columns, len(texts.classes)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        head = AnchoredHead(classes, len(columns) - classes, columns.shape[1])
    head.columns.copy_(columns)
    head.adapter.mean.copy_(embeddings.mean(0, dtype=torch.float32))
    criterion = UOTALoss(
        len(columns), len(embeddings), delta_out=delta_out, omega=omega, beta=0.9, terms=terms, backend=backend
    )
    sampler = Sampler(len(embeddings), batch_size or 64, seed)

    def batch_at(step: int) -> tuple[Tensor, Tensor]:
        rows = sampler.rows(step)
        return discovery.anchors[rows], embeddings[rows]

    objective = Objective(CleanViews(head.adapter), criterion, columns).to(device)
    history = optimise(
        objective,
        batch_at,
        steps=400 if steps is None else steps,
        learning_rate=learning_rate or 1e-3,
        label="Training the head",
    )
    return head.cpu().eval(), history


def name_images(embeddings: Tensor, texts: Texts) -> list[str]:
    return [
        texts.words[i] for chunk in embeddings.split(4096) for i in (chunk.float() @ texts.nouns.T).argmax(1).tolist()
    ]
