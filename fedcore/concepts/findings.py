"""What concept discovery found: the dictionary, and each concept's figures put together from the sites' sums."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from fedcore.bus.values import Array, Value
from fedcore.concepts.curation import Centres
from fedcore.concepts.recipe import Recipe
from fedcore.concepts.tasks import PICTURES, Effects, Pictures
from fedcore.concepts.tcav import Sensitivities
from fedcore.files import write_whole

DICTIONARY_FORMAT = 1


class Dictionary(Value):
    """All that it takes to find these concepts in a new image."""

    recipe: Recipe
    layer: str
    centres: Centres
    cavs: Array  # (concepts, channels)

    def ids(self) -> list[str]:
        labels = self.centres.classes
        return [f"{self.recipe.classes[label]}/{np.sum(labels[: n + 1] == label)}" for n, label in enumerate(labels)]

    def save(self, path: Path) -> None:
        about = {
            "format": DICTIONARY_FORMAT,
            "ids": self.ids(),
            "classes": self.recipe.classes,
            "layer": self.layer,
            "settings": self.recipe.spec.model_dump(by_alias=True, exclude_none=True),
            "digests": self.recipe.digests,
        }
        arrays = {"centroids": self.centres.centroids, "classes": self.centres.classes, "cavs": self.cavs}
        write_whole(path, save(arrays, metadata={"fedcore": json.dumps(about)}))


class Concept(Value):
    id: str
    label: str
    support: dict[str, int]  # images that have it, by site
    effect: float | None
    area: float | None
    score: float | None
    sensitivity: float | None
    score_by_site: dict[str, float]
    gallery: list[tuple[str, bytes]]  # site and JPEG


class Findings(Value):
    dictionary: Dictionary
    concepts: list[Concept]
    warnings: list[str]


def describe(
    dictionary: Dictionary, scores: dict[str, Sensitivities], effects: dict[str, Effects], shown: dict[str, Pictures]
) -> list[Concept]:
    pictures = sorted(((site, p) for site in shown for p in shown[site].pictures), key=lambda item: -item[1].typicality)
    concepts = []
    for n, (name, label) in enumerate(zip(dictionary.ids(), dictionary.centres.classes, strict=True)):
        support = {site: int(sums.images[n]) for site, sums in effects.items()}
        scored = {site: sums for site, sums in scores.items() if sums.images[n] and dictionary.cavs[n].any()}
        held_out = sum(sums.images[n] for sums in scored.values())
        concepts.append(
            Concept(
                id=name,
                label=dictionary.recipe.classes[label],
                support=support,
                effect=_mean([sums.fall[n] for sums in effects.values()], sum(support.values())),
                area=_mean([sums.area[n] for sums in effects.values()], sum(support.values())),
                score=_mean([sums.positive[n] for sums in scored.values()], held_out),
                sensitivity=_mean([sums.cosine[n] for sums in scored.values()], held_out),
                score_by_site={site: sums.positive[n] / sums.images[n] for site, sums in scored.items()},
                gallery=[(site, picture.jpeg) for site, picture in pictures if picture.concept == n][:PICTURES],
            )
        )
    return concepts


def _mean(sums: list[float], count: int) -> float | None:
    return sum(sums) / count if count else None
