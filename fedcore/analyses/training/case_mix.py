"""Whether the sites' classes differ enough for a model to gain by recognising the site."""

from typing import ClassVar

import numpy as np

from fedcore.analyses.census.workflow import Census
from fedcore.core.values import Array
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site
from fedcore.protocol.sums import Counts
from fedcore.protocol.tasks import Task, task

SKEWED = 0.2  # a total variation distance: the share of a site's examples that would have to change class
ALPHA = 0.01


def are_skewed(counts: np.ndarray, pooled: np.ndarray) -> np.ndarray:
    """Whether each site lacks a class, alone has one, or is far from the pooled shares, beyond what chance explains.

    `counts` is (sites, classes). The sites that lack a class would train the model never to give it.
    """
    sizes, shares = counts.sum(axis=1, keepdims=True).clip(min=1), pooled / max(1, pooled.sum())
    by_chance = np.sqrt(shares * (1 - shares) / sizes)  # a standard error, which exceeds the mean deviation
    is_missing = (counts == 0) & ((1 - shares) ** sizes < ALPHA / len(shares))
    is_lone = (counts == pooled) & ((sizes / max(1, pooled.sum())) ** pooled < ALPHA / len(shares))
    return (is_missing | is_lone).any(axis=1) | (
        (np.abs(counts / sizes - shares) - by_chance).sum(axis=1) / 2 >= SKEWED
    )


@task("CompareCaseMix")
class CompareCaseMix(Task[Counts]):
    """The number of training examples in each class leaves or, given the totals, whether this site's are skewed."""

    work: ClassVar[str] = "evaluate"
    classes: list[str]
    pooled: Array | None = None

    def run(self, site: Site) -> Counts:
        labels = [example.label for example in site.data.examples("train", classes=self.classes)]
        counts = np.array([labels.count(name) for name in self.classes])
        return Counts(counts=counts if self.pooled is None else 1 * are_skewed(counts[None], self.pooled))

    def zero(self) -> Counts:
        return Counts(counts=np.zeros(len(self.classes) if self.pooled is None else 1, np.int64))


async def differ_in_classes(fed: Federation, census: Census, classes: list[str]) -> bool:
    """The census has the counts, unless secure aggregation hides them. Two secure sums then give the same answer."""
    if len(trainers := census.sites_with("train")) < 2:
        return False
    if not fed.protection.is_strict:
        counts = np.array([[census.sites[site].count_in(name, "train") for name in classes] for site in trainers])
        return bool(are_skewed(counts, counts.sum(axis=0)).any())
    if not (fed := fed.among(trainers)).can_mask:
        return False
    pooled = await fed.sum("case-mix.classes", CompareCaseMix(classes=classes))
    return bool((await fed.sum("case-mix.skewed", CompareCaseMix(classes=classes, pooled=pooled.counts))).counts[0])
