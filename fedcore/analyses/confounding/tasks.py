"""The two tasks of the check for site confounding. Only the totals of their replies are used."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from fedcore.analyses.confounding.statistics import ClassShares, Contrast, Looks, SiteOnly, WithinSite, patient_means
from fedcore.analyses.evaluation.tasks import Evaluate
from fedcore.core.values import Array, Value
from fedcore.data import appearance
from fedcore.data.manifest import Example, Split
from fedcore.data.raster import picture_of
from fedcore.models.classifier import ModelConfig
from fedcore.models.predicting import problem_of
from fedcore.problems.cases import Cases
from fedcore.protocol.site import Site
from fedcore.protocol.tasks import R, Task, task

MAX_DESCRIBED = 400  # examples at a site, whose appearance is measured


class CaseMix(Value):
    classes: ClassShares
    looks: Looks


class Comparison(Value):
    site_only: SiteOnly
    within_site: WithinSite
    contrast: Contrast


class CaseMixTask(Task[R]):
    """A task that reads a site's class shares and appearance. With `site=None`, its methods give a sum's zero."""

    work: ClassVar[str] = "evaluate"
    card: ModelConfig
    described: list[Split]  # the splits whose appearance is measured

    def _labelled(self, examples: Sequence[Example]) -> Cases:
        return problem_of(self.card).unanswered(examples, self.card.classes)

    def class_shares(self, site: Site | None) -> ClassShares:
        """The class shares of the training examples, or of the test examples at a site that has none.

        A regression uses the validation examples instead, as nothing about its training values may leave without noise.
        """
        splits: tuple[Split, ...] = ("val" if self.card.task == "regression" else "train", "test")
        found = (site.data.examples(split, classes=self.card.classes) for split in splits) if site else iter(())
        return ClassShares.of(self._labelled(next(filter(None, found), [])).against_rest()[0])

    def appearance(self, site: Site | None) -> list[np.ndarray]:
        """For each stratum, a row for each patient. A stratum with too few for the site's policy has none."""
        examples = site.data.examples(*self.described, classes=self.card.classes)[:MAX_DESCRIBED] if site else []
        cases, values = self._labelled(examples), np.empty((0, len(statistics_of(self.card))))
        if site and examples:
            key = ["appearance", self.described, self.card.classes, self.card.preparation]
            values = site.data.stored(key, len(examples), (self._measured(site, example) for example in examples))
        by_stratum = (patient_means(values[rows], cases.patients[rows]) for rows in cases.strata().T)
        return [rows if site and len(rows) >= site.least_patients else rows[:0] for rows in by_stratum]

    def _measured(self, site: Site, example: Example) -> np.ndarray:
        if self.card.reads_texts:
            return appearance.of_text(site.data.text(example))
        return appearance.of_image(picture_of(site.data.prepared(example, self.card.preparation)))


@task("DescribeCaseMix")
class DescribeCaseMix(CaseMixTask[CaseMix]):
    """The count of each class leaves, and its summed appearance, such as brightness, colour and sharpness."""

    def run(self, site: Site) -> CaseMix:
        return CaseMix(classes=self.class_shares(site), looks=Looks.of(self.appearance(site)))

    def zero(self) -> CaseMix:
        return CaseMix(classes=self.class_shares(None), looks=Looks.of(self.appearance(None)))


@task("CompareWithSites")
class CompareWithSites(CaseMixTask[Comparison]):
    """Counts leave: of the site-only baseline's hits, of rightly ranked pairs, and of patients above the means."""

    test: Evaluate
    shares: Array  # of each class, at all sites together
    means: Array  # (strata, statistics) of appearance

    def run(self, site: Site) -> Comparison:
        return self._compared(self.test.cases(site)[1], site)

    def zero(self) -> Comparison:
        return self._compared(self._labelled([]), None)

    def _compared(self, cases: Cases, site: Site | None) -> Comparison:
        (is_positive, scores), own = cases.against_rest(), self.class_shares(site).shares
        return Comparison(
            site_only=SiteOnly.of(own, self.shares, is_positive, cases.patients, self.card.has_one_class),
            within_site=WithinSite.of(scores, is_positive, cases.patients),
            contrast=Contrast.of(self.appearance(site), self.means),
        )


def statistics_of(card: ModelConfig) -> tuple[str, ...]:
    return appearance.OF_TEXTS if card.reads_texts else appearance.OF_IMAGES
