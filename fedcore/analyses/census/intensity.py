"""The sites agree on one intensity scale for deep images, which the model then carries.

Each patient has a range: from the darkest to the lightest value of their images, outliers aside. The sites add up
histograms of those ranges' ends, and the scale leaves out the lowest and the highest few. So neither a saturated pixel
nor a stray image decides it. The first bins are logarithmic, to take any unit, and later rounds refine them.

The histograms have no noise. With record-level differential privacy they therefore count validation images, which ε
does not cover. With site-level differential privacy they are not asked for.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Annotated, ClassVar, NamedTuple

import numpy as np

from fedcore.analyses.census.workflow import Census
from fedcore.core.values import Array, Value
from fedcore.data.intensity import IntensityScale
from fedcore.data.manifest import Example, Split
from fedcore.data.patients import patient_numbers
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site
from fedcore.protocol.sums import GROUPS, Bounds
from fedcore.protocol.tasks import Task, task
from fedcore.spec.experiment import Spec
from fedcore.spec.privacy import MAX_SECAGG_SITES

MAX_IMAGES = 256  # the most images that a site measures
TRIMMED = 0.05  # the share of patients whose range may pass each end of the scale
BINS, MAX_ROUNDS = 1024, 4
_POWERS = 2 ** np.linspace(-64, 64, BINS // 2)
FIRST_EDGES = np.concatenate([-_POWERS[::-1], [0], _POWERS])
# A patient whose range lies within FAINT_BAND of either end of the scale is nearly black or white. A warning is given
# if at least MAX_FAINT_SHARE of the patients are.
FAINT_BAND, MAX_FAINT_SHARE = 1 / 8, 0.1
SETTING = "spec.model.preprocessing.intensityScale"
ON_ITS_OWN = "so each is stretched on its own and loses its absolute values"


class RangeCounts(Value):
    """Histograms of the patients' darkest and lightest values."""

    patients: Annotated[int, GROUPS]
    lows: Annotated[Array, Bounds(0, MAX_IMAGES)]  # (bins,)
    highs: Annotated[Array, Bounds(0, MAX_IMAGES)]


@task("CountIntensities")
class CountIntensities(Task[RangeCounts]):
    """Histograms of the training patients' darkest and lightest values leave, protected as updates are.

    Each value is first averaged with its nearest, so that it rests on `leastGroup` patients (microaggregation).
    """

    work: ClassVar[str] = "train"
    split: ClassVar[Split] = "train"
    edges: Array  # (bins + 1,). A value beyond them counts in the first or the last bin.

    def run(self, site: Site) -> RangeCounts:
        ranges = site.remember(f"intensities {self.split}", lambda: _patients_ranges(site, self.split))
        if len(ranges) < site.least_patients:
            return self.zero()
        lows, highs = (self._histogram(_group_means(ends, site.least_patients)) for ends in ranges.T)
        return RangeCounts(patients=len(ranges), lows=lows, highs=highs)

    def zero(self) -> RangeCounts:
        nothing = np.zeros(len(self.edges) - 1, np.int64)
        return RangeCounts(patients=0, lows=nothing, highs=nothing)

    def _histogram(self, values: np.ndarray) -> np.ndarray:
        return np.histogram(values.clip(self.edges[0], self.edges[-1]), self.edges)[0]


@task("CountValidationIntensities")
class CountValidationIntensities(CountIntensities):
    """The same histograms leave, of validation patients."""

    work: ClassVar[str] = "evaluate"
    split: ClassVar[Split] = "val"


class Agreement(NamedTuple):
    scale: IntensityScale | None = None
    warning: str | None = None


