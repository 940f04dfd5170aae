"""What the report's charts share. Each is an SVG of its own, so that a phone can stack them and keep them legible."""

import io
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedcore.core.text import data_url

BLUE, ORANGE, GREY = "#1f5fa8", "#c2571a", "#6b7280"
# Okabe and Ito's colours. Each series also has its own marker and dashes, for print and for those who see no colour.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999933"]
MARKERS, DASHES = "os^DvPX*", ["-", "--", "-.", ":"]


class Chart(NamedTuple):
    about: str
    url: str


def panel(title: str, along: str | None = "round", size: tuple[float, float] = (4.6, 3.0)) -> Axes:
    axes = Figure(figsize=size, layout="constrained").subplots()
    axes.set_title(title, loc="left", fontsize=11, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    if along:
        axes.set_xlabel(along)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(axis="y", alpha=0.25)
    return axes


def line(axes: Axes, points: Iterable[tuple[int, float | None]], series: int | None = 0) -> None:
    """With no `series`, it is one of too many to tell apart."""
    known = {number: value for number, value in points if value is not None}
    if series is None:
        axes.plot(list(known), list(known.values()), color=f"{GREY}55")
        return
    style = {"color": COLOURS[series], "marker": MARKERS[series], "linestyle": DASHES[series % len(DASHES)]}
    axes.plot(list(known), list(known.values()), ms=4, markevery=1 + len(known) // 20, **style)  # type: ignore[arg-type]


def legend(axes: Axes, names: Sequence[str]) -> None:
    """Of its first lines. By hand, as matplotlib hides a label that starts with "_", and reads "$" as mathematics."""
    short = [name if len(name) <= 24 else f"{name[:23]}…" for name in names]
    columns = 3 if max(map(len, short), default=0) <= 12 else 2
    (figure := axes.figure).set_figheight(figure.get_figheight() + 0.2 * -(-len(short) // columns))  # type: ignore[union-attr]
    drawn = figure.legend(axes.lines[: len(short)], short, loc="outside lower center", ncols=columns, frameon=False)
    for text in drawn.get_texts():
        text.set(parse_math=False, fontsize=9)


def chart(axes: Axes, about: str | None = None) -> Chart:
    stream = io.BytesIO()
    # The same run gives the same page. Text is left to the browser, which has fonts for every site's name.
    with matplotlib.rc_context({"svg.hashsalt": "fedcore", "svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        axes.figure.savefig(stream, format="svg", metadata={"Date": None})  # type: ignore[union-attr]
    return Chart(about or axes.get_title("left"), data_url("image/svg+xml", stream.getvalue()))
