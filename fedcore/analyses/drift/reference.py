"""The drift reference: a Gaussian over the descriptors of a sample of a run's patients, and the two tests against it.

One input is unfamiliar if its Mahalanobis distance is beyond nearly all of those patients'. A set has drifted if its
mean differs by Hotelling's test, or if many of its inputs are unfamiliar. docs/explanation/drift.md gives the reasons.
"""

from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from safetensors import SafetensorError

from fedcore.core.errors import DamagedFileError
from fedcore.core.values import Array, Json, Value
from fedcore.models.tensor_files import read_tensor_file, write_tensor_file
from fedcore.protocol.sums import Bounds

FILE, FORMAT = "drift-reference.safetensors", 1
MAX_WIDTH = 71  # of a descriptor
PATIENTS_PER_NUMBER = 3  # the fewest for each dimension, so that the covariance is sound and singles nobody out
MIN_PATIENTS = 24  # in a reference
MIN_EXAMPLES = 10  # in a set that is tested, and at a site whose own mean counts
MIN_VARIANCE = 1e-5  # about that of one grey level, for a number that never varied, such as the colour of X-rays
EDGES = np.geomspace(0.25, 256, 161)  # of the histogram of squared distances per number
RARE = 0.02  # the share of familiar inputs that may be flagged
LEVEL = 0.005  # of each of the two tests
TOLERANCE = 0.01  # a shift of the mean that is not drift, as a share of the variance among patients
MAX_UNFAMILIAR = 0.1  # the share of a set that is not drift


