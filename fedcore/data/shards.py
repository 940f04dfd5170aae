"""Deals one dataset out to simulated sites. An image's site depends on its content, so new files move no old ones."""

import math
import zlib
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedcore.data.manifest import Example, Manifest, uniform
from fedcore.errors import InputError


@dataclass(frozen=True)
class Sharding:
    concentration: float | None = None  # Dirichlet's alpha for each class's shares; None gives every site the same

    @classmethod
    def parse(cls, text: str) -> Self:
        if text == "iid":
            return cls()
        kind, _, number = text.partition(":")
        try:
            if kind == "dirichlet" and 0 < float(number) < math.inf:
                return cls(float(number))
        except ValueError:
            pass
        raise InputError(f'--split cannot be "{text}". Use iid, or dirichlet:0.5 with any number above 0.')

    def deal(self, manifest: Manifest, sites: int, seed: int) -> list[Manifest]:
        edges = {
            label: self._shares(label, sites, seed).cumsum()[:-1] for label in {e.label for e in manifest.examples}
        }
        hands: list[list[Example]] = [[] for _ in range(sites)]
        for example in manifest.examples:
            hands[edges[example.label].searchsorted(uniform(example.digest, f"site:{seed}"), "right")].append(example)
        # An unreadable file has no content to go by, and must be counted once.
        return [
            manifest.model_copy(update={"examples": hand, "skipped": manifest.skipped[index::sites]})
            for index, hand in enumerate(hands)
        ]

    def _shares(self, label: str, sites: int, seed: int) -> np.ndarray:
        if self.concentration is None:
            return np.full(sites, 1 / sites)
        return np.random.default_rng([seed, zlib.crc32(label.encode())]).dirichlet([self.concentration] * sites)
