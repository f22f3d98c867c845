"""Coloured symbols that the demo and the tests draw for themselves."""

import colorsys
import random
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont

from uota_fast.storage import atomic

KNOWN = {"umbrella": "☂", "scissors": "✂", "airplane": "✈", "anchor": "⚓", "heart": "♥"}
OTHERS = {"knight": "♞", "notes": "♫", "telephone": "☎", "snowflake": "❄"}


def draw_symbols(folder: Path, per_symbol: int, size: int = 224) -> None:
    """Draw the images that `folder` lacks, in a subfolder a symbol."""
    font = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    for name, symbol in (KNOWN | OTHERS).items():
        for number in range(per_symbol):
            if (path := folder / name / f"{number:03}.png").exists():
                continue
            rng = random.Random(f"{name} {number}")
            paper, ink = _colour(rng, 0.12, 1.0), _colour(rng, 0.8, 0.55)
            image = Image.new("RGB", (size, size), paper)
            centre = (size * rng.uniform(0.44, 0.56), size * rng.uniform(0.44, 0.56))
            face = ImageFont.truetype(font, size * rng.uniform(0.65, 0.9))
            ImageDraw.Draw(image).text(centre, symbol, ink, face, anchor="mm")
            with atomic(path) as temporary:
                image.rotate(rng.uniform(-20, 20), Image.Resampling.BICUBIC, fillcolor=paper).save(temporary)


def _colour(rng: random.Random, saturation: float, value: float) -> tuple[int, ...]:
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(rng.random(), saturation, value))
