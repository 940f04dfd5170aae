"""Chooses the positive and negative examples on which each CAV is fitted.

The positives are a concept's most typical segments. Typicality is the cosine to its centroid, or to its prompt.

For exact CAVs the choice must not depend on how the data is split among sites. So one threshold on typicality, found
from summed histograms, holds at every site, and negatives are drawn by their content's hash. For averaged CAVs, each
site does the same with only its own numbers.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from fedcore.analyses.concepts.kmeans import Centres
from fedcore.analyses.concepts.microaggregation import first_groups, group_means
from fedcore.analyses.concepts.recipe import Recipe
from fedcore.analyses.concepts.segmentation.collection import collection_of, image_groups
from fedcore.analyses.concepts.segmentation.masks import isolated
from fedcore.analyses.concepts.tcav.uncertainty import HALVES
from fedcore.analyses.concepts.vocabularies import everyday_words
from fedcore.core.values import Array, Value
from fedcore.data.class_names import class_key
from fedcore.data.manifest import Example, uniform
from fedcore.data.preprocessing import ResizeCrop
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site
from fedcore.protocol.sums import Counts
from fedcore.protocol.tasks import Task, task

HELD_OUT = 0.2  # the share of patients, or of groups, that no CAV is fitted on, so that they can test it
MAX_PROMPT_RANK = 3  # a segment matches a prompt only if fewer built-in words than this match it better
BATCH_SIZE = 16
BINS = 2048  # of typicality, from -1 to 1


def examples_in(site: Site, folder: str) -> list[Example]:
    return [example for example in site.data.manifest.concept_examples if class_key(example.label) == class_key(folder)]


class Examples:
    """All that a site can fit a CAV on, as rows: its segments, then its whole segmented images, then users' images.

    Every set of rows that it gives is made of whole `groups`, each of which is numbered by its first row.
    """

    def __init__(self, site: Site, recipe: Recipe, centres: Centres) -> None:
        self._site, self._spec, self._centres = site, recipe.spec, centres
        self._segments = segments = collection_of(site, recipe)
        self._examples, self.folders = list(segments.examples), {}
        self.whole = len(segments.images) + np.arange(len(segments.examples))
        groups = [segments.groups, len(segments.images) + segments.image_groups]
        for name in recipe.spec.folders:
            examples = site.sample(examples_in(site, name), recipe.spec.most_per_site)
            first = len(segments.images) + len(self._examples)
            self.folders[name] = first + np.arange(len(examples))
            groups.append(first + image_groups(site, [examples]))
            self._examples += examples
        self.groups = np.concatenate(groups)
        self.images = np.concatenate([segments.images, np.arange(len(self._examples))])
        self._mask_indices = np.concatenate([segments.mask_indices, np.full(len(self._examples), -1)])

    @property
    def units(self) -> np.ndarray:
        """The units that the permutation test shuffles: images, or groups where the site has them."""
        return self.images if self._site.least_patients == 1 else self.groups

    @cached_property
    def is_held_out(self) -> np.ndarray:
        return self._draws_by_patient("cav") < HELD_OUT

    def halves(self) -> np.ndarray:
        """Whether each row is in each random half, as (HALVES, rows)."""
        return np.array([self._draws_by_patient(f"half {half}") < 0.5 for half in range(HALVES)])

    @cached_property
    def candidates(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each concept, discovered ones first: its rows by falling typicality, and that typicality (-1 to 1)."""
        segments, centres = self._segments, self._centres
        members = segments.members(centres, self._spec.most_per_site)
        found = [(rows, segments.cosines(centres, concept, rows)) for concept, rows in enumerate(members)]
        for own in self._spec.own or ():
            if own.prompt:
                found.append(self._matching(own.prompt))
            else:
                found.append((self.folders[own.name], np.ones(len(self.folders[own.name]))))
        return found

    def draws(self, rows: np.ndarray, purpose: str) -> np.ndarray:
        """A uniform draw for each row's group. It is a hash of the content, and so is the same at any site."""
        names = (f"{self._examples[self.images[row]].digest}/{self._mask_indices[row]}" for row in self.groups[rows])
        return np.array([uniform(name, purpose) for name in names])

    def batches(self, rows: np.ndarray, resize: ResizeCrop) -> Iterator[np.ndarray]:
        """Yields batches of the sorted `rows`, resized for the model. A segment is never cropped further."""
        are_segments, uncropped = self._mask_indices[rows] >= 0, ResizeCrop(size=resize.size)
        for _, image, masks in self._segments.by_image(rows[are_segments]):
            yield np.stack([uncropped(isolated(image, mask, self._spec.isolate)) for mask in masks])
        whole = self.images[rows[~are_segments]]
        for start in range(0, len(whole), BATCH_SIZE):
            self._site.progress(start, len(whole))
            batch = whole[start : start + BATCH_SIZE]
            yield np.stack([self._site.data.prepared(self._examples[n], resize) for n in batch])

    def _draws_by_patient(self, purpose: str) -> np.ndarray:
        """A uniform draw for each row, which is the same for a patient's rows or, where there are any, a group's."""
        if self._site.least_patients > 1:
            return self.draws(np.arange(len(self.groups)), purpose)
        segmented = len(self._segments.examples)
        names = [e.unit for e in self._examples[:segmented]] + [e.digest for e in self._examples[segmented:]]
        return np.array([uniform(name, purpose) for name in names])[self.images]

    def _matching(self, prompt: str) -> tuple[np.ndarray, np.ndarray]:
        """The rows of the segments that match a prompt, the best first, and their cosines to it."""
        segments, vocabulary = self._segments, self._segments.text_vectors(everyday_words())
        if not len(segments.images):
            return segments.images, np.empty(0)
        embeddings = group_means(segments.image_text_vectors(np.arange(len(segments.images))), segments.groups)
        cosines = (embeddings @ segments.text_vectors([prompt])[0])[segments.groups]
        fits = (embeddings @ vocabulary.T > cosines[:, None] + 1e-5).sum(axis=1) < MAX_PROMPT_RANK
        rows = np.flatnonzero(fits[segments.groups])
        rows = first_groups(rows[np.argsort(-cosines[rows], kind="stable")], segments.groups, self._spec.most_per_site)
        return rows, cosines[rows]


