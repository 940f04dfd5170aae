"""All that a site could fit a CAV on: its segments, then its segmented images whole, then the users' examples.

Which specimens stand for each concept, and which it is set against.

For exact CAVs the choice must not depend on how the data is split. So one floor on typicality, found from summed
histograms, holds at every site, and negatives are drawn by their content's hash. For averaged CAVs, each site does
the same with its own numbers alone.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from fedcore.analyses.concepts.kmeans import Centres
from fedcore.analyses.concepts.microaggregation import first_groups, group_means
from fedcore.analyses.concepts.naming import built_in_vocabulary
from fedcore.analyses.concepts.recipe import Recipe
from fedcore.analyses.concepts.segmentation.collection import collection_of, image_groups
from fedcore.analyses.concepts.segmentation.masks import isolated
from fedcore.core.values import Array, Value
from fedcore.data.class_names import class_key
from fedcore.data.manifest import Example, uniform
from fedcore.data.preprocessing import ResizeCrop
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site
from fedcore.protocol.sums import Counts
from fedcore.protocol.tasks import Task, task

HELD_OUT = 0.2  # of the patients, or of the groups: no CAV is fitted on them, so that they can test it
AMONG_THE_BEST = 3  # a segment fits a prompt only if fewer words of the built-in vocabulary fit it better
AT_ONCE = 16
BINS = 2048  # of typicality, from -1 to 1


def examples_in(site: Site, folder: str) -> list[Example]:
    return [example for example in site.data.manifest.concept_examples if class_key(example.label) == class_key(folder)]


class Examples:
    """Every set of rows that it gives is made of whole `groups`, each of which is numbered by its first row."""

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
        self._places = np.concatenate([segments.places, np.full(len(self._examples), -1)])

    @property
    def units(self) -> np.ndarray:
        """What the significance test shuffles whole: images, or else groups, which reach across images."""
        return self.images if self._site.least_patients == 1 else self.groups

    @cached_property
    def is_held_out(self) -> np.ndarray:
        if self._site.least_patients > 1:
            return self.draws(np.arange(len(self.groups)), "cav") < HELD_OUT
        segmented = len(self._segments.examples)
        names = [e.unit for e in self._examples[:segmented]] + [e.digest for e in self._examples[segmented:]]
        return (np.array([uniform(name, "cav") for name in names]) < HELD_OUT)[self.images]

    @cached_property
    def candidates(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each concept, the found ones first: its rows, the most typical first, and how typical, from -1 to 1."""
        segments, centres = self._segments, self._centres
        members = segments.members(centres, self._spec.most_per_site)
        found = [(rows, segments.cosines(centres, concept, rows)) for concept, rows in enumerate(members)]
        for own in self._spec.own or ():
            if own.prompt:
                found.append(self._fitting(own.prompt))
            else:
                found.append((self.folders[own.name], np.ones(len(self.folders[own.name]))))
        return found

    def draws(self, rows: np.ndarray, purpose: str) -> np.ndarray:
        """From 0 to 1, one for each group. They go by content, and so are the same wherever an image lies."""
        names = (f"{self._examples[self.images[row]].digest}/{self._places[row]}" for row in self.groups[rows])
        return np.array([uniform(name, purpose) for name in names])

    def framed(self, rows: np.ndarray, framing: ResizeCrop) -> Iterator[np.ndarray]:
        """Batches of the sorted `rows`, as the model is to see them. A segment is never cropped further."""
        are_segments, uncropped = self._places[rows] >= 0, ResizeCrop(size=framing.size)
        for _, image, masks in self._segments.by_image(rows[are_segments]):
            yield np.stack([uncropped(isolated(image, mask, self._spec.isolate)) for mask in masks])
        whole = self.images[rows[~are_segments]]
        for start in range(0, len(whole), AT_ONCE):
            self._site.progress(start, len(whole))
            yield np.stack([framing(self._site.data.image(self._examples[n])) for n in whole[start : start + AT_ONCE]])

    def _fitting(self, prompt: str) -> tuple[np.ndarray, np.ndarray]:
        segments, rivals = self._segments, self._segments.text_vectors(built_in_vocabulary())
        if not len(segments.images):
            return segments.images, np.empty(0)
        seen = group_means(segments.image_text_vectors(np.arange(len(segments.images))), segments.groups)
        cosines = (seen @ segments.text_vectors([prompt])[0])[segments.groups]
        fits = (seen @ rivals.T > cosines[:, None] + 1e-5).sum(axis=1) < AMONG_THE_BEST
        rows = np.flatnonzero(fits[segments.groups])
        rows = first_groups(rows[np.argsort(-cosines[rows], kind="stable")], segments.groups, self._spec.most_per_site)
        return rows, cosines[rows]


class Choice(NamedTuple):
    positives: np.ndarray  # rows of the specimens
    negatives: np.ndarray


