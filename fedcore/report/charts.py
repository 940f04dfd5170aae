"""Draws the report's charts. Each is an SVG of its own, so that a phone can stack them and keep them legible.

matplotlib is imported on first use, because the coordinator and the workers load the sections but draw nothing.
"""

import io
import warnings
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from fedcore.core.text import data_url

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BLUE, ORANGE, GREY = "#1f5fa8", "#c2571a", "#6b7280"
# Okabe and Ito's colours. Each series also has its own marker and dashes, for print and for those who see no colour.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999933"]
MAX_BARS, MAX_TICKS = 100, 12
MARKERS, DASHES = "os^DvPX*", ["-", "--", "-.", ":"]


class Svg(NamedTuple):
    """A drawn chart."""

    about: str  # its alternative text
    url: str


def panel(title: str, along: str | None = "round", size: tuple[float, float] = (4.6, 3.0)) -> "Axes":
    """Empty axes in the report's style. `along` names the x axis, which then counts in whole numbers."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    axes = Figure(figsize=size, layout="constrained").subplots()
    axes.set_title(title, loc="left", fontsize=11, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    if along:
        axes.set_xlabel(along)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(axis="y", alpha=0.25)
    return axes


def line(axes: "Axes", points: Iterable[tuple[int, float | None]], series: int | None = 0) -> None:
    """Draws a line in the style of series number `series`, or in grey if it is one of too many to tell apart."""
    known = {number: value for number, value in points if value is not None}
    if series is None:
        axes.plot(list(known), list(known.values()), color=f"{GREY}55")
        return
    style = {"color": COLOURS[series], "marker": MARKERS[series], "linestyle": DASHES[series % len(DASHES)]}
    axes.plot(list(known), list(known.values()), ms=4, markevery=1 + len(known) // 20, **style)  # type: ignore[arg-type]


def legend(axes: "Axes", names: Sequence[str], handles: Sequence[Any] = ()) -> None:
    """Names the first lines as plain text: matplotlib hides a label that starts with "_", and parses "$" as TeX."""
    short = [name if len(name) <= 24 else f"{name[:23]}…" for name in names]
    columns = 3 if max(map(len, short), default=0) <= 12 else 2
    (figure := axes.figure).set_figheight(figure.get_figheight() + 0.2 * -(-len(short) // columns))  # type: ignore[union-attr]
    handles = handles or axes.lines[: len(short)]
    drawn = figure.legend(handles, short, loc="outside lower center", ncols=columns, frameon=False)
    for text in drawn.get_texts():
        text.set(parse_math=False, fontsize=9)


def as_svg(axes: "Axes", about: str | None = None) -> Svg:
    import matplotlib

    stream = io.BytesIO()
    # The same run gives the same page. Text is left to the browser, which has fonts for every site's name.
    with matplotlib.rc_context({"svg.hashsalt": "fedcore", "svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        axes.figure.savefig(stream, format="svg", metadata={"Date": None})  # type: ignore[union-attr]
    return Svg(about or axes.get_title("left"), data_url("image/svg+xml", stream.getvalue()))


def mark_round(axes: "Axes", number: int) -> None:
    axes.axvline(number, color=GREY, linestyle=":", linewidth=1)


def plot_columns(title: str, kind: str, x_name: str, x: list[Any], series: dict[str, list[float | None]]) -> Svg:
    """A bar or line chart of a table's columns. All its texts are a user's, so none is parsed as TeX."""
    axes, is_scale = panel(title[:60], None), kind == "line" and all(isinstance(one, int | float) for one in x)
    x = x[:MAX_BARS] if kind == "bar" else x
    places, width = x if is_scale else range(len(x)), 0.8 / len(series)
    for index, values in enumerate(series.values()):
        points = [(place, value) for place, value in zip(places, values, strict=False) if value is not None]
        if kind == "line":
            line(axes, points, index)
        else:
            centres = [place - 0.4 + (index + 0.5) * width for place, _ in points]
            axes.bar(centres, [value for _, value in points], width, color=COLOURS[index])
    if not is_scale:
        ticks = range(0, len(x), 1 + len(x) // (MAX_TICKS + 1))
        labels = ["" if x[tick] is None else str(x[tick])[:16] for tick in ticks]
        axes.set_xticks(ticks, labels, parse_math=False, rotation=30, ha="right", fontsize=9)
    axes.set_xlabel(x_name[:60], parse_math=False)
    legend(axes, list(series), axes.containers)
    return as_svg(axes, title)
