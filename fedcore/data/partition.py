"""IID and non-IID partitions of one dataset among simulated sites.

An example's site depends on its content or patient alone, so that adding files moves no existing ones.
"""

import math
import zlib
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from fedcore.core.errors import InputError
from fedcore.data.domain_shift import Camera
from fedcore.data.manifest import Example, Manifest, Skipped, uniform

MAX_SKEW = {"dirichlet": math.inf, "quantity": math.inf, "feature": 1, "overlap": 1000}


@dataclass(frozen=True)
class Sharding:
    """A partition's label, quantity and feature skew. With none, every site gets the same share of each class."""

    dirichlet: float | None = None  # alpha for each class's shares
    quantity: float | None = None  # alpha for the sites' sizes
    feature: float | None = None  # how much the sites' cameras differ
    overlap: float = 1  # how many times each training example is assigned

    @classmethod
    def parse(cls, text: str) -> Self:
        if text == "iid":
            return cls()
        try:
            skews = {kind.strip(): float(number) for kind, number in (part.split(":") for part in text.split(","))}
            is_valid = all(0 < number <= MAX_SKEW[kind] and math.isfinite(number) for kind, number in skews.items())
            if is_valid and skews.get("overlap", 1) % 1 == 0 and len(skews) == text.count(":"):
                return cls(**skews)
        except (ValueError, KeyError):
            pass
        raise InputError(
            f'--split cannot be "{text}". Use iid, dirichlet:0.5 or quantity:0.5 with any number above 0, '
            "feature:0.5 with a number up to 1, overlap:10 with a whole number, or several joined by commas."
        )

    def __str__(self) -> str:
        skews = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
        return ",".join(f"{kind}:{getattr(self, kind)}" for kind in skews) or "iid"

    def partition(self, manifest: Manifest, sites: int, seed: int) -> list[Manifest]:
        """Partitions the examples, and returns each site's manifest."""
        labels = {example.label for example in manifest.examples}
        edges = {label: self._shares(label, sites, seed).cumsum()[:-1] for label in labels}
        # A patient with examples of several classes is placed by the shares of the class that sorts first.
        by_label = sorted(manifest.examples, key=lambda e: e.label, reverse=True)
        first = {e.patient: e.label for e in by_label if e.patient}
        shards: list[list[Example]] = [[] for _ in range(sites)]
        for example in manifest.examples:
            copies = range(1, int(self.overlap)) if example.split == "train" else []  # no test example counts twice
            draws = [uniform(example.unit, f"site:{seed}{copy}") for copy in ("", *(f":{n}" for n in copies))]
            for site in set(edges[first.get(example.patient or "", example.label)].searchsorted(draws, "right")):
                shards[site].append(example)
        cameras = [self._camera(index, seed) for index in range(sites)]
        return [
            share.model_copy(update={"origins": [origin._replace(camera=camera) for origin in manifest.origins]})
            for share, camera in zip(_with_examples(manifest, shards, seed), cameras, strict=True)
        ]

    def _shares(self, label: str, sites: int, seed: int) -> np.ndarray:
        sizes = np.ones(sites)
        if self.quantity:
            sizes = sites * _random(seed, "/sizes").dirichlet([self.quantity] * sites)
        return _random(seed, label).dirichlet(self.dirichlet * sizes) if self.dirichlet else sizes / sites

    def _camera(self, site: int, seed: int) -> Camera | None:
        return Camera.drawn(self.feature, _random(seed, f"/camera/{site}")) if self.feature else None


def by_site(manifest: Manifest, sites: list[str]) -> list[Manifest]:
    """Each site's manifest, from a table that names every example's site."""
    shards: dict[str | None, list[Example]] = {site: [] for site in sites}
    skipped = list(manifest.skipped)
    for example in manifest.examples:
        if example.site in shards:
            shards[example.site].append(example)
        else:
            skipped.append(Skipped(example.file, "its row names none of the run's sites"))
    return _with_examples(manifest.model_copy(update={"skipped": skipped}), list(shards.values()), seed=0)


def _with_examples(manifest: Manifest, shards: list[list[Example]], seed: int) -> list[Manifest]:
    sites = len(shards)
    return [
        manifest.model_copy(
            update={
                "examples": shard,
                "concept_examples": [
                    e for e in manifest.concept_examples if int(sites * uniform(e.digest, f"site:{seed}")) == index
                ],
                "skipped": manifest.skipped[index::sites],  # dealt in turn, so that each counts at one site
            }
        )
        for index, shard in enumerate(shards)
    ]


def _random(seed: int, purpose: str) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(purpose.encode())])