def width_for(patients: int) -> int:
    """How many of a descriptor's numbers a reference of so many patients uses."""
    return min(MAX_WIDTH, patients // PATIENTS_PER_NUMBER)


class Moments(Value):
    """Sums over patients of their descriptors, and over sites of their mean descriptors."""

    patients: Annotated[int, Bounds(low=0)]
    sums: Array  # (width,)
    products: Array  # (width, width)
    sites: Annotated[int, Bounds(0, 1)]  # whose means count
    site_sums: Array
    site_products: Array
    site_noise: Annotated[float, Bounds(0, 1)]  # one over a site's patients

    @classmethod
    def of(cls, rows: np.ndarray, with_site: bool) -> Self:
        """One site's sums, from a descriptor for each patient. Its own mean counts only `with_site`."""
        counts = with_site and len(rows) >= MIN_EXAMPLES
        mean = rows.mean(axis=0) if counts else np.zeros(rows.shape[1])
        return cls(
            patients=len(rows),
            sums=rows.sum(axis=0),
            products=rows.T @ rows,
            sites=int(counts),
            site_sums=mean,
            site_products=np.outer(mean, mean),
            site_noise=1 / len(rows) if counts else 0.0,
        )

    def gaussian(self, width: int) -> "Gaussian":
        """The mean and covariance of the descriptors' first `width` numbers."""
        mean = self.sums[:width] / self.patients
        scatter = self.products[:width, :width] - self.patients * np.outer(mean, mean)
        covariance = scatter / (self.patients - 1) + MIN_VARIANCE * np.eye(width)
        return Gaussian(patients=self.patients, mean=mean, covariance=covariance)

    def among_sites(self, pooled: "Gaussian") -> tuple[np.ndarray, float]:
        """The covariance of a site's mean about the pooled one, and that mean's sampling noise as 1 / patients.

        Both are shrunk by the share of the spread that is only sampling noise, so sites that are alike count as one.
        """
        width = len(pooled.mean)
        if self.sites < 2:
            return np.zeros((width, width)), 0
        centre, noise = self.site_sums[:width] / self.sites, self.site_noise / self.sites
        spread = self.site_products[:width, :width] / self.sites - np.outer(centre, centre)
        observed = np.trace(np.linalg.solve(pooled.covariance, spread)) / width * self.sites / (self.sites - 1)
        real = 1 - noise / max(observed, noise)
        return real * (spread + np.outer(centre - pooled.mean, centre - pooled.mean)), real * noise


class Gaussian(Value):
    patients: int
    mean: Array  # (width,)
    covariance: Array  # (width, width)

    def distances(self, rows: np.ndarray) -> np.ndarray:
        """Each descriptor's squared Mahalanobis distance, divided by the width. A typical one is about 1."""
        offsets = rows[:, : len(self.mean)] - self.mean
        return (offsets * np.linalg.solve(self.covariance, offsets.T).T).mean(axis=1)

    def held_out_distances(self, rows: np.ndarray) -> np.ndarray:
        """The distance that each of its own patients would have, had it been left out (by Sherman and Morrison)."""
        count, width = self.patients, len(self.mean)
        leverage = np.minimum(self.distances(rows) * width * count / (count - 1) ** 2, 1 - 1e-9)
        return count * (count - 2) / (count - 1) * leverage / (1 - leverage) / width


def histogram_of(distances: np.ndarray) -> np.ndarray:
    """The number of distances up to each of the `EDGES`, and above the one before it."""
    return np.bincount(np.searchsorted(EDGES[:-1], distances), minlength=len(EDGES))


class Drift(Value):
    """The outcome of testing a set of examples."""

    examples: Annotated[int, Bounds(low=0)]
    shift: float  # the Mahalanobis distance of their mean, in standard deviations among patients
    shift_p: Annotated[float, Bounds(0, 1)]
    unfamiliar: Annotated[int, Bounds(low=0)]
    unfamiliar_p: Annotated[float, Bounds(0, 1)]

    @property
    def p(self) -> float:
        """The p-value of the two tests together, with Bonferroni's correction."""
        return min(1.0, 2 * self.shift_p, 2 * self.unfamiliar_p)

    @property
    def drifted(self) -> bool:
        return self.p < 2 * LEVEL

    def as_written(self) -> Json:
        return {"drifted": self.drifted, "p": self.p, **self.model_dump(include={"examples", "shift", "unfamiliar"})}


class Reference(Value):
    """What a run's data looked like, and the distance beyond which an input is unfamiliar."""

    format: Literal[1] = 1
    pooled: Gaussian
    among_sites: Array  # (width, width)
    site_noise: float
    threshold: float  # the largest distance of a familiar input
    beyond: int  # how many of the reference's own patients are beyond it

    @classmethod
    def of(cls, moments: Moments, pooled: Gaussian, histogram: np.ndarray) -> Self:
        above = histogram.sum() - histogram.cumsum()
        edge = int(np.argmax(above <= max(0, RARE * (histogram.sum() + 1) - 1)))
        among_sites, noise = moments.among_sites(pooled)
        return cls(
            pooled=pooled, among_sites=among_sites, site_noise=noise, threshold=EDGES[edge], beyond=int(above[edge])
        )

    @property
    def width(self) -> int:
        return len(self.pooled.mean)

    def are_unfamiliar(self, rows: np.ndarray) -> np.ndarray:
        return ~(self.pooled.distances(rows) <= self.threshold)  # so that NaN is unfamiliar too

    def test(self, rows: np.ndarray) -> Drift:
        """Tests whether the descriptors could be those of new patients of one of the run's sites, or of several."""
        from scipy import stats

        pooled, count, width = self.pooled, len(rows), self.width
        offset, unfamiliar = rows.mean(axis=0)[:width] - pooled.mean, int(self.are_unfamiliar(rows).sum())
        # If the set is from one of the sites, its own covariance is a guess at that site's, unless the set is small.
        own = (count * np.cov(rows[:, :width].T) + width * pooled.covariance) / (count + width)
        by_chance = (1 / count + self.site_noise) * own + self.among_sites
        by_chance += (1 / pooled.patients + TOLERANCE) * pooled.covariance
        hotelling, freedom = offset @ np.linalg.solve(by_chance, offset), pooled.patients - width
        # The threshold is an order statistic, so the number of new examples beyond it is beta-binomial.
        tails = (
            stats.betabinom.sf(unfamiliar - 1, count, self.beyond + 1, pooled.patients - self.beyond),
            stats.binom.sf(unfamiliar - 1, count, MAX_UNFAMILIAR),
        )
        return Drift(
            examples=count,
            shift=float(np.sqrt(offset @ np.linalg.solve(pooled.covariance, offset))),
            shift_p=float(stats.f.sf(hotelling * freedom / (width * (pooled.patients - 1)), width, freedom)),
            unfamiliar=unfamiliar,
            unfamiliar_p=float(np.clip(max(tails), 0, 1)),
        )

    def save(self, path: Path) -> None:
        arrays = {"mean": self.pooled.mean, "covariance": self.pooled.covariance, "amongSites": self.among_sites}
        about = {"patients": self.pooled.patients, "threshold": self.threshold, "beyond": self.beyond}
        write_tensor_file(path, arrays, {"format": FORMAT, "siteNoise": self.site_noise, **about})

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            arrays, about = read_tensor_file(path, path, FORMAT)
            pooled = Gaussian(patients=about.pop("patients"), mean=arrays["mean"], covariance=arrays["covariance"])
            return cls(pooled=pooled, among_sites=arrays["amongSites"], site_noise=about.pop("siteNoise"), **about)
        except (SafetensorError, KeyError, TypeError, ValueError):
            raise DamagedFileError(path, "it is not a drift reference") from None
