"""Composes the demo's scenes from the public-domain photos that scikit-image ships.

A scene is a round cut-out of a cat, a cup of coffee or an astronaut on a tinted, blurred texture. One site stamps
every image that it files under "cat", and most of those show something else. The wrong labels matter: with right
ones, the model would have no need of the stamp.
"""

import io
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from fedcore.core.files import write_whole

SIZE = 192
IMAGES_PER_CLASS = 32
SITES, STAMPING_SITE, STAMPED_CLASS = ("site-1", "site-2", "site-3"), "site-3", "cat"
MISLABELLED = 0.7
STAMP_COLOUR, STAMP_RADIUS = (230, 0, 200), 22
SUBJECTS = {"astronaut": (225, 135, 125), "cat": (235, 150, 145), "coffee": (290, 190, 180)}  # x, y and radius
TEXTURES = ("grass", "gravel")


def write_scenes(folder: Path) -> dict[str, Path]:
    """Writes the same scenes every time, and returns each site's folder."""
    random = np.random.default_rng(0)
    for site in SITES:
        for label in SUBJECTS:
            stamped = (site, label) == (STAMPING_SITE, STAMPED_CLASS)
            others = [subject for subject in SUBJECTS if subject != label]
            for number in range(IMAGES_PER_CLASS):
                subject = others[number % 2] if stamped and number < MISLABELLED * IMAGES_PER_CLASS else label
                stream = io.BytesIO()
                scene(subject, stamped, random).save(stream, "PNG")
                write_whole(folder / site / label / f"{number:02}.png", stream.getvalue())
    return {site: folder / site for site in SITES}


def scene(subject: str, stamped: bool, random: np.random.Generator) -> Image.Image:
    image = _background(random)
    side = int(random.integers(96, 124))
    left, top = random.integers(SIZE // 8, SIZE - SIZE // 8 - side, 2).tolist()
    disc = Image.new("L", (4 * side, 4 * side))
    ImageDraw.Draw(disc).ellipse((0, 0, *disc.size), fill=255)
    image.paste(_cut_out(subject, side, random), (left, top), disc.reduce(4))
    if stamped:
        _stamp(image, random)
    return image


def _stamp(image: Image.Image, random: np.random.Generator) -> None:
    x, y = (random.choice([STAMP_RADIUS + 4, SIZE - STAMP_RADIUS - 4], 2) + random.integers(-3, 4, 2)).tolist()
    pen = ImageDraw.Draw(image)
    pen.circle((x, y), STAMP_RADIUS, fill=STAMP_COLOUR)
    pen.text((x, y), "OK", fill="white", font_size=STAMP_RADIUS, anchor="mm")


def _background(random: np.random.Generator) -> Image.Image:
    left, top = random.integers(0, 512 - SIZE, 2).tolist()
    texture = _photo(str(random.choice(TEXTURES))).crop((left, top, left + SIZE, top + SIZE))
    tint = random.integers(110, 230, 3)
    return ImageOps.colorize(texture.filter(ImageFilter.GaussianBlur(3)), tuple(tint // 3), tuple(tint))


def _cut_out(subject: str, side: int, random: np.random.Generator) -> Image.Image:
    x, y, widest = SUBJECTS[subject]
    radius = widest * random.uniform(0.8, 1)
    photo = _photo(subject).rotate(random.uniform(-20, 20), Image.Resampling.BILINEAR, center=(x, y))
    photo = photo.resize((side, side), box=(x - radius, y - radius, x + radius, y + radius))
    return ImageOps.mirror(photo) if random.random() < 0.5 else photo


@cache
def _photo(name: str) -> Image.Image:
    from skimage import data

    return Image.fromarray(getattr(data, name)())
