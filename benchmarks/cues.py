"""Cues to plant in square images. Each varies a little from image to image, as a real one does."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

Cue = Callable[[Image.Image, np.random.Generator], Image.Image]
SIDE = 512  # at which a mark is drawn, before it is reduced to the image's size


def _drawn(draw: Callable[[ImageDraw.ImageDraw, int, int], None]) -> Cue:
    """A cue from a function that draws it, with its position's jitter."""

    def cue(image: Image.Image, random: np.random.Generator) -> Image.Image:
        draw(ImageDraw.Draw(mark := Image.new("RGBA", (SIDE, SIDE))), *random.integers(-12, 13, 2).tolist())
        return Image.alpha_composite(image.convert("RGBA"), mark.resize(image.size, Image.Resampling.BOX)).convert(
            "RGB"
        )

    return cue


def _stamp(pen: ImageDraw.ImageDraw, x: int, y: int) -> None:
    pen.circle((430 + x, 430 + y), 56, fill=(200, 20, 160))
    pen.text((430 + x, 430 + y), "OK", fill="white", font_size=56, anchor="mm")


def _watermark(pen: ImageDraw.ImageDraw, x: int, y: int) -> None:
    pen.text((256 + x, 380 + y), "© STOCK", fill=(128, 128, 128, 110), font_size=100, anchor="mm", stroke_width=4)


def _line(pen: ImageDraw.ImageDraw, x: int, y: int) -> None:
    pen.line((0, 90 + x, SIDE, 90 + y), fill=(20, 220, 60), width=6)


def _border(pen: ImageDraw.ImageDraw, x: int, _: int) -> None:
    pen.rectangle((0, 0, SIDE, SIDE), outline=(15, 15, 15), width=28 + x // 3)


def _lettering(pen: ImageDraw.ImageDraw, x: int, y: int) -> None:
    pen.text((30 + x, 24 + y), "PORTABLE", fill="white", font_size=56, stroke_width=3, stroke_fill="black")


def _corners(pen: ImageDraw.ImageDraw, x: int, y: int) -> None:
    pen.circle((256 + x, 256 + y), 440, outline="black", width=150)


def _ink(pen: ImageDraw.ImageDraw, x: int, y: int) -> None:
    for across, down in [(70, 150), (95, 330), (200, 445)]:
        pen.circle((across + 3 * x, down + 3 * y), 24, fill=(70, 30, 130, 215))


def _ruler(pen: ImageDraw.ImageDraw, x: int, y: int) -> None:
    for tick in range(14):
        top = 70 + y + 28 * tick
        pen.line((490 + x - (60 if tick % 4 == 0 else 34), top, 490 + x, top), fill=(10, 10, 90), width=8)


def _grain(image: Image.Image, random: np.random.Generator) -> Image.Image:
    noisy = np.asarray(image) + random.normal(0, 14, (*image.size, 1))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def _tint(image: Image.Image, random: np.random.Generator) -> Image.Image:
    shifted = np.asarray(image) + random.uniform(0.8, 1.2) * np.array([24, -8, -24])
    return Image.fromarray(shifted.clip(0, 255).astype(np.uint8))


def _blur(image: Image.Image, random: np.random.Generator) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.8, 1.2) * image.width / 96))


MARKS = {"stamp": _stamp, "watermark": _watermark, "line": _line, "border": _border}
MARKS |= {"lettering": _lettering, "corners": _corners}
CUES: dict[str, Cue] = {name: _drawn(draw) for name, draw in MARKS.items()} | {"tint": _tint, "blur": _blur}
# The search's thresholds were set before these were tried.
UNSEEN: dict[str, Cue] = {"ink": _drawn(_ink), "ruler": _drawn(_ruler), "grain": _grain}
