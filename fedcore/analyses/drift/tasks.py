"""The sites' tasks: two sums from which the drift reference is made, and the test of new data against it."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from fedcore.analyses.drift.reference import (
    EDGES,
    MIN_EXAMPLES,
    Drift,
    Gaussian,
    Moments,
    Reference,
    histogram_of,
)
from fedcore.core.errors import InputError
from fedcore.data.dataset import Dataset
from fedcore.data.manifest import SPLITS, Example, Progress, Split
from fedcore.data.patients import patient_numbers
from fedcore.models.classifier import Classifier
from fedcore.protocol.site import Site
from fedcore.protocol.sums import Counts
from fedcore.protocol.tasks import R, Task, task

MAX_TESTED = 1000  # patients in a set. More would not change the verdict, as a small shift is tolerated.


class ReferenceTask(Task[R]):
    work: ClassVar[str] = "reference"
    model: Classifier
    splits: list[Split]  # in the order in which the sample is taken from them
    patients: int  # the most at one site
    width: int

    def descriptors(self, site: Site) -> np.ndarray:
        """A descriptor for each sampled patient. There are none if the site has too few for its policy."""

        def computed() -> np.ndarray:
            examples = [one for split in self.splits for one in site.data.examples(split, classes=classes)]
            sample = site.sample(one_each(examples), self.patients)
            return described(self.model, site.data, sample, self.width, site.progress)

        classes = self.model.card.classes
        return site.remember(f"descriptors {self.splits} {self.patients} {self.width}", computed)


@task("SumDescriptors")
class SumDescriptors(ReferenceTask[Moments]):
    """The sum of the patients' descriptors and of their products leaves, and their mean if `with_site`."""

    with_site: bool

    def run(self, site: Site) -> Moments:
        return Moments.of(self.descriptors(site), self.with_site)

    def zero(self) -> Moments:
        return Moments.of(np.empty((0, self.width)), with_site=False)


@task("CountDistances")
class CountDistances(ReferenceTask[Counts]):
    """A histogram leaves, of how far the patients' descriptors lie from the pooled mean."""

    is_figure: ClassVar[bool] = True
    pooled: Gaussian

    def run(self, site: Site) -> Counts:
        return Counts(counts=histogram_of(self.pooled.held_out_distances(self.descriptors(site))))

    def zero(self) -> Counts:
        return Counts(counts=np.zeros(len(EDGES), np.int64))


@task("CheckForDrift")
class CheckForDrift(Task[Drift]):
    """Tests the site's new data. Two p-values leave, with the size of the shift and two counts. No descriptor does."""

    work: ClassVar[str] = "drift"
    model: Classifier
    reference: Reference

    def run(self, site: Site) -> Drift:
        least = max(MIN_EXAMPLES, site.least_patients)
        return drift_of(self.model, self.reference, site.data, site.progress, least)


def drift_of(model: Classifier, reference: Reference, data: Dataset, progress: Progress, least: int) -> Drift:
    """Tests one example of each patient, as the tests take their examples to be independent."""
    if len(examples := one_each(data.examples(*SPLITS))[:MAX_TESTED]) < least:
        raise InputError(f"The test for drift needs examples of {least} patients or more. Gather more, and try again.")
    return reference.test(described(model, data, examples, reference.width, progress))


def one_each(examples: Sequence[Example]) -> list[Example]:
    """Each patient's first example."""
    first: dict[int, Example] = {}
    for patient, example in zip(patient_numbers(examples), examples, strict=True):
        first.setdefault(patient, example)
    return list(first.values())


def described(
    model: Classifier, data: Dataset, examples: Sequence[Example], width: int, progress: Progress
) -> np.ndarray:
    """The first `width` numbers of each example's descriptor."""
    from fedcore.analyses.drift.descriptors import Describer

    describer, rows, card = Describer(model), np.empty((len(examples), width)), model.card
    for start in range(0, len(examples), describer.batch_size):
        progress(start, len(examples))
        batch = examples[start : start + describer.batch_size]
        prepared = np.stack([data.prepared(example, card.preparation) for example in batch])
        texts = [data.text(example) for example in batch] if card.reads_texts else None
        rows[start : start + len(batch)] = describer.of_batch(prepared, texts)[:, :width]
    return rows
