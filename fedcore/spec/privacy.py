"""The Experiment's `privacy` section."""

from typing import Literal, Self

from pydantic import Field, model_validator

from fedcore.core.errors import InputError, listing
from fedcore.spec.sections import Section

MAX_SECAGG_SITES = 256  # the cost grows with the sites, as each masks its reply once for every other
Level = Literal["record", "site"]
# What a site sends only if its owner says so: its own updates without masks, and gradients on a few examples.
Consent = Literal["updates", "gradients"]


class PrivacySpec(Section):
    secure_aggregation: bool | None = None
    """By default a hub gets updates and other totals by secure aggregation, and per-site metrics in the clear. `true`
    hides those metrics too. `false`, the default of `fedcore run`, hides nothing, and needs each site's consent."""
    threshold: int | None = Field(None, ge=2, le=MAX_SECAGG_SITES)
    """The fewest sites whose sum may be revealed. It is never less than a majority of those asked, the default."""
    level: Level = "record"
    """The unit of differential privacy: a `record`, which is a patient with all their examples, or a whole `site`."""
    noise_multiplier: float = Field(0.0, ge=0, le=1000)
    """The noise's standard deviation, as a multiple of `clip`. Clipping and noise apply only above 0."""
    clip: float = Field(1.0, ge=1e-6, le=1e6)
    """The L2 norm to which each patient's gradient is clipped, or with `level: site`, each site's update."""
    delta: float = Field(1e-5, ge=1e-30, lt=1)
    """The δ for which ε is stated. Keep it well below 1 / the number of patients, or of sites."""
    cluster_noise_multiplier: float | None = Field(None, gt=0, le=1000)
    """The noise multiplier for concept discovery, which has no subsampling and so needs more. By default
    `noiseMultiplier`."""
    segments_per_image: int = Field(8, ge=1, le=1000)
    """With noise: how many of an image's segments count in concept discovery."""

    def threshold_among(self, sites: int) -> int:
        """The fewest replies from which a secure sum among so many sites may be unmasked."""
        return max(self.threshold or 2, sites // 2 + 1)

    @model_validator(mode="after")
    def _has_nothing_that_would_be_ignored(self) -> Self:
        self.refuse_unless(bool(self.secure_aggregation), "secureAggregation: true", "threshold")
        of_noise = ("cluster_noise_multiplier", "segments_per_image")
        self.refuse_unless(self.noise_multiplier > 0, "noiseMultiplier: 1", *of_noise)
        return self


class Spend(Section):
    """A privacy expenditure: `steps` steps of the Gaussian mechanism, each on a Poisson sample."""

    noise_multiplier: float = Field(gt=0)
    sample_rate: float = Field(1.0, gt=0, le=1)
    steps: int = Field(1, ge=1)


def check_fit_for_a_secure_sum(sites: list[str], privacy: PrivacySpec, doing: str) -> None:
    if len(sites) > MAX_SECAGG_SITES:
        raise InputError(f"A secure sum takes up to {MAX_SECAGG_SITES} sites, and {len(sites)} would {doing}.")
    if len(sites) < (threshold := privacy.threshold_among(len(sites))):
        raise InputError(
            f"A secure sum needs {threshold} sites, and only {listing(sites)} would {doing}. Add sites or data, or "
            "remove spec.privacy.secureAggregation."
        )
