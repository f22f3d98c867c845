"""From any ordinary image file to upright RGB pixels."""

import io
import re
import threading
from contextlib import nullcontext
from dataclasses import dataclass
from typing import IO

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

pillow_heif.register_heif_opener()

FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "PPM", "JPEG2000")
IMAGE_NAME = re.compile(r"\.(jpe?g|jfif|png|webp|tiff?|bmp|gif|avif|hei[cf]|p[pgb]m|jp2)$", re.IGNORECASE)
MAX_PIXELS = 2**28  # a 200-megapixel phone photo fits
_LARGE_PIXELS = 2**26
_large_image = threading.Lock()  # one at a time, so that memory does not grow with the number of cores

if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


class Unreadable(Exception):
    """A file that gives no picture. The message is the reason."""


@dataclass(frozen=True)
class Resize:
    """How a model wants its square input made, in open_clip's terms."""

    size: int
    mode: str = "shortest"  # crop the centre; or "squash"; or "longest", which pads
    interpolation: str = "bicubic"

    def __call__(self, image: Image.Image) -> np.ndarray:
        square, resample = (self.size, self.size), Image.Resampling[self.interpolation.upper()]
        if self.mode == "longest":
            return np.asarray(ImageOps.pad(image, square, resample))
        box = self._centre(*image.size) if self.mode == "shortest" else None
        return np.asarray(image.resize(square, resample, box))

    def _centre(self, width: int, height: int) -> tuple[float, float, float, float]:
        """The source region that torchvision's Resize and CenterCrop keep, so that only it is resampled."""
        spans = []
        for side in (width, height):
            scaled = self.size * side // min(width, height)
            start = round((scaled - self.size) / 2)
            spans.append((start * side / scaled, min(side, (start + self.size) * side / scaled)))
        (left, right), (top, bottom) = spans
        return left, top, right, bottom


def is_image(file: IO[bytes]) -> bool:
    try:
        Image.open(file, formats=FORMATS)
    except Exception:
        return False
    return True


def decode(file: IO[bytes], size: int | None = None) -> Image.Image:
    """The picture in `file`. Given the `size` that it will be reduced to, a JPEG is decoded at less than full size."""
    too_large = Unreadable(f"more than {MAX_PIXELS:,} pixels")
    try:
        image = Image.open(file, formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        if size:
            image.draft(None, (2 * size, 2 * size))  # twice, so that the model's own filter still does the last step
        with _large_image if image.width * image.height > _LARGE_PIXELS else nullcontext():
            ImageOps.exif_transpose(image, in_place=True)
            return to_rgb(image)
    except Unreadable:
        raise
    except Image.DecompressionBombError as error:
        raise too_large from error
    except UnidentifiedImageError as error:
        raise Unreadable("not an image, or its header is damaged") from error
    except Exception as error:  # Pillow's plugins raise many kinds
        raise Unreadable(f"truncated or damaged ({str(error).strip()})") from error


def to_rgb(image: Image.Image) -> Image.Image:
    """8-bit RGB, with what is transparent shown on white."""
    image.load()
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile", b""))[16:20] == b"CMYK":
        converted = ImageCms.profileToProfile(image, io.BytesIO(profile), _SRGB, outputMode="RGB")
        image = converted or image
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


_SRGB = ImageCms.createProfile("sRGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip at 255. The white level is the lowest usual one that holds every value."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0).clip(0)
    peak = float(values.max())
    white = next((level for level in (1, 255, 4095, 65535) if peak <= level), peak)
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))
