"""Tile sizes of the fused kernels. All fit the 99 KiB of shared memory that every GPU since Ampere offers.

They are fixed, so that nothing is tuned while a user waits; bench/model/kernels.py times the alternatives.
"""

from typing import NamedTuple

import triton


def architecture() -> int:
    """Such as 80 for an A100 and 90 for an H100."""
    return int(triton.runtime.driver.active.get_current_target().arch)


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    registers: int | None = None  # a cap, where it lets one more program share a Hopper multiprocessor

    @property
    def launch(self) -> dict[str, int | None]:
        registers = self.registers if architecture() == 90 else None
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": registers}


TILES = {
    # Two of these fit a Hopper multiprocessor, so that one's epilogue overlaps the other's products.
    "mlp": Tile(128, 128, 8, 3, 128),
    "attention": Tile(64, 64, 4, 2),
    "attention_backward": Tile(64, 64, 4, 2),
    "adapter": Tile(64, 64, 4, 3),
    "adapter_weights": Tile(64, 64, 4, 2),
}
