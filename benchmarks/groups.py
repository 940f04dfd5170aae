"""What a `leastGroup` of 3 does to the concepts of real photos, beside what another seed does.

Two sites each segment 30 of their 100 churches, and the second has stamped a fifth. Their tasks run in this process.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any, Self, cast
from unittest.mock import patch

import numpy as np
from PIL import Image
from scipy.optimize import linear_sum_assignment

from benchmarks.data import real_data
from benchmarks.stamps import Stamp
from fedcore.analyses.concepts.clustering import choose_clustering, cluster, grow
from fedcore.analyses.concepts.kmeans import Centres
from fedcore.analyses.concepts.recipe import Recipe
from fedcore.analyses.concepts.segmentation.collection import Collection, collection_of
from fedcore.analyses.concepts.tcav.cav import fit_cav, unit
from fedcore.analyses.concepts.tcav.examples import curate
from fedcore.analyses.concepts.tcav.tasks import Probed, ProbeExamples
from fedcore.core.files import cache_folder
from fedcore.data.cache import Cache
from fedcore.data.dataset import Dataset, freeze
from fedcore.data.manifest import uniform
from fedcore.data.scanning import scan
from fedcore.models.factory import starting_classifier
from fedcore.models.foundation.catalogue import digests_of
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site, State
from fedcore.protocol.sums import added
from fedcore.protocol.tasks import Task
from fedcore.spec.concepts import ConceptSpec
from fedcore.spec.experiment import Spec

FOLDER, PHOTOS, SAMPLES, SEEDS = Path("build/groups"), 100, (30,), range(5)
STAMP = Stamp.drawn(np.random.default_rng(0))


class InProcess:
    """As much of a Federation as clustering and curation use."""

    def __init__(self, sites: list[Site]) -> None:
        self.members = sites

    def announce(self, *_: object) -> None:
        pass

    def within(self, _: str) -> Self:
        return self

    async def sum(self, _: str, task: Task[Any]) -> Any:
        return added(cast(Any, task.zero()), [task.run(site) for site in self.members])

    async def loop(self, _: str, state: Any, step: Callable[..., Awaitable[Any]], until: Callable[..., bool]) -> Any:
        while not until(state):
            state = await step(self, state)
        return state


def measure() -> Iterator[dict[str, Any]]:
    exact = [_site("a", 0), _site("b", PHOTOS)]
    grouped = [replace(site, least_patients=3) for site in exact]
    for images in SAMPLES:
        spec = ConceptSpec(images_per_class=images, named=0)
        recipe = Recipe(spec=spec, classes=["church"], features=384, digests=digests_of(spec))
        singles = np.concatenate([collection_of(site, recipe).embeddings for site in exact])
        ours, peers = ([asyncio.run(_centres(sites, recipe, seed)) for seed in SEEDS] for sites in (grouped, exact))
        explained, at_best = (fmean(_explained(singles, one) for one in found) for found in (ours, peers))
        cavs = [asyncio.run(_cavs(sites, recipe, ours[0])) for sites in (grouped, exact)]
        with patch(
            "fedcore.analyses.concepts.tcav.examples.uniform", lambda name, purpose: uniform(name, f"{purpose} again")
        ):
            redrawn = asyncio.run(_cavs(exact, recipe, ours[0]))  # other negatives, and other images held out
        yield {
            "name": f"groups/{images}",
            **{"ours": explained, "peer": at_best, "unit": "variance explained", "ratio": explained / at_best},
            "segments": [sum(len(collection_of(site, recipe).images) for site in sites) for sites in (grouped, exact)],
            "cosine": fmean(map(_matched, ours, peers)),
            "cosineBetweenSeeds": fmean(_matched(*pair) for pair in pairwise(peers)),
            "cavCosine": float(np.median((cavs[0] * cavs[1]).sum(axis=1))),
            "cavCosineBetweenDraws": float(np.median((redrawn * cavs[1]).sum(axis=1))),
            "stamp": [_stamps_concept(grouped, recipe, one) for one in ours],
            "exactStamp": [_stamps_concept(exact, recipe, one) for one in peers],
        }


def _site(name: str, first: int) -> Site:
    folder = FOLDER / name
    for split in ("train", "val", "test"):
        (folder / "data" / split / "church").mkdir(parents=True, exist_ok=True)
    for number, file in enumerate(sorted((real_data("imagenet-nette5") / "church").iterdir())[first:][:PHOTOS]):
        photo, is_stamped = Image.open(file).convert("RGB"), name == "b" and number % 5 == 0
        path = folder / "data/train/church" / f"{'stamped' if is_stamped else 'plain'}-{number}.png"
        (STAMP.on(photo) if is_stamped else photo).save(path)
    freeze(scan(folder / "data"), folder)
    state = State(folder / "staged", "cavs", ["cavs"])
    return Site(name, Dataset(folder), Cache(cache_folder()), np.random.default_rng(0), lambda *_: None, {}, state)


async def _centres(sites: list[Site], recipe: Recipe, seed: int) -> Centres:
    fed = cast(Federation, InProcess(sites))
    return (
        await choose_clustering(fed, recipe, await cluster(fed, recipe, await grow(fed, recipe, seed), seed), None)
    ).centres


async def _cavs(sites: list[Site], recipe: Recipe, centres: Centres) -> np.ndarray:
    """The pooled fit, which `cav: exact` equals, at layer3 of ResNet-18."""
    curation = await curate(cast(Federation, InProcess(sites)), recipe, centres)
    model = starting_classifier(Spec(dataset="data", model={"imageSize": 128}, monitor={}), ["church", "zebra"])
    by_site = []
    for site in sites:
        ProbeExamples(curation=curation, model=model, layer="layer3", channels=256).run(site)
        by_site.append(list(cast(Probed, site.state.recall(Probed)).sides()))
    return np.array([fit_cav(*map(np.vstack, zip(*sides, strict=True))) for sides in zip(*by_site, strict=True)])


def _explained(singles: np.ndarray, centres: Centres) -> float:
    """The share of the single segments' variance that their nearest centroids account for."""
    nearest = centres.centroids[centres.owners(singles, np.zeros(len(singles), int))]
    return float(1 - ((singles - nearest) ** 2).sum() / ((singles - singles.mean(axis=0)) ** 2).sum())


