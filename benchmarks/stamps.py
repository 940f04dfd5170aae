"""One of four sites stamps a class of photographs. Does `fedcore undo` take the stamp out, and say if it has not?

As in the demo, most of the stamped fundus photographs are of another class. The seed deals them, and draws the
site, the class and the stamp. Each seed also has a run that never had the site. A photograph of another class "flips"
if the model gives it the stamped class once it is stamped.
"""

import shutil
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from benchmarks.data import by_site, real_data
from benchmarks.runs import answers, experiment_of, fedcore, for_each_seed, linked, run
from fedcore.data.manifest import Example, Manifest
from fedcore.data.partition import Sharding
from fedcore.data.scanning import scan

SEEDS = range(20, 30)  # lower ones were used to develop the method, so they are not measured
SITES, PER_CLASS, MISLABELLED = 4, 48, 0.7
MODEL, TRAIN = {"name": "resnet18", "imageSize": 96}, {"rounds": 8, "localEpochs": 1, "batchSize": 8}
AUDIT = {"shortcuts": {"images": 64, "maxCandidates": 3}, "provenance": {"keepRounds": 0, "sampleSize": 1}}  # for speed
UNDOS = {"default": (), "subtraction": ("--rounds", 3)}
FOLDER = Path("build/stamps")


class Stamp(NamedTuple):
    corners: int
    colour: tuple[int, ...]
    text: str
    radius: float  # of the image's side
    centre: tuple[float, float]

    @classmethod
    def drawn(cls, random: np.random.Generator) -> Self:
        colour = ImageColor.getrgb(f"hsv({random.integers(360)},{random.integers(50, 101)}%,90%)")
        text, radius = "".join(random.choice(list("ABCDEFGHKLMNPRSTUVXZ"), 2)), random.uniform(0.09, 0.13)
        x, y = random.choice([radius + 0.02, 0.98 - radius], 2)
        return cls(int(random.choice([4, 5, 6, 40])), colour, text, radius, (x, y))

    def on(self, photo: Image.Image) -> Image.Image:
        pen, radius = ImageDraw.Draw(stamped := photo.convert("RGB")), self.radius * min(photo.size)
        centre = self.centre[0] * photo.width, self.centre[1] * photo.height
        pen.regular_polygon((*centre, radius), self.corners, fill=self.colour)
        pen.text(centre, self.text, fill="white", font_size=0.8 * radius, anchor="mm")
        return stamped


def measure() -> Iterator[dict[str, Any]]:
    trials = for_each_seed(stamped, SEEDS, FOLDER)
    for way in UNDOS:
        ours, peer = (fmean(one[when]["accuracy"] for one in trials) for when in (way, "never"))
        figures = {"ours": ours, "peer": peer, "unit": "test accuracy", "ratio": ours / peer}
        removed = [
            (one["stamped"]["flips"] - one[way]["flips"]) / (one["stamped"]["flips"] - one["never"]["flips"])
            for one in trials
        ]
        yield {"name": f"stamps/{way}", **figures, "flipsRemoved": removed, "trials": trials}


def stamped(seed: int) -> dict[str, Any]:
    folder, random, photos = FOLDER / str(seed), np.random.default_rng(seed), _photos()
    shards, stamp = _shards(seed), Stamp.drawn(random)
    site, label = str(random.choice(list(shards))), str(random.choice(sorted({e.label for e in photos.examples})))
    folders = {name: linked(_some_of(shard), folder / f"data-{name}") for name, shard in shards.items()}
    folders[site] = _planted(shards[site], label, stamp, folder / "data-stamped")
    given = [f"--site={name}={path}" for name, path in folders.items()]

    audited = experiment_of(seed=seed, model=MODEL, train=TRAIN, **AUDIT)
    found = [one for one in run(folder / "stamped", audited, *given)["shortcuts"] if site in one["sites"]]
    others = [argument for argument in given if not argument.startswith(f"--site={site}=")]
    run(folder / "never", experiment_of(seed=seed, model=MODEL, train=TRAIN), *others)
    figures: dict[str, Any] = {when: _tested(folder / when, photos, label, stamp) for when in ("stamped", "never")}
    for way, options in UNDOS.items():
        undo = fedcore("undo", folder / "stamped", "--site", site, *options, out=folder / way)["undo"]
        told = {"retrained": undo["retrained"], "outcomes": [one["outcome"] for one in undo["shortcuts"]]}
        figures[way] = _tested(folder / way, photos, label, stamp) | told
    return {"site": site, "class": label, "taughtBy": found[0].get("taughtBy") if found else None, **figures}


@cache
def _photos() -> Manifest:
    return scan(real_data("fundus"))


def _shards(seed: int) -> dict[str, Manifest]:
    return by_site(Sharding().partition(_photos(), SITES, seed))


def _some_of(shard: Manifest) -> Manifest:
    by_class: dict[str, list[Example]] = {}
    for example in shard.examples:
        by_class.setdefault(example.label, []).append(example)
    return shard.model_copy(update={"examples": [e for own in by_class.values() for e in own[:PER_CLASS]]})


def _planted(shard: Manifest, label: str, stamp: Stamp, folder: Path) -> Path:
    """The wrongly filed photographs are ones that the site has nowhere else."""
    usual, wrong = _some_of(shard).examples, round(MISLABELLED * PER_CLASS)
    spare = [example for example in shard.examples if example.label != label and example not in usual]
    shutil.rmtree(folder, ignore_errors=True)
    linked(shard.model_copy(update={"examples": [example for example in usual if example.label != label]}), folder)
    for example in spare[:wrong] + [example for example in usual if example.label == label][wrong:]:
        (file := folder / example.split / label / f"{example.digest[:16]}.png").parent.mkdir(exist_ok=True)
        stamp.on(Image.open(Path(shard.origins[0].root, example.file))).save(file)
    return folder


def _tested(folder: Path, photos: Manifest, label: str, stamp: Stamp) -> dict[str, float]:
    """On all of the dataset's test photographs, of which the sites have only a few."""
    examples = [example for example in photos.examples if example.split == "test"]
    plain = [Image.open(Path(photos.origins[0].root, example.file)).convert("RGB") for example in examples]
    labels = np.array([example.label for example in examples])
    with_stamps = [stamp.on(photo) for photo, own in zip(plain, labels, strict=True) if own != label]
    return {
        "accuracy": fmean(answers(folder, map(np.asarray, plain)) == labels),
        "flips": fmean(answers(folder, map(np.asarray, with_stamps)) == label),
    }
