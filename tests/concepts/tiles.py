"""Pictures of four coloured tiles, and plugins that see just those, so that every concept is known beforehand."""

import os

import numpy as np
from PIL import Image

from fedcore.core.files import file_digest
from fedcore.data.splits import split_of

PLUGINS = {"segmenter": "plugin:tiles", "models": {"embedder": "plugin:colour"}, "named": 0}
COLOURS = {
    "red": (230, 20, 20),
    "green": (20, 230, 20),
    "blue": (20, 20, 230),
    "yellow": (230, 230, 20),
    "cyan": (20, 230, 230),
    "magenta": (230, 20, 230),
    "white": (230, 230, 230),
    "black": (20, 20, 20),
}
ENTRY_POINTS = f"""
[fedcore.segmenters]
tiles = {__name__}:tiles
[fedcore.embedders]
colour = {__name__}:colour
pixels = {__name__}:pixels
broken = builtins:len
[fedcore.filters]
reddish = {__name__}:reddish
"""


def tiles(image):
    rows, columns = np.indices(image.shape[:2])
    return 2 * (2 * rows // len(image)) + 2 * columns // image.shape[1] == np.arange(4)[:, None, None]


def colour(views):
    return [view.mean(axis=(0, 1)) - 127.25 for view in views]


def pixels(views):
    """An embedder with so many features that a site's segments are linearly independent, if they have some grain."""
    return [np.asarray(Image.fromarray(view).resize((16, 16))).ravel() - 127.25 for view in views]


def reddish(views, label):
    return [view[..., 0].mean() / 255 for view in views]


def install(folder):
    (about := folder / "tiles-1.0.dist-info").mkdir(parents=True)
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: tiles\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text(ENTRY_POINTS)
    return folder


def write_tiles(folder, palettes, count, seed):
    """Writes `count` pictures for each class. `palettes` has the colours from which each class's tiles are drawn."""
    random = np.random.default_rng(seed)
    for name, palette in palettes.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            four = np.array([COLOURS[one] for one in random.choice(palette, 4)]) + random.normal(0, 10, (4, 3))
            pixels = four.reshape(2, 2, 3).repeat(16, axis=0).repeat(16, axis=1).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{seed}-{number}.png")
    return folder


def into_splits(folder):
    """Moves class folders into split folders, so that an image has its split alone or pooled with other sites'."""
    for path in sorted(folder.glob("[!_]*/*.png")):
        place = folder / split_of(file_digest(path)) / path.parent.name
        place.mkdir(parents=True, exist_ok=True)
        os.renames(path, place / path.name)
    return folder


def write_patients(folder, palettes, patients, seed):
    """A table of grainy tiles, two images for each patient. `patients` has their number in each split of a class."""
    random, rows = np.random.default_rng(seed), ["file,label,split,patient"]
    folder.mkdir(parents=True)
    for name, palette in palettes.items():
        for split, count in patients.items():
            for patient, visit in np.ndindex(count, 2):
                four = np.array([COLOURS[one] for one in random.choice(palette, 4)]).reshape(2, 2, 3)
                grainy = random.normal(four.repeat(16, axis=0).repeat(16, axis=1), 40).clip(0, 255)
                Image.fromarray(grainy.astype(np.uint8)).save(
                    folder / (file := f"{name}-{split}-{patient}-{visit}.png")
                )
                rows.append(f"{file},{name},{split},{name}-{split}-{patient}")
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder / "labels.csv"


def colours_of(dictionary):
    """The colour nearest to each concept's centroid, by the concept's id."""
    nearest = (dictionary.centres.centroids @ (np.array(list(COLOURS.values())) - 127.25).T).argmax(axis=1)
    return {concept: list(COLOURS)[index] for concept, index in zip(dictionary.ids, nearest, strict=True)}
