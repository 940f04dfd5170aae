"""The geometry of the console's charts, which a template draws as SVG. That is quick enough for a live page."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fedcore.console.history import Curve, RunHistory
from fedcore.core.values import Json
from fedcore.report.charts import COLOURS
from fedcore.report.figures import FIGURES, Figure, validation_figures

LEFT, RIGHT, TOP, BOTTOM = 52, 388, 10, 186  # of the plot, in a picture of 400 by 220
INK, DASHES = "#1c2330", ["", "6 3", "2 3", "8 3 2 3"]
SITE_COLOURS = [colour for colour in COLOURS if colour != "#000000"]
MAX_DOTTED = 30  # rounds. A longer curve has a dot only at its end.


class Series(NamedTuple):
    name: str
    curve: Curve
    colour: str
    dashes: str = ""
    is_main: bool = False


class Axis(NamedTuple):
    """A linear scale. Calling it maps a value to its coordinate in the picture."""

    low: float
    high: float
    start: float  # where `low` lies in the picture
    end: float

    def __call__(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    def ticks(self, min_step: float = 0) -> list[float]:
        """About five evenly spaced ticks, whose step is 1, 2 or 5 times a power of ten."""
        rough = (self.high - self.low) / 5
        steps = (factor * 10 ** math.floor(math.log10(rough)) for factor in (1, 2, 5, 10))
        step = max(min_step, next(step for step in steps if step >= rough))
        return [step * times for times in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


class Chart(NamedTuple):
    title: str
    style: str  # of its numbers
    series: list[Series]
    band: tuple[Curve, Curve] | None  # the 10th and the 90th percentile of the sites' curves
    x: Axis
    y: Axis

    def points(self, curve: Curve) -> list[tuple[float, float]]:
        return [(self.x(number), self.y(value)) for number, value in curve.items()]

    def line(self, curve: Curve) -> str:
        return " ".join(f"{x},{y}" for x, y in self.points(curve))

    def dots(self, curve: Curve) -> list[tuple[float, float]]:
        return self.points(curve)[0 if self.x.high <= MAX_DOTTED else -1 :]

    def outline_of_band(self) -> str:
        return f"{self.line(self.band[0])} {self.line(dict(reversed(self.band[1].items())))}" if self.band else ""

    @property
    def rounds(self) -> list[tuple[float, str]]:
        return [(tick, f"{tick:.0f}") for tick in self.x.ticks(min_step=1)]

    @property
    def labels(self) -> list[str]:
        return [f"{100 * tick:.4g}%" if self.style.endswith("%") else f"{tick:.4g}" for tick in self.y.ticks()]

    @property
    def in_words(self) -> str:
        latest = ((one.name, *list(one.curve.items())[-1]) for one in self.series)
        return f"{self.title}. " + " ".join(
            f"{name}: {value:{self.style}} in round {at}." for name, at, value in latest
        )


def curves_by_site(history: RunHistory, sought: str) -> list[Chart]:
    """A line for each site whose name has the `sought` text. Too many for that are drawn as a band."""
    sites = sorted({site for by_site in history.site_curves.values() for site in by_site})
    matching = [site for site in sites if sought.casefold() in site.casefold()]
    drawn = matching[: len(SITE_COLOURS)] if sought or len(sites) <= len(SITE_COLOURS) else []
    charts = []
    for tag, title, figure in _plotted([history]):
        by_site = history.site_curves.get(tag, {})
        own = (
            Series(site, by_site[site], SITE_COLOURS[at], DASHES[1 + at % 3])
            for at, site in enumerate(drawn)
            if site in by_site
        )
        band = _middle_of(by_site.values()) if len(by_site) > len(SITE_COLOURS) else None
        charts.append(_chart(title, figure, [*own, Series("All sites", history.curves[tag], INK, is_main=True)], band))
    return list(filter(None, charts))


def curves_by_run(histories: dict[str, RunHistory]) -> list[Chart]:
    charts = []
    for tag, title, figure in _plotted(list(histories.values())):
        series = [
            Series(name, history.curves.get(tag, {}), COLOURS[at], DASHES[at], is_main=True)
            for at, (name, history) in enumerate(histories.items())
        ]
        charts.append(_chart(title, figure, series, None))
    return list(filter(None, charts))


def concept_map(concepts: list[Json]) -> Json | None:
    """Each concept's effect against its area. One at the top left is small and yet decisive."""
    if not (measured := [one for one in concepts if one["effect"] is not None]):
        return None
    x = Axis(0, 1.1 * max(0.01, *(one["area"] for one in measured)), LEFT, RIGHT)
    y = _axis_for([0, *(one["effect"] for one in measured)])
    labels = {
        "areas": [(tick, f"{100 * tick:.3g}%") for tick in x.ticks()],
        "effects": [f"{at:.3g}" for at in y.ticks()],
    }
    return {"x": x, "y": y, **labels, "dots": [(x(one["area"]), y(one["effect"]), one) for one in measured]}


def _plotted(histories: list[RunHistory]) -> Iterator[tuple[str, str, Figure]]:
    tags = {tag for history in histories for tag in history.curves}
    val = {"task": histories[0].task} | {tag.removeprefix("val/"): 0 for tag in tags if tag.startswith("val/")}
    plots = [(f"val/{one.key}", f"Validation {one.name}", one) for one in (*validation_figures(val), FIGURES["loss"])]
    return (plot for plot in (*plots, ("train/loss", "Training loss", FIGURES["loss"])) if plot[0] in tags)


def _chart(title: str, figure: Figure, series: list[Series], band: tuple[Curve, Curve] | None) -> Chart | None:
    finite = (one._replace(curve={at: y for at, y in one.curve.items() if math.isfinite(y)}) for one in series)
    if not (series := [one for one in finite if one.curve]):
        return None
    curves = [*(one.curve for one in series), *(band or ())]
    x = Axis(1, max(2, *(number for curve in curves for number in curve)), LEFT + 8, RIGHT - 8)
    return Chart(title, figure.style, series, band, x, _axis_for([y for curve in curves for y in curve.values()]))


def _axis_for(values: list[float]) -> Axis:
    low, high = min(values), max(values)
    margin = max(0.06 * (high - low), 0.01 * abs(high), 1e-3)
    return Axis(low - margin, high + margin, BOTTOM, TOP)


def _middle_of(curves: Iterable[Curve]) -> tuple[Curve, Curve]:
    """In each round, the 10th and the 90th percentile of the sites' values."""
    by_round: dict[int, list[float]] = {}
    for curve in curves:
        for number, value in curve.items():
            by_round.setdefault(number, []).append(value)
    ranked = {number: np.sort(by_round[number]) for number in sorted(by_round)}
    low, high = ({at: float(own[round(share * (len(own) - 1))]) for at, own in ranked.items()} for share in (0.1, 0.9))
    return low, high
