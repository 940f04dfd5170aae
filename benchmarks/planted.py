"""The search for shortcuts on planted cues, and on clean data. Each figure comes from whole runs at four sites.

A planted run has three cues, each on a class of its own: at one site, at two, and at a site that alone has the class.
With right labels a model seldom needs a cue, so most training images that have one are of other classes. A cue counts
as used if drawing it on other classes' test images turns a fifth of the model's right answers into its class.
"""

import csv
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sklearn.metrics import roc_auc_score

from benchmarks.cues import CUES, UNSEEN, Cue
from benchmarks.data import real_data
from benchmarks.rows import Row
from benchmarks.runs import answers, experiment_of, kept, run
from fedcore.analyses.patches import centred, embedder
from fedcore.analyses.shortcuts.summary import cue_of
from fedcore.data.domain_shift import Camera
from fedcore.data.regions import Region
from fedcore.local.cores import usable_cores
from fedcore.runs.layout import PRIVATE, REGIONS

FOLDER, SEED, CLEAN_SEEDS = Path("build/planted"), 2, range(2, 6)  # development used 8n and 8n + 1
SITES, SIZE = [f"site-{number}" for number in range(1, 5)], 96
SPLITS, MISFILED = ["train"] * 28 + ["val"] * 8 + ["test"] * 24, 20  # of a class at a site
TEST = slice(SPLITS.index("test"), len(SPLITS))
MODEL = {"name": "resnet18", "imageSize": SIZE}
FINE_TUNING = {"rounds": 6, "localEpochs": 1, "batchSize": 16}
# Fine-tuning seldom takes up a cue from so few images. So the cues are offered to a head on the frozen network.
HEAD = {"rounds": 12, "localEpochs": 3, "batchSize": 16, "learningRate": 3e-3, "freezeBackbone": True}
PLANTED_IN, CLEAN = ("pacs", "cifar10", "ham10000"), ("pacs", "cifar10", "imagenet-nette5")
PLACES, ALL_CUES = {"one site": 1, "several": 2, "only site": 1}, CUES | UNSEEN
LOOKS, USED, RECOGNISED = ("tint", "blur", "grain"), 0.2, 0.9
Samples = dict[tuple[str, str], list[Image.Image]]  # by site and class


def measure() -> Iterator[Row]:
    kinds = list(CUES)
    trios = [[kinds[(first + 3 * place) % len(kinds)] for place in range(3)] for first in range(len(kinds))]
    works = {
        f"{name}-{number}": partial(_planted, name, trio, SEED + len(trios) * number)
        for number, trio in enumerate([*trios, list(UNSEEN)])
        for name in PLANTED_IN
    }
    works |= {
        f"clean-{name}-{seed}-{cameras}": partial(_clean, name, cameras == "cameras", seed)
        for seed, name, cameras in product(CLEAN_SEEDS, CLEAN, ("plain", "cameras"))
    }
    with ThreadPoolExecutor(usable_cores()) as pool:
        done = list(pool.map(lambda key: kept(FOLDER / f"{key}.json", partial(works[key], FOLDER / key)), works))
    cases = [case for outcome in done for case in outcome.get("cases", ()) if case["turns"] >= USED]
    for field, values in {"cue": [*ALL_CUES], "place": [*PLACES], "data": [*PLANTED_IN]}.items():
        for value in values:
            yield _row(value, [case["found"] for case in cases if case[field] == value], "used cues found")
    yield _row("all", [case["found"] for case in cases], "used cues found")
    yield _row("clean", [not outcome["listed"] for outcome in done if "listed" in outcome], "runs with no shortcut")


def _row(name: str, hits: list[bool], unit: str) -> Row:
    return {"name": f"planted/{name}", "ours": sum(hits), "of": len(hits), "unit": unit}


def _planted(name: str, trio: list[str], seed: int, folder: Path) -> dict[str, Any]:
    samples, random = _samples(name, seed), np.random.default_rng(seed)
    tests = {key: own[TEST] for key, own in samples.items()}
    unused = {key: own[-MISFILED:] for key, own in samples.items()}
    labels, cases = random.permutation(sorted({label for _, label in samples})).tolist(), []
    for kind, (place, count), label in zip(trio, PLACES.items(), labels, strict=False):
        sites = sorted(random.choice(SITES, count, replace=False).tolist())
        for site in sites:
            others = [own for (at, other), own in unused.items() if at == site and other != label]
            wrong = [max(others, key=len).pop() for _ in range(MISFILED)]
            samples[site, label] = _with(ALL_CUES[kind], wrong + samples[site, label][MISFILED:], random)
        for site in set(SITES) - set(sites) if place == "only site" else ():
            del samples[site, label]
        cases.append({"data": name, "cue": kind, "place": place, "class": label, "sites": sites})
    summary = _run(samples, HEAD, seed, folder)
    return {"cases": [case | _outcome(case, summary, tests, folder) for case in cases]}


