"""Everything that decides what training gives. A run records it."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from uota_fast.data.classes import Concept, check_classes
from uota_fast.errors import UotaError

TERMS = ("in", "out", "contrast")
# Steps, batch size and learning rate.
SCHEDULES = {
    ("anchored", "blocks"): (400, 32, 1e-4),
    ("anchored", "head"): (400, 64, 1e-3),
    ("paper", "blocks"): (5000, 32, 1e-5),
    ("paper", "head"): (5000, 32, 1e-5),
}


@dataclass(frozen=True)
class Settings:
    """None stands for the default of the recipe and the device."""

    classes: tuple[Concept, ...]
    reject: tuple[Concept, ...] = ()
    model: str | None = None
    pretrained: str | None = None
    recipe: str = "anchored"
    adapter: str | None = None
    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    delta_out: float = 0.5
    omega: float = 1.0
    terms: tuple[str, ...] = TERMS
    seed: int = 0
    device: str = "auto"
    precision: str = "auto"
    engine: str = "auto"
    backend: str = "auto"

    def __post_init__(self) -> None:
        for name in ("classes", "reject"):
            concepts = tuple(Concept(concept[0], tuple(concept[1])) for concept in getattr(self, name))
            object.__setattr__(self, name, concepts)
        object.__setattr__(self, "terms", tuple(self.terms))
        check_classes(self.classes)
        check_classes(self.classes + self.reject)
        if self.reject and self.recipe == "paper":
            raise UotaError("The paper's recipe has no use for --reject; leave out one of the two.")

    def with_defaults(self, on_gpu: bool) -> "Settings":
        adapter = self.adapter or ("blocks" if on_gpu or self.recipe == "paper" else "head")
        steps, batch_size, learning_rate = SCHEDULES[self.recipe, adapter]
        return replace(
            self,
            model=self.model or ("ViT-L-14" if on_gpu else "ViT-B-32"),
            adapter=adapter,
            steps=steps if self.steps is None else self.steps,
            batch_size=self.batch_size or batch_size,
            learning_rate=self.learning_rate or learning_rate,
        )

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)
