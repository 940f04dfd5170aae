"""The monitor's metrics for each round, and the warning when faithfulness falls while accuracy rises."""

import math
from collections.abc import Sequence
from statistics import StatisticsError, correlation, fmean
from typing import NamedTuple, Self

from fedcore.analyses.attribution.tasks import ProbeSums
from fedcore.core.values import Value

WINDOW = 3  # rounds that are averaged, as one round's metrics are noisy
MIN_RISE, MIN_FALL = 0.01, 0.05  # the rise in accuracy and the fall in faithfulness that a warning needs


class Spread(NamedTuple):
    mean: float
    std: float  # across images

    @classmethod
    def of(cls, count: int, total: float, squared: float) -> Self:
        mean = total / count
        return cls(mean, math.sqrt(max(0, squared / count - mean * mean)))


class SiteFaithfulness(NamedTuple):
    area: float
    faithfulness: float
    drift: float | None

    @classmethod
    def of(cls, sums: ProbeSums) -> Self:
        drift = sums.drift / sums.compared if sums.compared else None
        return cls(sums.area / sums.images, sums.faithfulness / sums.images, drift)


class RoundFaithfulness(Value):
    """The deletion AUC and faithfulness of one round's model, over all sites' probe images."""

    round: int  # 0 for a model that was not trained here
    accuracy: float | None  # on the validation images
    images: int
    area: Spread
    faithfulness: Spread
    sites: dict[str, SiteFaithfulness] | None  # None under secure aggregation

    @classmethod
    def of(cls, number: int, accuracy: float | None, total: ProbeSums, by_site: dict[str, ProbeSums] | None) -> Self:
        return cls(
            round=number,
            accuracy=accuracy,
            images=total.images,
            area=Spread.of(total.images, total.area, total.area_squared),
            faithfulness=Spread.of(total.images, total.faithfulness, total.faithfulness_squared),
            sites=by_site and {site: SiteFaithfulness.of(sums) for site, sums in by_site.items()},
        )


class Divergence(NamedTuple):
    fall: float
    message: str


def divergence(readings: Sequence[RoundFaithfulness]) -> Divergence | None:
    """A warning if the model is now more accurate than in some earlier rounds, yet clearly less faithful."""
    validated = [reading for reading in readings if reading.accuracy is not None]
    now, found = validated[-WINDOW:], []
    for start in range(len(validated) - 2 * WINDOW + 1):
        then = validated[start : start + WINDOW]
        before, after = (fmean(reading.accuracy or 0 for reading in part) for part in (then, now))
        high, low = (fmean(reading.faithfulness.mean for reading in part) for part in (then, now))
        # The same images are probed in every round, so averaging rounds does not shrink their sampling error.
        error = math.hypot(*(fmean(r.faithfulness.std / math.sqrt(r.images) for r in part) for part in (then, now)))
        if after - before >= MIN_RISE and high - low >= max(MIN_FALL, 2 * error):
            message = (
                f"From rounds {then[0].round}–{then[-1].round} to {now[0].round}–{now[-1].round}, accuracy rose from "
                f"{before:.1%} to {after:.1%} while faithfulness fell from {high:.2f} to {low:.2f}. The heatmaps "
                "explain less of what the model goes by: look at them, and consider monitor.checkpointWeight."
            )
            found.append(Divergence(high - low, message))
    return max(found, default=None)


def worst_divergence(readings: Sequence[RoundFaithfulness]) -> Divergence | None:
    """The largest `divergence` in any round of the run."""
    return max(filter(None, (divergence(readings[:end]) for end in range(len(readings) + 1))), default=None)


def correlation_with(readings: Sequence[RoundFaithfulness], scores: dict[int, float]) -> float | None:
    """The Pearson correlation, over the rounds, between faithfulness and each round's score."""
    pairs = [(reading.faithfulness.mean, scores[reading.round]) for reading in readings if reading.round in scores]
    try:
        return correlation(*zip(*pairs, strict=True)) if len(pairs) > 2 else None
    except StatisticsError:  # one of them never changed
        return None