class Choice(NamedTuple):
    positives: np.ndarray  # rows of `Examples`
    negatives: np.ndarray


class Curation(Value):
    """The rule by which every site chooses its examples. Its concepts are the discovered ones, then the user's."""

    recipe: Recipe
    centres: Centres
    floors: Array | None = None  # (concepts,): the threshold, as the lowest typicality bin that is taken
    sizes: Array | None = None  # (concepts, 3): counts of positives, same-class and other-class negatives

    def __len__(self) -> int:
        return len(self.centres) + len(self.recipe.spec.own or ())

    def examples(self, site: Site) -> Examples:
        return Examples(site, self.recipe, self.centres)

    def histograms(self, examples: Examples) -> np.ndarray:
        fitted = (_bins(typicality[~examples.is_held_out[rows]]) for rows, typicality in examples.candidates)
        return np.array([np.bincount(bins, minlength=BINS) for bins in fitted])

    def pools(self, examples: Examples) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each concept: its positives, and the same-class and other-class pools that negatives are drawn from."""
        floors = floors_of(self.histograms(examples), self.recipe.spec.curated) if self.floors is None else self.floors
        taken = [
            rows[_bins(typical) >= floor] for (rows, typical), floor in zip(examples.candidates, floors, strict=True)
        ]
        found, classes = len(self.centres), self.centres.classes
        curated = np.concatenate(taken[:found])
        owners = np.repeat(np.arange(found), [len(rows) for rows in taken[:found]])
        pools = [
            (taken[n], curated[(classes[owners] == label) & (owners != n)], curated[classes[owners] != label])
            for n, label in enumerate(classes)
        ]
        for rows, own in zip(taken[found:], self.recipe.spec.own or (), strict=True):
            others = curated if own.prompt else examples.folders[own.against] if own.against else examples.whole
            pools.append((rows, rows[:0], np.setdiff1d(others, rows)))
        return pools

    def choices(self, examples: Examples) -> list[Choice]:
        """Each concept's positives, and the negatives that are drawn for it."""
        pools = self.pools(examples)
        rates = rates_of(_sizes(pools, examples) if self.sizes is None else self.sizes, self.recipe.spec.curated)

        def drawn(rows: np.ndarray, concept: int, pool: int) -> np.ndarray:
            return rows[examples.draws(rows, f"negative {concept}") < rates[concept, pool]]

        return [
            Choice(positives, np.concatenate([drawn(same_class_negatives, n, 0), drawn(other_class_negatives, n, 1)]))
            for n, (positives, same_class_negatives, other_class_negatives) in enumerate(pools)
        ]


