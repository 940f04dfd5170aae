"""DINOv2's patch tokens for a sample of a site's images, and where a region is among them. None leaves the site."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain, zip_longest
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from fedcore.core.values import Value
from fedcore.data.manifest import Example, Split
from fedcore.data.patients import patient_numbers
from fedcore.data.regions import GRID, Cutout, Region, patches_in
from fedcore.models.classifier import ModelConfig
from fedcore.models.download import model_folder
from fedcore.models.predicting import problem_of
from fedcore.problems.cases import Cases
from fedcore.protocol.site import Site
from fedcore.spec.experiment import Spec
from fedcore.spec.shortcuts import PATCH_MODEL

if TYPE_CHECKING:
    from fedcore.models.foundation.dinov2 import Embedder

T = TypeVar("T")
PATCH_SIDE, AT_ONCE = 14, 32
PRESENT = 0.6  # the cosine of an image's best patch, from which it has a region
CLEAR_MARK = 0.75  # the same for cutting a mark out of its class, as a mere look-alike would dilute its test
MAX_CUTOUTS = 16


class Sampling(Value):
    """Which of a site's images are cut into patches."""

    images: int  # at most
    spares_training_images: bool  # DP protects them, and what is found here has no noise

    @classmethod
    def of(cls, spec: Spec) -> "Sampling":
        assert spec.shortcuts
        return cls(images=spec.shortcuts.images, spares_training_images=bool(spec.privacy.noise_multiplier))

    @property
    def models_used(self) -> list[str]:
        return [PATCH_MODEL]

    def examples(self, site: Site, classes: Sequence[str]) -> list[Example]:
        """One example for each patient, from the classes in turn. It is empty if the patients are too few."""
        choices: list[list[Split]] = [["val"]] if self.spares_training_images else [["train"], ["val", "test"]]
        held = next(filter(None, (site.data.examples(*splits, classes=classes) for splits in choices)), [])
        mixed = classes_in_turn(held, lambda example: example.label)
        firsts = np.sort(np.unique(patient_numbers(mixed), return_index=True)[1])
        return site.sample([mixed[row] for row in firsts], self.images)


@dataclass(frozen=True)
class Patches:
    site: Site
    card: ModelConfig
    sampling: Sampling

    @cached_property
    def examples(self) -> list[Example]:
        return self.sampling.examples(self.site, self.card.classes)

    @cached_property
    def cases(self) -> Cases:
        return problem_of(self.card).unanswered(self.examples, self.card.classes)

    @property
    def key(self) -> list[object]:
        """All that decides the tokens, within a run."""
        return [self.sampling, self.card.classes, self.card.framing]

    @cached_property
    def tokens(self) -> np.ndarray:
        """(examples, patches, features), memory-mapped."""
        return self.site.data.stored(["patches", *self.key], len(self.examples), self._embedded())

    def centred(self, rows: np.ndarray | slice, centre: np.ndarray) -> np.ndarray:
        return centred(self.tokens[rows], centre)

    def cosines(self, vectors: np.ndarray, centre: np.ndarray) -> Iterator[np.ndarray]:
        """Yields (patches, vectors) for each example."""
        for start in range(0, len(self.examples), AT_ONCE):
            self.site.progress(start, len(self.examples))
            yield from self.centred(slice(start, start + AT_ONCE), centre) @ vectors.T.astype(np.float32)

    def presence(self, regions: Sequence[Region]) -> np.ndarray:
        """The cosine of each example's best patch, as (examples, regions). The regions must be of one search."""
        vectors = np.stack([region.vector for region in regions])

        def measured() -> np.ndarray:
            best = [cosines.max(axis=0) for cosines in self.cosines(vectors, regions[0].centre)]
            return np.reshape(best, (len(self.examples), len(regions)))

        return self.site.remember(f"presence {hashlib.sha256(vectors.tobytes()).hexdigest()} {self.key}", measured)

    def cutouts(self, regions: Sequence[Region]) -> list[list[Cutout]]:
        """Each region in the images that have it most clearly. A site that lacks one has no cutout of it."""
        return [[self.cutout(region, row) for row in rows] for region, rows in self.clearest(regions)]

    def clearest(self, regions: Sequence[Region]) -> Iterator[tuple[Region, np.ndarray]]:
        """Yields each region with the rows of the few examples that have it most clearly."""
        for region, presence in zip(regions, self.presence(regions).T if regions else (), strict=True):
            if region.is_mark:
                presence = presence * self.cases.against_rest()[0][:, self.card.classes.index(region.label)]
            rows = np.argsort(-presence, kind="stable")[:MAX_CUTOUTS]
            yield region, rows[presence[rows] >= (CLEAR_MARK if region.is_mark else PRESENT)]

    def cutout(self, region: Region, row: int) -> Cutout:
        cosines = centred(self.tokens[row], region.centre) @ region.vector
        return Cutout(self.image(self.examples[row]), patches_in(cosines))

    def image(self, example: Example) -> np.ndarray:
        """As the model sees it."""
        return self.site.data.prepared(example, self.card.framing)

    def _embedded(self) -> Iterator[np.ndarray]:
        """The part of each image that the model sees is embedded, with as much detail as DINOv2 can take."""
        framing = self.card.framing
        data = self.site.data.scaled(framing.scale)
        for start in range(0, len(self.examples), AT_ONCE):
            self.site.progress(start, len(self.examples))
            images = map(data.image, self.examples[start : start + AT_ONCE])
            yield from embedder().patches([framing.seen(image) for image in images])


def classes_in_turn(items: Iterable[T], label_of: Callable[[T], str]) -> list[T]:
    """The first of each class, then the second of each, and so on."""
    by_class: dict[str, list[T]] = {}
    for item in items:
        by_class.setdefault(label_of(item), []).append(item)
    return [item for item in chain(*zip_longest(*by_class.values())) if item is not None]


def centred(tokens: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Tokens as unit vectors from the centre. Without it, all patches of one kind of image would look alike."""
    offsets = np.subtract(tokens, centre, dtype=np.float32)
    return offsets / np.linalg.norm(offsets, axis=-1, keepdims=True).clip(min=1e-6)


@cache
def embedder(size: int = GRID * PATCH_SIDE) -> "Embedder":
    from fedcore.models.devices import best_device, quickest_precision
    from fedcore.models.foundation.dinov2 import Embedder

    return Embedder(model_folder(PATCH_MODEL), size, best_device(), quickest_precision(best_device()))
