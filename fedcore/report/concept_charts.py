"""The report's charts of concepts. Each has a panel for each class."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedcore.report.charts import ORANGE, SITE_COLOURS, as_svg
from fedcore.report.summary import Json

MOST_PANELS, FOLLOWED = 12, 5


def concept_map(classes: dict[str, Json], concepts: list[Json]) -> bytes:
    figure, names = Figure(layout="constrained"), {concept["id"]: concept["name"] for concept in concepts}
    for axes, name in _panels(figure, list(classes), 3, 1):
        counts = np.array(classes[name]["map"]["counts"], float)
        axes.imshow(np.sqrt(counts.T), "Blues", origin="lower", extent=(-1, 1, -1, 1), vmax=1.6 * counts.max() ** 0.5)
        written: list[tuple[float, float]] = []
        for concept, (x, y) in classes[name]["map"]["places"].items():
            axes.plot(x, y, "o", color=ORANGE, ms=4)
            if all(abs(x - left) > 0.5 or abs(y - low) > 0.07 for left, low in written):
                words = f"{concept.rpartition('/')[2]} {names.get(concept) or ''}"[:18]
                side = {"xytext": (0, 3), "textcoords": "offset points"}
                axes.annotate(words, (x, y), ha="center", fontsize=8, parse_math=False, **side)  # type: ignore[arg-type]
                written.append((x, y))
        axes.set(xticks=[], yticks=[])
    return as_svg(figure)


def clustering_curves(classes: dict[str, Json], concepts: list[Json]) -> bytes:
    """With one number of clusters there is no curve of silhouettes, so each concept's own is shown."""
    figure, shown = Figure(figsize=(10.5, 3.5), layout="constrained"), list(islice(classes, len(SITE_COLOURS)))
    (falling, silhouettes), has_choice = figure.subplots(1, 2), any(len(c["silhouettes"]) > 1 for c in classes.values())
    for name, colour in zip(shown, SITE_COLOURS, strict=False):
        scatter, by_size = (
            classes[name]["scatter"],
            {row["concepts"]: row["mean"] for row in classes[name]["silhouettes"]},
        )
        falling.plot(range(1, len(scatter) + 1), scatter, color=colour, marker="o" if len(scatter) < 5 else None)
        each = sorted(
            (c["silhouette"] for c in concepts if c["class"] == name and c["source"] == "found"), reverse=True
        )
        points = by_size if has_choice else dict(enumerate(each, 1))
        silhouettes.plot(list(points), list(points.values()), color=colour, marker="o", ms=3)
        if has_choice:
            silhouettes.plot(k := classes[name]["concepts"], by_size[k], "o", color=colour, ms=9, fillstyle="none")
    _dress(falling, "Mean squared distance to the centroid", "round of k-means")
    if has_choice:
        _dress(silhouettes, "Mean silhouette (the ring marks the choice)", "concepts in the class")
    else:
        _dress(silhouettes, "Each concept's silhouette", "concepts, the most distinct first")
    legend = figure.legend(falling.lines, [n[:30] for n in shown], loc="outside lower center", ncols=4, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return as_svg(figure)


def tcav_by_round(by_class: dict[str, list[Json]]) -> bytes:
    """Of each class's first concepts."""
    figure = Figure(layout="constrained")
    for axes, name in _panels(figure, [name for name in by_class if by_class[name]], 2, 0.5):
        concepts = by_class[name][:FOLLOWED]
        for concept, colour in zip(concepts, SITE_COLOURS, strict=False):
            points = {row["round"]: row["score"] for row in concept["tcavByRound"] if row["score"] is not None}
            axes.plot(list(points), list(points.values()), color=colour, marker="o", ms=3)
        words = [f"{concept['id'].rpartition('/')[2]} {concept['name'] or ''}"[:20] for concept in concepts]
        for text in axes.legend(axes.lines, words, loc="upper left", bbox_to_anchor=(1, 1), frameon=False).get_texts():
            text.set(parse_math=False, fontsize=9)
        axes.set_ylim(-0.04, 1.04)
        _dress(axes, name[:40], "round")
    return as_svg(figure)


def _panels(figure: Figure, names: list[str], columns: int, height: float) -> Iterator[tuple[Axes, str]]:
    """`height` is a share of a panel's width."""
    names = names[:MOST_PANELS]
    rows = math.ceil(len(names) / columns)
    figure.set_size_inches(10.5, rows * (0.3 + height * 10.5 / columns))
    for number, name in enumerate(names, 1):
        (axes := figure.add_subplot(rows, columns, number)).set_title(name[:40], loc="left", parse_math=False)
        yield axes, name


def _dress(axes: Axes, title: str, along: str) -> None:
    axes.set_title(title, loc="left", parse_math=False)
    axes.set_xlabel(along)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