async def agree_on_scale(fed: Federation, census: Census, spec: Spec) -> Agreement:
    """The scale for a new model of images. It takes no step unless the model will train on deep images."""
    if given := spec.model.preprocessing.intensity_scale:
        return Agreement(None if given == "perImage" else IntensityScale(low=given[0], high=given[1]))
    deep = [site for site in census.sites_with("train") if census.sites[site].has_deep_images]
    if not (deep and spec.train):
        return Agreement()
    if spec.privacy.noise_multiplier and spec.privacy.level == "site":
        return _without_one("Privacy at the level of a site allows no statistics of the deep images")
    counting = CountValidationIntensities if spec.privacy.noise_multiplier else CountIntensities
    sites = sorted(census.sites_with(counting.split), key=lambda site: site not in deep)[:MAX_SECAGG_SITES]
    fed.announce("Agreeing on an intensity scale")
    found = await _measured(fed.among(sites), counting) if sites else None
    return found or _without_one("Too few patients have deep images to measure them")


async def _measured(fed: Federation, counting: type[CountIntensities]) -> Agreement | None:
    """Narrows the scale down with finer bins in each round. None if the sites measured no patient."""
    edges = FIRST_EDGES
    for number in range(1, MAX_ROUNDS + 1):
        counts = await fed.sum(f"intensity.{number}", counting(edges=edges))
        if not counts.patients:
            return None
        trimmed = int(TRIMMED * counts.patients)
        first, last = _bin_after(counts.lows, trimmed), BINS - 1 - _bin_after(counts.highs[::-1], trimmed)
        first, last = min(first, last), max(first, last)
        scale = IntensityScale(low=edges[first], high=edges[last + 1])
        found = Agreement(scale, _warning_of_contrast(counts, edges, scale))
        if number > 1 and last - first >= BINS // 2:  # each end is now known to half a grey level
            break
        edges = np.linspace(scale.low, scale.high, BINS + 1)
    return found


def _bin_after(counts: np.ndarray, skipped: int) -> int:
    """The bin of the first value that follows the `skipped` ones."""
    return int(np.argmax(counts.cumsum() > skipped))


def _warning_of_contrast(counts: RangeCounts, edges: np.ndarray, scale: IntensityScale) -> str | None:
    places = ((edges[:-1] + edges[1:]) / 2 - scale.low) / (scale.high - scale.low)
    faint = counts.highs[places < FAINT_BAND].sum() + counts.lows[places > 1 - FAINT_BAND].sum()
    if faint < MAX_FAINT_SHARE * counts.patients:
        return None
    return (
        f"On the deep images' one scale, from {scale.low:g} to {scale.high:g}, those of {faint / counts.patients:.0%} "
        f"of the patients are nearly black or white. If their units differ, write {SETTING}: perImage."
    )


def _without_one(reason: str) -> Agreement:
    return Agreement(warning=f"{reason}, {ON_ITS_OWN}. For one scale, write {SETTING}: [LOW, HIGH].")


def _patients_ranges(site: Site, split: Split) -> np.ndarray:
    """(patients, 2): each one's darkest and lightest value, over a sample of the split's deep images."""
    measured = list(islice(_images_ranges(site, split), MAX_IMAGES))
    by_patient: dict[int, list[float]] = {}
    for patient, (_, ends) in zip(patient_numbers(example for example, _ in measured), measured, strict=True):
        by_patient.setdefault(patient, []).extend(ends)
    return np.array([(min(ends), max(ends)) for ends in by_patient.values()])


def _images_ranges(site: Site, split: Split) -> Iterator[tuple[Example, tuple[float, float]]]:
    examples = site.data.examples(split) if site.data.manifest.has_deep_images else []
    for done, example in enumerate(examples):
        site.progress(done, len(examples))
        if (image := site.data.deep_image(example)) and (ends := image.robust_range()):
            yield example, ends


def _group_means(values: np.ndarray, size: int) -> np.ndarray:
    """The values in order, each replaced by the mean of its group of at least `size` neighbours."""
    groups = np.array_split(np.sort(values), len(values) // size)
    return np.concatenate([np.full(len(group), group.mean()) for group in groups])