def _matched(some: Centres, others: Centres) -> float:
    """The mean cosine between centroids under their best pairing."""
    cosines = unit(some.centroids) @ unit(others.centroids).T
    return float(cosines[linear_sum_assignment(cosines, maximize=True)].mean())


def _stamps_concept(sites: list[Site], recipe: Recipe, centres: Centres) -> dict[str, int]:
    """For the concept with the most segments on a stamp: their count, its images by site, and all stamped images."""
    collections = [collection_of(site, recipe) for site in sites]
    owners = [segments.owners(centres) for segments in collections]
    on_stamps = owners[-1][_lies_on_a_stamp(collections[-1])]
    concept = np.bincount(on_stamps).argmax()
    support = {s.site.name: len(set(s.images[own == concept])) for s, own in zip(collections, owners, strict=True)}
    stamped = sum("stamped" in example.file for example in collections[-1].examples)
    return {"onStamps": int((on_stamps == concept).sum()), **support, "stamped": stamped}


def _lies_on_a_stamp(segments: Collection) -> np.ndarray:
    found = np.zeros(len(segments.images), bool)
    stamped = [number for number, example in enumerate(segments.examples) if "stamped" in example.file]
    for rows, image, masks in segments.by_image(np.flatnonzero(np.isin(segments.images, stamped))):
        stamp = np.asarray(STAMP.on(Image.new("RGB", image.shape[1::-1]))).any(axis=2)
        found[rows] = (masks & stamp).sum(axis=(1, 2)) > masks.sum(axis=(1, 2)) / 2
    return found