class Curation(Value):
    """Its concepts are the found ones, and then the user's own."""

    recipe: Recipe
    centres: Centres
    floors: Array | None = None  # (concepts,): the lowest bin that is taken
    sizes: Array | None = None  # (concepts, 3): the numbers of positives, of kin and of strangers

    def __len__(self) -> int:
        return len(self.centres) + len(self.recipe.spec.own or ())

    def specimens(self, site: Site) -> Examples:
        return Examples(site, self.recipe, self.centres)

    def histograms(self, specimens: Examples) -> np.ndarray:
        fitted = (_bins(typicality[~specimens.is_held_out[rows]]) for rows, typicality in specimens.candidates)
        return np.array([np.bincount(bins, minlength=BINS) for bins in fitted])

    def pools(self, specimens: Examples) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each concept: its positives, and the kin and strangers from which its negatives are drawn."""
        floors = floors_of(self.histograms(specimens), self.recipe.spec.curated) if self.floors is None else self.floors
        taken = [
            rows[_bins(typical) >= floor] for (rows, typical), floor in zip(specimens.candidates, floors, strict=True)
        ]
        found, classes = len(self.centres), self.centres.classes
        curated = np.concatenate(taken[:found])
        owners = np.repeat(np.arange(found), [len(rows) for rows in taken[:found]])
        pools = [
            (taken[n], curated[(classes[owners] == label) & (owners != n)], curated[classes[owners] != label])
            for n, label in enumerate(classes)
        ]
        for rows, own in zip(taken[found:], self.recipe.spec.own or (), strict=True):
            others = curated if own.prompt else specimens.folders[own.against] if own.against else specimens.whole
            pools.append((rows, rows[:0], np.setdiff1d(others, rows)))
        return pools

    def choices(self, specimens: Examples) -> list[Choice]:
        pools = self.pools(specimens)
        rates = rates_of(_sizes(pools, specimens) if self.sizes is None else self.sizes, self.recipe.spec.curated)

        def drawn(rows: np.ndarray, concept: int, pool: int) -> np.ndarray:
            return rows[specimens.draws(rows, f"negative {concept}") < rates[concept, pool]]

        return [
            Choice(positives, np.concatenate([drawn(kin, n, 0), drawn(strangers, n, 1)]))
            for n, (positives, kin, strangers) in enumerate(pools)
        ]


def floors_of(histograms: np.ndarray, wanted: int) -> np.ndarray:
    """The highest bins from which on there are so many, or else 0."""
    return ((histograms[:, ::-1].cumsum(axis=1) >= wanted).sum(axis=1) - 1).clip(min=0)


def rates_of(sizes: np.ndarray, fewest: int) -> np.ndarray:
    """(concepts, 2): for as many negatives as positives, half kin and half strangers. Either makes up for the other."""
    wanted, kin, strangers = sizes[:, 0].clip(min=fewest), sizes[:, 1], sizes[:, 2]
    of_kin = np.minimum(kin, np.maximum(wanted / 2, wanted - strangers))
    return np.stack([of_kin, wanted - of_kin], axis=1) / sizes[:, 1:].clip(min=1)


@task("SpreadTypicality")
class SpreadTypicality(Task[Counts]):
    """For each concept, a histogram of how typical its members are leaves."""

    work: ClassVar[str] = "concepts"
    curation: Curation

    def run(self, site: Site) -> Counts:
        return Counts(counts=self.curation.histograms(self.curation.specimens(site)))

    def zero(self) -> Counts:
        return Counts(counts=np.zeros((len(self.curation), BINS), np.int64))


@task("CountPools")
class CountPools(Task[Counts]):
    """For each concept, three counts leave."""

    work: ClassVar[str] = "concepts"
    curation: Curation

    def run(self, site: Site) -> Counts:
        specimens = self.curation.specimens(site)
        return Counts(counts=_sizes(self.curation.pools(specimens), specimens))

    def zero(self) -> Counts:
        return Counts(counts=np.zeros((len(self.curation), 3), np.int64))


async def curate(fed: Federation, recipe: Recipe, centres: Centres) -> Curation:
    curation = Curation(recipe=recipe, centres=centres)
    if recipe.spec.cav == "averaged":
        return curation
    fed.announce("Choosing each concept's examples")
    histograms = (await fed.sum("typicality", SpreadTypicality(curation=curation))).counts
    curation = curation.model_copy(update={"floors": floors_of(histograms, recipe.spec.curated)})
    return curation.model_copy(update={"sizes": (await fed.sum("pools", CountPools(curation=curation))).counts})


def _bins(typicality: np.ndarray) -> np.ndarray:
    return ((typicality + 1) / 2 * BINS).astype(np.int64).clip(0, BINS - 1)


def _sizes(pools: list[tuple[np.ndarray, np.ndarray, np.ndarray]], specimens: Examples) -> np.ndarray:
    sizes = [[np.count_nonzero(~specimens.is_held_out[rows]) for rows in three] for three in pools]
    return np.array(sizes, np.int64)
