"""Which recipe survives real sites: BatchNorm, logit adjustment, SCAFFOLD, a schedule, and a frozen DINOv2.

Each is judged by its last round, and no test image is read. The within-site AUROC is of the validation images. The
held-out AUROC is of a site's training and validation images, under a model that the other sites trained.
It takes minutes on a GPU, and a day on a processor.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Self

import numpy as np
import torch
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from benchmarks.data import real_data
from benchmarks.rows import Row, merit
from benchmarks.runs import kept
from benchmarks.simulator import Pausing, Recipe, Simulator, side_by_side
from fedcore.data.dataset import Dataset, freeze
from fedcore.data.partition import Sharding, by_site
from fedcore.data.preprocessing import ResizeCrop
from fedcore.data.scanning import scan
from fedcore.models.devices import best_device
from fedcore.models.download import model_folder
from fedcore.models.foundation.dinov2 import Embedder
from fedcore.spec.dataset import Columns, DatasetSpec

FOLDER, SEEDS = Path("build/recipes"), range(2)
RECIPES = {
    "plain": Recipe(3e-4, "averaged", adjusts_logits=False),
    "plain-fast": Recipe(1e-3, "averaged", adjusts_logits=False),
    "averaged-adjusted": Recipe(3e-4, "averaged"),
    "frozen": Recipe(1e-4, adjusts_logits=False),
    "frozen-adjusted": Recipe(1e-4),
    "frozen-adjusted-fast": Recipe(3e-4),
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
SIZE, CIFAR_SIZE, CIFAR_SKEW, CIFAR_SITES = 128, 64, Sharding(dirichlet=0.3), 5


@dataclass(frozen=True)
class Pool:
    """All sites' training and validation images, with a row for each in every array."""

    images: torch.Tensor
    features: torch.Tensor
    labels: np.ndarray
    sites: np.ndarray
    is_training: np.ndarray
    has_real_sites: bool

    @classmethod
    def of(cls, name: str, seed: int) -> Self:
        if name in TABLES:
            whole = scan(DatasetSpec(path=real_data(name) / "labels.csv", columns=TABLES[name]))
            hands = by_site(whole, sorted({str(example.site) for example in whole.examples}))
        else:
            hands = CIFAR_SKEW.deal(whole := scan(real_data(name) / f"{name}.npz"), CIFAR_SITES, seed)
        held = [(site, one) for site, hand in enumerate(hands) for one in hand.examples if one.split != "test"]
        with tempfile.TemporaryDirectory() as folder:
            freeze(whole, Path(folder))
            data = Dataset(Path(folder))
            images = [data.image(one) for _, one in held]
        framing, device = ResizeCrop(size=SIZE if name in TABLES else CIFAR_SIZE), best_device()
        embed = Embedder(model_folder("facebook/dinov2-small"), 224, device, "bfloat16")
        return cls(
            images=torch.tensor(np.stack([framing(image) for image in images]), device=device),
            features=torch.tensor(embed(images) * embed.width**0.5, device=device),
            labels=np.unique([one.label for _, one in held], return_inverse=True)[1],
            sites=np.array([site for site, _ in held]),
            is_training=np.array([one.split == "train" for _, one in held]),
            has_real_sites=name in TABLES,
        )

    def training_rows(self, without: int | None = None) -> list[np.ndarray]:
        return [np.flatnonzero(self.is_training & (self.sites == site)) for site in set(self.sites) - {without}]


def measure() -> Iterator[Row]:
    results: dict[str, list[dict[str, dict[str, float]]]] = {name: [] for name in (*TABLES, "cifar10")}
    for seed in SEEDS:
        for name, runs in results.items():
            runs.append(kept(FOLDER / f"{name}-{seed}.json", partial(_compared, name, seed)))
    for name, runs in results.items():
        means = {one: {key: fmean(run[one][key] for run in runs) for key in runs[0][one]} for one in RECIPES}
        for one, figures in means.items():
            ours, peer = figures["withinSite"], means["plain"]["withinSite"]
            yield merit(f"recipes/{name}/{one}", ours, peer, "validation AUROC within a site") | figures


def _compared(name: str, seed: int) -> dict[str, dict[str, float]]:
    pool = Pool.of(name, seed)
    return side_by_side({one: _judged(recipe, pool, seed) for one, recipe in RECIPES.items()})


def _judged(recipe: Recipe, pool: Pool, seed: int) -> Pausing[dict[str, float]]:
    torch.manual_seed(seed)
    simulator = Simulator(recipe, pool.features if recipe.on_features else pool.images, pool.labels)
    yield from simulator.train(pool.training_rows(), random := np.random.default_rng(seed))
    scores = simulator.probabilities(rows := np.flatnonzero(~pool.is_training))
    figures = {
        "withinSite": _within_sites(scores, pool.labels[rows], pool.sites[rows]),
        "balancedAccuracy": balanced_accuracy_score(pool.labels[rows], scores.argmax(axis=1)),
        "commonestAnswer": np.bincount(scores.argmax(axis=1)).max() / len(rows),
    }
    held_out = []
    for site in set(pool.sites) if pool.has_real_sites else ():
        if len(set(pool.labels[rows := np.flatnonzero(pool.sites == site)])) > 1:
            yield from simulator.train(pool.training_rows(without=site), random)
            held_out.append(_within_sites(simulator.probabilities(rows), pool.labels[rows], pool.sites[rows]))
    return figures | ({"heldOut": fmean(held_out)} if held_out else {})


def _within_sites(scores: np.ndarray, labels: np.ndarray, sites: np.ndarray) -> float:
    """The mean over classes of the AUROC among pairs from one site."""

    def of_class(label: int) -> float:
        sides = [(labels[sites == site] == label, scores[sites == site, label]) for site in set(sites)]
        pairs = [(is_member.sum() * (~is_member).sum(), is_member, own) for is_member, own in sides]
        areas, weights = zip(*((roc_auc_score(*side), count) for count, *side in pairs if count), strict=True)
        return fmean(areas, weights)

    return fmean(map(of_class, set(labels)))
