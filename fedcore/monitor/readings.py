"""The monitor's figures for a round, and what they say over the rounds."""

import math
from collections.abc import Sequence
from statistics import StatisticsError, correlation, fmean
from typing import NamedTuple, Self

from fedcore.bus.values import Value
from fedcore.monitor.tasks import ProbeSums

WINDOW = 3  # rounds that are averaged, as one round's figure is noisy
LEAST_RISE, LEAST_FALL = 0.01, 0.05  # of accuracy, and of faithfulness


class Spread(NamedTuple):
    mean: float
    std: float  # across images

    @classmethod
    def of(cls, count: int, total: float, squared: float) -> Self:
        mean = total / count
        return cls(mean, math.sqrt(max(0, squared / count - mean * mean)))


class SiteReading(NamedTuple):
    area: float
    faithfulness: float
    drift: float | None


class Reading(Value):
    round: int  # 0 for a model that was not trained here
    accuracy: float | None  # on the validation images
    images: int
    area: Spread
    faithfulness: Spread
    sites: dict[str, SiteReading]

    @classmethod
    def of(cls, number: int, accuracy: float | None, sums: dict[str, ProbeSums]) -> Self:
        images, parts = sum(part.images for part in sums.values()), sums.values()
        return cls(
            round=number,
            accuracy=accuracy,
            images=images,
            area=Spread.of(images, sum(p.area for p in parts), sum(p.area_squared for p in parts)),
            faithfulness=Spread.of(
                images, sum(p.faithfulness for p in parts), sum(p.faithfulness_squared for p in parts)
            ),
            sites={
                site: SiteReading(
                    p.area / p.images, p.faithfulness / p.images, p.drift / p.compared if p.compared else None
                )
                for site, p in sums.items()
            },
        )


class Divergence(NamedTuple):
    fall: float
    message: str


def divergence(readings: Sequence[Reading]) -> Divergence | None:
    """Is the model now more accurate than at some earlier time, and yet clearly less faithful?"""
    validated = [reading for reading in readings if reading.accuracy is not None]
    now, found = validated[-WINDOW:], []
    for start in range(len(validated) - 2 * WINDOW + 1):
        then = validated[start : start + WINDOW]
        was, is_ = (fmean(reading.accuracy or 0 for reading in part) for part in (then, now))
        high, low = (fmean(reading.faithfulness.mean for reading in part) for part in (then, now))
        # The same images are probed in every round, so averaging rounds does not shrink their sampling error.
        error = math.hypot(*(fmean(r.faithfulness.std / math.sqrt(r.images) for r in part) for part in (then, now)))
        if is_ - was >= LEAST_RISE and high - low >= max(LEAST_FALL, 2 * error):
            message = (
                f"From rounds {then[0].round}–{then[-1].round} to {now[0].round}–{now[-1].round}, accuracy rose from "
                f"{was:.1%} to {is_:.1%} while faithfulness fell from {high:.2f} to {low:.2f}. The heatmaps explain "
                "less of what the model goes by: look at them, and consider monitor.checkpointWeight."
            )
            found.append(Divergence(high - low, message))
    return max(found, default=None)


def worst_divergence(readings: Sequence[Reading]) -> Divergence | None:
    return max(filter(None, (divergence(readings[:end]) for end in range(len(readings) + 1))), default=None)


def correlation_with(readings: Sequence[Reading], scores: dict[int, float]) -> float | None:
    """Pearson's, over the rounds, between faithfulness and each round's score."""
    pairs = [(reading.faithfulness.mean, scores[reading.round]) for reading in readings if reading.round in scores]
    try:
        return correlation(*zip(*pairs, strict=True)) if len(pairs) > 2 else None
    except StatisticsError:  # one of them never changed
        return None
