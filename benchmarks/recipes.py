"""Which recipe survives real sites: BatchNorm, logit adjustment, SCAFFOLD, a schedule, and a frozen DINOv2.

Each is judged by its last round, and no test image is read. The within-site AUROC is of the images that no site trains
on. The held-out AUROC is of a site that takes no part. Images are small and few, so that two cores take an hour.
"""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import balanced_accuracy_score

from benchmarks.data import real_data
from benchmarks.rows import Row, merit
from benchmarks.runs import kept
from benchmarks.simulator import Recipe, Simulator
from benchmarks.within_sites import auroc_within_sites
from fedcore.data.dataset import Dataset, freeze
from fedcore.data.manifest import Example, uniform
from fedcore.data.partition import Sharding, by_site
from fedcore.data.preprocessing import ResizeCrop
from fedcore.data.scanning import scan
from fedcore.local.cores import usable_cores
from fedcore.models.download import model_folder
from fedcore.models.foundation.dinov2 import Embedder
from fedcore.spec.dataset import Columns, DatasetSpec

FOLDER, SEED = Path("build/recipes"), 0
RECIPES = {
    "plain": Recipe(3e-4, "averaged", adjusts_logits=False),
    "averaged-adjusted": Recipe(3e-4, "averaged"),
    "frozen": Recipe(1e-4, adjusts_logits=False),
    "frozen-adjusted": Recipe(1e-4),
    "frozen-adjusted-fast": Recipe(3e-4),
    "frozen-adjusted-warm": Recipe(3e-4, warmup_steps=20),
    "frozen-adjusted-warm-cosine": Recipe(3e-4, warmup_steps=20, cosine=True),
    "frozen-adjusted-cosine": Recipe(3e-4, cosine=True),
    "frozen-adjusted-scaffold": Recipe(1e-2, scaffold=True),
    "group-adjusted": Recipe(3e-4, "group"),
    "dinov2-adjusted": Recipe(1e-3, on_features=True),
}
TABLES = {
    "ham10000": Columns(file="file", label="dx", patient="lesion_id", site="dataset"),
    "chest": Columns(file="file", label="covid", patient="patient", site="source"),
    "pacs": Columns(file="file", label="label", site="domain"),
}
HELD_OUT = {"ham10000": "vidir_modern", "pacs": "cartoon"}  # `chest` has only one site with both classes
SIZE, CIFAR_SKEW, CIFAR_SITES = 64, Sharding(dirichlet=0.3), 5
TRAINING_SHARE, MAX_TRAINING_IMAGES, MAX_IMAGES = 0.6, 1200, 5000


@dataclass(frozen=True)
class Pool:
    """The sites' images, with a row for each in every field. Patients are drawn whole for training."""

    images: list[np.ndarray]
    labels: np.ndarray
    sites: np.ndarray
    is_training: np.ndarray
    is_held_out: np.ndarray

    def inputs(self, recipe: Recipe) -> torch.Tensor:
        if not recipe.on_features:
            return torch.tensor(np.stack(list(map(ResizeCrop(size=SIZE), self.images))))
        embed = Embedder(model_folder("facebook/dinov2-small"), 70, torch.device("cpu"), "bfloat16")
        return torch.tensor(embed(self.images) * embed.width**0.5)


def measure() -> Iterator[Row]:
    pairs = list(product((*TABLES, "cifar10"), RECIPES))
    with ProcessPoolExecutor(usable_cores(), initializer=torch.set_num_threads, initargs=(1,)) as pool:
        results = dict(zip(pairs, pool.map(_kept, pairs), strict=True))
    for (name, recipe), figures in results.items():
        ours, peer = figures["withinSite"], results[name, "plain"]["withinSite"]
        yield merit(f"recipes/{name}/{recipe}", ours, peer, "validation AUROC within a site") | figures


def _kept(pair: tuple[str, str]) -> dict[str, float]:
    name, recipe = pair
    return kept(FOLDER / f"{name}-{recipe}.json", partial(_judged, name, RECIPES[recipe]))


def _judged(name: str, recipe: Recipe) -> dict[str, float]:
    torch.manual_seed(SEED)
    pool = _pool(name)
    simulator = Simulator(recipe, pool.inputs(recipe), pool.labels)
    sites = [np.flatnonzero(pool.is_training & (pool.sites == site)) for site in set(pool.sites[pool.is_training])]
    simulator.train(sites, np.random.default_rng(SEED))
    scores = simulator.probabilities(rows := np.flatnonzero(~pool.is_training & ~pool.is_held_out))
    figures = {
        "withinSite": auroc_within_sites(scores, pool.labels[rows], pool.sites[rows]),
        "balancedAccuracy": balanced_accuracy_score(pool.labels[rows], scores.argmax(axis=1)),
        "commonestAnswer": np.bincount(scores.argmax(axis=1)).max() / len(rows),
    }
    if len(rows := np.flatnonzero(pool.is_held_out)):
        figures["heldOut"] = auroc_within_sites(simulator.probabilities(rows), pool.labels[rows], pool.sites[rows])
    return figures


@cache
def _pool(name: str) -> Pool:
    if name in TABLES:
        whole = scan(DatasetSpec(path=real_data(name) / "labels.csv", columns=TABLES[name]))
        shards = by_site(whole, sorted({str(example.site) for example in whole.examples}))
    else:
        shards = CIFAR_SKEW.partition(whole := scan(real_data(name) / f"{name}.npz"), CIFAR_SITES, SEED)
    held = [(site, one) for site, shard in enumerate(shards) for one in shard.examples if one.split != "test"]
    sites, examples = zip(*sorted(held, key=lambda pair: _draw(pair[1]))[:MAX_IMAGES], strict=True)
    with tempfile.TemporaryDirectory() as folder:
        freeze(whole, Path(folder))
        images = list(map(Dataset(Path(folder)).image, examples))
    draws = np.array(list(map(_draw, examples)))
    is_held_out = np.array([name in HELD_OUT and one.site == HELD_OUT[name] for one in examples])
    limit = draws[~is_held_out][min(MAX_TRAINING_IMAGES, int(TRAINING_SHARE * (~is_held_out).sum()))]
    labels = np.unique([one.label for one in examples], return_inverse=True)[1]
    return Pool(images, labels, np.array(sites), (draws < limit) & ~is_held_out, is_held_out)


def _draw(example: Example) -> float:
    return uniform(example.unit, "benchmark recipes")
