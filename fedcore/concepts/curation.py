"""Which specimens stand for each concept, and which it is set against.

For exact CAVs the choice must not depend on how the data is split. So one floor on typicality, found from summed
histograms, holds at every site, and negatives are drawn by their content's hash. For averaged CAVs, each site does
the same with its own numbers alone.
"""

from typing import ClassVar, NamedTuple

import numpy as np

from fedcore.concepts.centres import Centres
from fedcore.concepts.recipe import Recipe
from fedcore.concepts.specimens import Specimens
from fedcore.federation.site import Site
from fedcore.federation.steps import Federation
from fedcore.federation.sums import Counts
from fedcore.federation.tasks import Task, task
from fedcore.values import Array, Value

BINS = 2048  # of typicality, from -1 to 1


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

    def specimens(self, site: Site) -> Specimens:
        return Specimens(site, self.recipe, self.centres)

    def histograms(self, specimens: Specimens) -> np.ndarray:
        fitted = (_bins(typicality[~specimens.is_held_out[rows]]) for rows, typicality in specimens.candidates)
        return np.array([np.bincount(bins, minlength=BINS) for bins in fitted])

    def pools(self, specimens: Specimens) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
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

    def choices(self, specimens: Specimens) -> list[Choice]:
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


def _sizes(pools: list[tuple[np.ndarray, np.ndarray, np.ndarray]], specimens: Specimens) -> np.ndarray:
    sizes = [[np.count_nonzero(~specimens.is_held_out[rows]) for rows in three] for three in pools]
    return np.array(sizes, np.int64)
