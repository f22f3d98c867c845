"""Time and peak memory of `uota predict` as the folder grows.

A tiny random model and small files leave only the cost of finding, decoding, deciding and writing.

python -m bench.streaming [10000 100000 1000000]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from uota_fast.data.drawn import KNOWN, draw_symbols

TINY = {
    "embed_dim": 32,
    "vision_cfg": {"image_size": 32, "patch_size": 16, "width": 64, "layers": 1},
    "text_cfg": {"width": 32, "heads": 1, "layers": 1},
}
SAVE_MODEL = (
    "import json, sys, open_clip, safetensors.torch as files;"
    "files.save_file(open_clip.CLIP(**json.loads(sys.argv[1])).state_dict(), sys.argv[2])"
)
PER_FOLDER = 1000


def timed(*arguments: object) -> tuple[float, float]:
    """Seconds and peak MiB of one command."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "uota_fast", *map(str, arguments), "--quiet"]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"uota {arguments[0]} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main(sizes: list[int], scratch: Path) -> None:
    os.environ["UOTA_CACHE"] = str(scratch / "cache")
    model, drawn, images = scratch / "model", scratch / "drawn", scratch / "images"
    model.mkdir()
    (model / "open_clip_config.json").write_text(json.dumps({"model_cfg": TINY}))
    # In a child, because a child's peak memory starts from its parent's.
    subprocess.run([sys.executable, "-c", SAVE_MODEL, json.dumps(TINY), model / "model.safetensors"], check=True)
    draw_symbols(drawn, 20, size=32)
    originals = sorted(drawn.glob("*/*.png"))
    timed("train", drawn, "--classes", ",".join(KNOWN), "--model", model, "--out", scratch / "run")
    made = 0
    for size in sorted(sizes):
        for number in range(made, size):
            (folder := images / str(number // PER_FOLDER)).mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.png").hardlink_to(originals[number % len(originals)])
        made = size
        seconds, mebibytes = timed("predict", scratch / "run", images, "--out", scratch / "predictions.csv")
        print(f"{size:>9,} images {seconds:7.1f} s {mebibytes:6.0f} MiB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main([int(size) for size in sys.argv[1:]] or [10_000, 100_000, 1_000_000], Path(folder))