def floors_of(histograms: np.ndarray, wanted: int) -> np.ndarray:
    """For each histogram, the highest bin with at least `wanted` examples in or above it, or else 0."""
    return ((histograms[:, ::-1].cumsum(axis=1) >= wanted).sum(axis=1) - 1).clip(min=0)


def rates_of(sizes: np.ndarray, min_negatives: int) -> np.ndarray:
    """The sampling rates (concepts, 2) of same-class and other-class negatives.

    They give as many negatives as positives, half from each pool. If one pool is short, the other makes up for it.
    """
    wanted, same_class_negatives, other_class_negatives = sizes[:, 0].clip(min=min_negatives), sizes[:, 1], sizes[:, 2]
    same_class = np.minimum(same_class_negatives, np.maximum(wanted / 2, wanted - other_class_negatives))
    return np.stack([same_class, wanted - same_class], axis=1) / sizes[:, 1:].clip(min=1)


@task("SpreadTypicality")
class HistogramTypicality(Task[Counts]):
    """Bins the typicality of each concept's candidates. Only that histogram leaves the site."""

    work: ClassVar[str] = "concepts"
    curation: Curation

    def run(self, site: Site) -> Counts:
        return Counts(counts=self.curation.histograms(self.curation.examples(site)))

    def zero(self) -> Counts:
        return Counts(counts=np.zeros((len(self.curation), BINS), np.int64))


@task("CountPools")
class CountPools(Task[Counts]):
    """Counts each concept's positives and its two pools of negatives. Only those three counts leave the site."""

    work: ClassVar[str] = "concepts"
    curation: Curation

    def run(self, site: Site) -> Counts:
        examples = self.curation.examples(site)
        return Counts(counts=_sizes(self.curation.pools(examples), examples))

    def zero(self) -> Counts:
        return Counts(counts=np.zeros((len(self.curation), 3), np.int64))


async def curate(fed: Federation, recipe: Recipe, centres: Centres) -> Curation:
    """Finds the rule for choosing examples. Exact CAVs take two rounds for it, and averaged ones none."""
    curation = Curation(recipe=recipe, centres=centres)
    if recipe.spec.cav == "averaged":
        return curation
    fed.announce("Choosing each concept's examples")
    histograms = (await fed.sum("typicality", HistogramTypicality(curation=curation))).counts
    curation = curation.model_copy(update={"floors": floors_of(histograms, recipe.spec.curated)})
    return curation.model_copy(update={"sizes": (await fed.sum("pools", CountPools(curation=curation))).counts})


def _bins(typicality: np.ndarray) -> np.ndarray:
    return ((typicality + 1) / 2 * BINS).astype(np.int64).clip(0, BINS - 1)


def _sizes(pools: list[tuple[np.ndarray, np.ndarray, np.ndarray]], examples: Examples) -> np.ndarray:
    sizes = [[np.count_nonzero(~examples.is_held_out[rows]) for rows in three] for three in pools]
    return np.array(sizes, np.int64)
