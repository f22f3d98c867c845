"""What the sweep times, and the targets."""

from typing import NamedTuple

import torch

OPS = ["objective", "open_set_loss", "nt_xent", "clip_loss", "classify"]


class Case(NamedTuple):
    device: str
    op: str
    batch: int
    classes: int
    features: int
    dtype: torch.dtype

    def __str__(self):
        classes = "" if self.op in ("nt_xent", "clip_loss") else f"-K{self.classes}"
        return (
            f"{self.device}-{self.op}-B{self.batch}{classes}-D{self.features}-{str(self.dtype).removeprefix('torch.')}"
        )


# The ragged shapes were not used in tuning.
SHAPES = [(32, 10, 768), (256, 100, 768), (252, 507, 123), (1500, 333, 512), (4096, 1000, 768)]
ON_CPU = [Case("cpu", op, *shape, torch.float32) for op in OPS for shape in SHAPES[: -1 if op == "objective" else None]]
ON_CPU += [Case("cpu", "objective", *SHAPES[0], torch.bfloat16)]
ON_GPU = [Case("cuda", op, *shape, torch.bfloat16) for op in OPS for shape in SHAPES]
ON_GPU += [
    Case("cuda", op, *SHAPES[i], dtype) for op in OPS for i in (0, -1) for dtype in (torch.float16, torch.float32)
]
ON_GPU += [
    Case("cuda", op, batch, classes, features, torch.bfloat16)
    for op, batch, classes, features in [
        ("open_set_loss", 8192, 21841, 768),
        ("open_set_loss", 8192, 21888, 768),
        ("open_set_loss", 77, 100_000, 512),
        ("classify", 8192, 21841, 768),
        ("nt_xent", 1024, 1000, 768),
        ("nt_xent", 16384, 1000, 768),
        ("clip_loss", 11111, 1000, 1152),
        ("clip_loss", 32768, 1000, 768),
    ]
]
CASES = ON_GPU + ON_CPU if torch.cuda.is_available() else ON_CPU


def targets(case):
    """The least speed-up over "eager", "compile", "fastest" or "graphs", and the most "MiB"."""
    if case.device == "cpu":
        if case.op == "objective" and case.batch == 32 and case.dtype == torch.float32:
            return {"eager": 4, "compile": 2}
        return {"fastest": 2 if case.batch == 32 else 1}
    if case.dtype != torch.bfloat16:
        return {"eager": 1}
    if case.batch <= 256 and case.classes <= 1000:
        return {"fastest": 3, "graphs": 2} | ({"eager": 8} if case.op == "objective" and case.batch == 32 else {})
    return {
        ("open_set_loss", 4096): {"graphs": 2},
        ("open_set_loss", 8192): {"fastest": 2, "graphs": 2, "MiB": 256},
        ("nt_xent", 16384): {"fastest": 1.6, "graphs": 1.6, "MiB": 512},
        ("clip_loss", 32768): {"fastest": 1.6, "graphs": 1.6, "MiB": 768},
    }.get((case.op, case.batch), {"eager": 1})