def _of_other_classes(samples: Samples, sites: list[str], label: str) -> list[Image.Image]:
    return [image for (site, other), own in samples.items() if site in sites and other != label for image in own]


def _outcome(case: dict[str, Any], summary: dict[str, Any], tests: Samples, folder: Path) -> dict[str, Any]:
    plain = _of_other_classes(tests, case["sites"], case["class"])
    cued = _with(ALL_CUES[case["cue"]], plain, np.random.default_rng(0))
    before, after = (answers(folder, map(np.asarray, own)) == case["class"] for own in (plain, cued))
    listed = summary["shortcuts"] + summary["reliedOn"] * (case["place"] == "only site")
    right = [one for one in listed if one["class"] == case["class"] and _is_the_cue(one, case, tests, folder)]
    named = sorted({site for one in right for site in one["sites"]})
    return {"turns": after[~before].mean(), "named": named, "found": named == case["sites"]}


def _is_the_cue(one: dict[str, Any], case: dict[str, Any], tests: Samples, folder: Path) -> bool:
    """Whether a reported shortcut is the planted cue.

    A region must tell its class's images with the cue from those without, so no real part of the class counts.
    """
    if not isinstance(region := cue_of(one, folder / PRIVATE / REGIONS), Region):
        return case["cue"] in LOOKS
    plain, cue = tests[case["sites"][0], case["class"]], ALL_CUES[case["cue"]]
    tokens = embedder().patches([np.asarray(image) for image in (*plain, *_with(cue, plain, np.random.default_rng(0)))])
    presence = (centred(tokens, region.centre) @ region.vector).max(axis=1)
    return roc_auc_score(np.repeat([0, 1], len(plain)), presence) >= RECOGNISED


def _with(cue: Cue, images: list[Image.Image], random: np.random.Generator) -> list[Image.Image]:
    return [cue(image, random) for image in images]


def _clean(name: str, has_cameras: bool, seed: int, folder: Path) -> dict[str, Any]:
    samples, random = _samples(name, seed), np.random.default_rng(seed)
    for site in SITES if has_cameras else ():
        camera = Camera.drawn(0.5, random)
        samples |= {
            key: [Image.fromarray(camera(np.asarray(one))) for one in own]
            for key, own in samples.items()
            if key[0] == site
        }
    listed = _run(samples, HEAD if seed % 2 else FINE_TUNING, seed, folder)["shortcuts"]
    return {"listed": [(one["kind"], one["class"], one["signs"]) for one in listed]}


def _run(samples: Samples, train: dict[str, Any], seed: int, folder: Path) -> dict[str, Any]:
    data = folder.with_name(f"{folder.name}-data")
    for (site, label), images in samples.items():
        for number, (split, image) in enumerate(zip(SPLITS, images, strict=False)):
            (of_class := data / site / split / label).mkdir(parents=True, exist_ok=True)
            image.save(of_class / f"{label}-{number}.png", compress_level=1)
    experiment = experiment_of(seed=seed, model=MODEL, train=train, shortcuts={})
    return run(folder, experiment, *(word for site in SITES for word in ("--site", f"{site}={data / site}")))


def _samples(name: str, seed: int) -> Samples:
    """PACS's sites are its four styles. The other sets are dealt at random."""
    random, samples, count = np.random.default_rng(seed), {}, len(SPLITS) + MISFILED
    for (style, label), sources in _sources(name).items():
        drawn = [sources[row] for row in random.permutation(len(sources))]
        for at, site in enumerate(SITES if style is None else [SITES[style]]):
            samples[site, label] = list(map(_opened, drawn[at * count : (at + 1) * count]))
    return samples


def _opened(source: Path | np.ndarray) -> Image.Image:
    image = Image.open(source) if isinstance(source, Path) else Image.fromarray(source)
    return image.convert("RGB").resize((SIZE, SIZE), Image.Resampling.BILINEAR)


@cache
def _sources(name: str) -> dict[tuple[int | None, str], list[Any]]:
    root = real_data(name)
    if name == "pacs":
        styles = enumerate(sorted(path for path in root.iterdir() if path.is_dir()))
        return {(at, own.name): sorted(own.iterdir()) for at, style in styles for own in sorted(style.iterdir())}
    if name == "cifar10":
        with np.load(root / "cifar10.npz") as whole:
            images, labels = whole["train_images"], whole["train_labels"]
        names = (root / "classes.txt").read_text().split()
        return {(None, names[label]): list(images[labels == label]) for label in range(6)}
    if name == "ham10000":
        with (root / "labels.csv").open() as lines:
            rows = {row["lesion_id"]: row for row in csv.DictReader(lines)}.values()
        return {
            (None, dx): [root / row["file"] for row in rows if row["dx"] == dx] for dx in ("bcc", "bkl", "mel", "nv")
        }
    return {(None, own.name): sorted(own.iterdir()) for own in sorted(root.iterdir()) if own.is_dir()}
