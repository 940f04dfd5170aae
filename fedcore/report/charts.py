"""The report's charts, as SVG."""

import io
import warnings
from collections.abc import Iterable

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedcore.report.summary import Json

BLUE, ORANGE, GREY = "#1f5fa8", "#c2571a", "#6b7280"
SITE_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000", "#999933"]


def training_curves(train: Json) -> bytes:
    rounds, figure = train["rounds"], Figure(figsize=(10.5, 3.1), layout="constrained")
    quality, loss = figure.subplots(1, 2)
    _line(loss, ((record["round"], record["trainLoss"]) for record in rounds), GREY, "training")
    for axes, key, label, colour in [
        (quality, "accuracy", "accuracy", BLUE),
        (quality, "macroF1", "macro-F1", ORANGE),
        (loss, "loss", "validation", BLUE),
    ]:
        _line(axes, ((record["round"], record["val"][key]) for record in rounds if record["val"]), colour, label)
    for axes, title in [(quality, "Validation"), (loss, "Loss")]:
        axes.axvline(train["bestRound"], color=GREY, linestyle=":", linewidth=1, label="best round")
        _by_round(axes, title)
        axes.legend(frameon=False)
    quality.set_ylim(bottom=min(quality.get_ylim()[0], 0.9), top=1.005)  # or a tiny change would look like a leap
    loss.set_ylim(bottom=0)
    return as_svg(figure)


def monitor_curves(rounds: list[Json], best_round: int) -> bytes:
    figure, numbers = Figure(figsize=(10.5, 5.8), layout="constrained"), [reading["round"] for reading in rounds]
    (faithfulness, area), (by_site, drift) = figure.subplots(2, 2)
    for axes, key in [(faithfulness, "faithfulness"), (area, "deletionAuc")]:
        _line(axes, ((reading["round"], reading[key]["mean"]) for reading in rounds), BLUE)
        edges = ([reading[key]["mean"] + side * reading[key]["std"] for reading in rounds] for side in (-1, 1))
        axes.fill_between(numbers, *edges, color=BLUE, alpha=0.15, linewidth=0)
    sites = sorted({site for reading in rounds for site in reading["bySite"]})
    is_legible = len(sites) <= len(SITE_COLOURS)
    for index, site in enumerate(sites[:100]):
        for axes, key in [(by_site, "faithfulness"), (drift, "drift")]:
            points = ((r["round"], r["bySite"][site][key]) for r in rounds if site in r["bySite"])
            _line(axes, points, SITE_COLOURS[index] if is_legible else f"{GREY}55")
    if is_legible:  # by hand, as matplotlib hides a label that starts with "_", and reads "$" as mathematics
        legend = figure.legend(
            by_site.lines, [site[:30] for site in sites], loc="outside lower center", ncols=4, frameon=False
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    for axes, title in [
        (faithfulness, "Faithfulness (higher is better)"),
        (area, "Deletion AUC (lower is better)"),
        (by_site, "Faithfulness at each site"),
        (drift, "Drift of each site's heatmaps"),
    ]:
        axes.axvline(best_round, color=GREY, linestyle=":", linewidth=1)
        _by_round(axes, title)
    for axes in (faithfulness, by_site):
        axes.axhline(0, color=GREY, linewidth=0.8)
    area.set_ylim(0, 1)
    drift.set_ylim(bottom=0)
    return as_svg(figure)


def reliability_diagram(bins: list[Json]) -> bytes:
    figure = Figure(figsize=(3.6, 3.4), layout="constrained")
    axes, most = figure.subplots(), max(row["images"] for row in bins)
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
    sizes = [6 + 200 * row["images"] / most for row in bins]
    axes.scatter([row["confidence"] for row in bins], [row["accuracy"] for row in bins], sizes, BLUE, clip_on=False)
    axes.set(xlabel="confidence", ylabel="share that is right", xlim=(0, 1.03), ylim=(0, 1.03))
    axes.spines[["top", "right"]].set_visible(False)
    return as_svg(figure)


def _line(axes: Axes, points: Iterable[tuple[int, float | None]], colour: str, label: str | None = None) -> None:
    known = {number: value for number, value in points if value is not None}
    marker = "o" if len(known) <= 30 else None
    axes.plot(list(known), list(known.values()), color=colour, marker=marker, ms=3, label=label)


def _by_round(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left")
    axes.set_xlabel("round")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)


def as_svg(figure: Figure) -> bytes:
    stream = io.BytesIO()
    # The same run gives the same page. Text is left to the browser, which has fonts for every site's name.
    with matplotlib.rc_context({"svg.hashsalt": "fedcore", "svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(stream, format="svg", metadata={"Date": None})
    return stream.getvalue()
