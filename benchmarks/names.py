"""Are the names that concepts get on fundus, skin and chest images true? It draws the galleries, for someone to judge.

The vocabularies' bounds were set on every second file, and this takes the others. A sheet has a row for each concept:
its name or else its description, and its most typical segments.
"""

import csv
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from benchmarks.data import real_data
from benchmarks.runs import experiment_of, run

FOLDER, SITES, FILES = Path("build/names"), 2, 400
SKIPPED = {"ham10000": 200, "fundus": 0, "chest": 0}  # images of each class that the bounds were also tuned on
SHOWN, SIDE, CAPTION, ROWS = 7, 64, 130, 16  # pictures; pixels; rows in a column of the sheet
CONCEPTS = {"patches": {}, "sam2": {"imagesPerClass": 15}}  # SAM2 takes ten times as long


def measure() -> Iterator[dict[str, Any]]:
    for segmenter, sample in CONCEPTS.items():
        for name in SKIPPED:
            concepts = {"segmenter": segmenter, "testImagesPerClass": 0, **sample}
            model = {"name": "small_cnn", "imageSize": 32}  # the names do not depend on it
            experiment = experiment_of(model=model, train={"rounds": 1}, concepts=concepts)
            folder = FOLDER / f"{name}-{segmenter}"
            found = run(folder, experiment, "--data", _two_classes(name), "--sites", SITES)["concepts"]
            _sheet(folder, found).save(folder.with_suffix(".png"))
            names = [one["name"] for one in found if one["name"]]
            figures = {"ours": len(names), "peer": len(found), "ratio": len(names) / len(found)}
            yield {"name": f"names/{folder.name}", **figures, "unit": "concepts named, of all", "names": sorted(names)}


def _two_classes(name: str) -> Path:
    source, folder = real_data(name), FOLDER / name
    if name == "fundus":
        labels = {file: file.parent.name == "normal" for file in source.glob("*/*.jpg")}
    else:
        with (source / "labels.csv").open() as table:
            rows = csv.DictReader(table)
            labels = {source / row["file"]: row.get("dx") == "nv" or row.get("covid") == "0" for row in rows}
    unseen = sorted(labels)[1::2]
    for label, title in {True: "usual", False: "other"}.items():
        (folder / title).mkdir(parents=True, exist_ok=True)
        own = [file for file in unseen if labels[file] == label]
        for number in np.random.default_rng(0).permutation(len(own))[SKIPPED[name] :][: FILES // 2]:
            shutil.copyfile(own[number], folder / title / f"{title}{number}x.jpg")
    return folder


def _sheet(folder: Path, concepts: list[dict[str, Any]]) -> Image.Image:
    width = CAPTION + SHOWN * SIDE
    sheet = Image.new("RGB", (width * -(-len(concepts) // ROWS), SIDE * min(ROWS, len(concepts))), "white")
    for number, concept in enumerate(concepts):
        left, top = number // ROWS * width, number % ROWS * SIDE
        caption = concept["name"] or f"({concept['description']})".replace(" area ", " area\n")
        ImageDraw.Draw(sheet).text((left + 4, top + 4), f"{concept['id']}\n{caption}", "black", font_size=12)
        for place, picture in enumerate(concept["gallery"][:SHOWN]):
            sheet.paste(Image.open(folder / picture["file"]).resize((SIDE, SIDE)), (left + CAPTION + place * SIDE, top))
    return sheet
