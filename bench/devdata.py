"""The development collections, embedded once for each model."""

import json
import os
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from uota_fast.storage import atomic, cache_dir


def tasks(data: Path) -> dict[str, dict]:
    """Each task's `folder`, `known` classes and `unknown` classes."""
    return json.loads((Path(data) / "tasks.json").read_text())


def embedded(data: Path, folder: str, model: str) -> tuple[list[str], list[str], Tensor]:
    """The paths, labels and embeddings of one collection. $UOTA_BENCH_EMBEDDINGS says where they are kept."""
    store = Path(os.environ.get("UOTA_BENCH_EMBEDDINGS") or cache_dir() / "bench")
    file = store / model / f"{Path(folder).name}.safetensors"
    if not file.exists():
        from uota_fast.active.backbone import frozen_tower
        from uota_fast.data.sources import open_images
        from uota_fast.model.embed import embed_images

        tower = frozen_tower(model)
        paths, embeddings, _ = embed_images(open_images(Path(data) / folder), tower)
        with atomic(file) as temporary:
            save_file({"embeddings": embeddings.float()}, temporary, {"paths": json.dumps(paths)})
    with safe_open(file, "pt") as opened:
        paths = json.loads(opened.metadata()["paths"])
        return paths, [path.partition("/")[0] for path in paths], opened.get_tensor("embeddings")


def unseen_nouns(images: Tensor, nouns: Tensor) -> list[int]:
    """The rows of `nouns` that are among no image's best three, to serve as classes with no images."""
    seen = set((images.float() @ nouns.T).topk(3).indices.flatten().tolist())
    return [row for row in range(len(nouns)) if row not in seen]
