import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFilter
from torchvision.transforms import CenterCrop, InterpolationMode
from torchvision.transforms import Resize as TorchResize

from uota_fast.data.decode import Resize, Unreadable, decode

LOSSY = 8  # grey levels of mean error: a palette costs 6, a wrong rotation or range over 40


def photo(width=96, height=64):
    noise = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    return Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC).filter(ImageFilter.BLUR)


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return io.BytesIO(file.getvalue())


def distance(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF"])
def test_every_format_gives_the_photo(format):
    assert distance(decode(saved(photo(), format, quality=95)), photo()) < LOSSY


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize(("orientation", "stored"), [(3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270")])
def test_exif_rotation_is_applied_once(format, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(photo().transpose(Image.Transpose[stored]), format, exif=exif.tobytes(), quality=95)
    assert distance(decode(file), photo()) < LOSSY


@pytest.mark.parametrize(("mode", "format"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("RGBA", "PNG")])
def test_colour_modes(mode, format):
    image = photo().convert(mode)
    assert distance(decode(saved(image, format, **{"quality": 95} if format == "JPEG" else {})), photo()) < LOSSY


def test_a_palette_gives_its_own_colours():
    image = photo().quantize()
    colours = np.reshape(image.getpalette(), (-1, 3))[np.asarray(image)]
    assert np.array_equal(decode(saved(image, "PNG")), colours)


@pytest.mark.parametrize(
    ("dtype", "white", "format"),
    [("u1", 255, "PNG"), ("<u2", 65535, "PNG"), (">u2", 65535, "TIFF"), ("<u2", 4095, "TIFF"), ("f4", 1, "TIFF")],
)
def test_grey_of_any_depth(dtype, white, format):
    grey = photo().convert("L")
    deep = Image.fromarray((np.asarray(grey) * (white / 255)).astype(dtype))
    assert distance(decode(saved(deep, format)), grey.convert("RGB")) < 1


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_shows_white_not_the_colour_beneath(mode):
    options = {"transparency": 0} if mode == "P" else {}
    assert decode(saved(Image.new(mode, (4, 4)), "PNG", **options)).getpixel((0, 0)) == (255, 255, 255)


def test_damaged_exif_does_not_cost_the_picture():
    assert distance(decode(saved(photo(), "JPEG", exif=b"Exif\0\0MM\0*garbage", quality=95)), photo()) < LOSSY


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF"])
def test_a_truncated_file_is_unreadable(format):
    data = saved(photo(300, 200), format).getvalue()
    for length in (10, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(Unreadable):
            decode(io.BytesIO(data[:length]), 32)


@pytest.mark.parametrize("side", [17_000, 100_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_too_many_pixels_are_refused_from_the_header(side):
    data = bytearray(saved(photo(), "PNG").getvalue())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(Unreadable, match="pixels"):
        decode(io.BytesIO(data))


def test_a_large_jpeg_is_decoded_small_and_looks_the_same():
    file = saved(photo(1600, 1200), "JPEG", quality=95)
    reduced = decode(file, 64)
    assert reduced.size == (200, 150)
    assert distance(Resize(64)(reduced), Resize(64)(photo(1600, 1200))) < 2


def test_resizing_matches_torchvision():
    rng = random.Random(0)
    for _ in range(40):
        image = photo(rng.randint(1, 200), rng.randint(1, 200))
        expected = CenterCrop(32)(TorchResize(32, InterpolationMode.BICUBIC)(image))
        assert np.abs(Resize(32)(image).astype(int) - np.asarray(expected)).max() <= 2  # two rounded passes
