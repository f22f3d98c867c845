"""Sentences to unit embeddings, quickly enough for a vocabulary of nouns on a laptop."""

import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uota_fast import progress

if TYPE_CHECKING:
    from uota_fast.data.classes import Concept
    from uota_fast.model.clip import Clip

PAPER_PROMPT = "a photo of a {}"
TREE_TOKENS = 256  # enough rows for fast matrix products, few enough that attention stays cheap
BATCH = 256


def spoken(name: str) -> str:
    """A name as a caption would have it: "back_pack" is "back pack"."""
    return re.sub(r"[_\s]+", " ", name).strip()


def paper_prompts(clip: "Clip", concepts: Sequence["Concept"], device: str | torch.device = "cpu") -> Tensor:
    return embed_texts(clip, [PAPER_PROMPT.format(spoken(concept.name)) for concept in concepts], device)


@torch.no_grad()
def embed_texts(
    clip: "Clip", sentences: Sequence[str], device: str | torch.device = "cpu", label: str | None = None
) -> Tensor:
    """Unit embeddings [n, D] on the CPU. With a `label`, shows progress."""
    embeddings = torch.empty(len(sentences), clip.dim)
    if not sentences:
        return embeddings
    tokens = clip.tokenize(list(sentences))
    model = _text_side(clip.model, torch.device(device))
    encode = _encode_as_trees if _is_causal(model) else _encode_in_batches
    with progress.bar(label, len(sentences), "texts") if label else nullcontext() as bar:
        for rows, features in encode(model, tokens, torch.device(device)):
            embeddings[rows] = F.normalize(features.float(), dim=1).cpu()
            if bar is not None:
                bar.update(len(rows))
    return embeddings


def _text_side(model: nn.Module, device: torch.device) -> Any:
    """The model on `device`, without moving the shared one or copying its image tower."""
    if device.type == "cpu":
        return model
    return deepcopy(model, {id(model.visual): nn.Identity()}).to(device)


def _is_causal(model: Any) -> bool:
    """Whether a sentence's embedding is its last token's, and depends on no later token."""
    return getattr(model, "attn_mask", None) is not None and getattr(model, "text_pool_type", None) == "argmax"


def _encode_in_batches(model: Any, tokens: Tensor, device: torch.device) -> Iterator[tuple[list[int], Tensor]]:
    for rows in torch.arange(len(tokens)).split(BATCH):
        yield rows.tolist(), model.encode_text(tokens[rows].to(device))


@dataclass
class _Tree:
    """Sentences merged on their common beginnings: a node is a token, which attends to the path that leads to it."""

    nodes: dict[tuple[int, ...], int] = field(default_factory=dict)
    rows: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)

    def add(self, row: int, sentence: tuple[int, ...]) -> None:
        for length in range(1, len(sentence) + 1):
            self.nodes.setdefault(sentence[:length], len(self.nodes))
        self.rows.append(row)
        self.ends.append(self.nodes[sentence])

    def mask(self) -> Tensor:
        mask = torch.full((len(self.nodes), len(self.nodes)), -torch.inf).numpy()
        for path, node in self.nodes.items():
            if len(path) > 1:
                mask[node] = mask[self.nodes[path[:-1]]]
            mask[node, node] = 0
        return torch.from_numpy(mask)


def _trees(tokens: Tensor) -> Iterator[_Tree]:
    sentences = [tuple(row[: end + 1].tolist()) for row, end in zip(tokens, tokens.argmax(1).tolist(), strict=True)]
    tree = _Tree()
    for row in sorted(range(len(sentences)), key=sentences.__getitem__):
        if len(tree.nodes) >= TREE_TOKENS:
            yield tree
            tree = _Tree()
        tree.add(row, sentences[row])
    yield tree


def _encode_as_trees(model: Any, tokens: Tensor, device: torch.device) -> Iterator[tuple[list[int], Tensor]]:
    """The causal tower's own result, at about 3 tokens a noun in place of 77."""
    for tree in _trees(tokens):
        token = torch.tensor([path[-1] for path in tree.nodes], device=device)
        position = torch.tensor([len(path) - 1 for path in tree.nodes], device=device)
        hidden = model.token_embedding(token) + model.positional_embedding[position]
        hidden = model.transformer(hidden[None], attn_mask=tree.mask().to(device))[0]
        pooled, projection = model.ln_final(hidden[tree.ends]), model.text_projection
        if projection is not None:
            pooled = projection(pooled) if isinstance(projection, nn.Module) else pooled @ projection
        yield tree.rows, pooled
