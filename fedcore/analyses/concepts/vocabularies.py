"""The built-in names for concepts: everyday words, and terms for each kind of medical image."""

from functools import cache
from pathlib import Path

import numpy as np
import yaml

from fedcore.analyses.concepts.appearance import Appearance
from fedcore.core.values import Value

EVERYDAY_IMAGES = [
    "thing",
    "animal",
    "person",
    "vehicle",
    "building",
    "landscape",
    "meal",
    "drawing",
    "handwritten digit",
]


class Term(Value):
    """What a concept must look like to be given a medical term."""

    bounds: dict[str, tuple[float, float]]  # by the field of an Appearance
    lead: float = -2  # by how much its cosine must exceed the vocabulary's median. The default always passes.

    def fits(self, appearance: Appearance, lead: float) -> bool:
        return lead >= self.lead and all(
            low <= getattr(appearance, name) <= high for name, (low, high) in self.bounds.items()
        )


class Vocabulary(Value):
    images: list[str]  # what its images are called
    terms: dict[str, Term]


def everyday_words() -> list[str]:
    lines = Path(__file__).with_name("vocabulary.txt").read_text().splitlines()
    return [word.strip() for line in lines if line and not line.startswith("#") for word in line.split(",")]


@cache
def medical_vocabularies() -> list[Vocabulary]:
    return [Vocabulary(**one) for one in yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text()).values()]


def kinds_of_images() -> dict[str, Vocabulary | None]:
    """What images may be called, each with its medical vocabulary if it has one."""
    return dict.fromkeys(EVERYDAY_IMAGES) | {kind: one for one in medical_vocabularies() for kind in one.images}


def vocabulary_for(cosines: np.ndarray) -> Vocabulary | None:
    """The vocabulary for images that have these cosines to the `kinds_of_images`."""
    return list(kinds_of_images().values())[cosines.argmax()]
