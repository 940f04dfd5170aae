"""The report's charts of concepts."""

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from fedcore.core.values import Json
from fedcore.report.charts import COLOURS, ORANGE, Svg, as_svg, legend, line, panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_PANELS, MAX_CURVES = 12, 5
SHADES = 12


def concept_maps(classes: dict[str, Json], concepts: list[Json]) -> Iterator[Svg]:
    """For each class, its concepts over the 2-D histogram of its segments. Labels that would overlap are left out."""
    names = {concept["id"]: concept["name"] for concept in concepts}
    for name, clustered in islice(classes.items(), MAX_PANELS):
        axes, counts = panel(name[:40], None, (3.5, 3.7)), np.array(clustered["map"]["counts"], float)
        _shade_cells(axes, counts)
        written: list[tuple[float, float]] = []
        for concept, (x, y) in clustered["map"]["places"].items():
            axes.plot(x, y, "o", color=ORANGE, ms=4)
            if all(abs(x - left) > 0.5 or abs(y - low) > 0.07 for left, low in written):
                words = f"{concept.rpartition('/')[2]} {names.get(concept) or ''}"[:18]
                side = {"xytext": (0, 3), "textcoords": "offset points"}
                axes.annotate(words, (x, y), ha="center", fontsize=8, parse_math=False, **side)  # type: ignore[arg-type]
                written.append((x, y))
        axes.set(xticks=[], yticks=[])
        axes.spines[:].set_visible(True)
        yield as_svg(axes, f"The segments and concepts of {name} in two dimensions")


def clustering_curves(classes: dict[str, Json], concepts: list[Json]) -> Iterator[Svg]:
    """The k-means objective by round, and the silhouette by k. If only one k was tried, each concept's silhouette."""
    shown = list(islice(classes, len(COLOURS)))
    objective = panel("Mean squared distance to the centroid", "round of k-means")
    if has_choice := any(len(clustered["silhouettes"]) > 1 for clustered in classes.values()):
        silhouettes = panel("Mean silhouette (the ring marks the choice)", "concepts in the class")
    else:
        silhouettes = panel("Each concept's silhouette", "concepts, the most distinct first")
    by_size = {name: {row["concepts"]: row["mean"] for row in classes[name]["silhouettes"]} for name in shown}
    for series, name in enumerate(shown):
        line(objective, enumerate(classes[name]["scatter"], 1), series)
        each = [one["silhouette"] for one in concepts if one["class"] == name and one["silhouette"] is not None]
        line(silhouettes, by_size[name].items() if has_choice else enumerate(sorted(each, reverse=True), 1), series)
    for name, colour in zip(shown if has_choice else [], COLOURS, strict=False):
        silhouettes.plot(k := classes[name]["concepts"], by_size[name][k], "o", color=colour, ms=10, fillstyle="none")
    for axes in [objective, silhouettes] if any(by_size.values()) else [objective]:
        legend(axes, shown)
        yield as_svg(axes)


def tcav_by_round(by_class: dict[str, list[Json]]) -> Iterator[Svg]:
    """The TCAV scores of each class's first concepts over the rounds of training."""
    for name in islice(filter(by_class.get, by_class), MAX_PANELS):
        axes, concepts = panel(name[:40]), by_class[name][:MAX_CURVES]
        for series, concept in enumerate(concepts):
            line(axes, ((row["round"], row["score"]) for row in concept["tcavByRound"]), series)
        legend(axes, [f"{concept['id'].rpartition('/')[2]} {concept['name'] or ''}" for concept in concepts])
        axes.set_ylim(-0.04, 1.04)
        yield as_svg(axes, f"TCAV scores of {name} by training round")


def _shade_cells(axes: "Axes", counts: np.ndarray) -> None:
    """Draws a histogram over the square from -1 to 1 as shapes, so that the safe report holds no bitmap at all."""
    from matplotlib import colormaps
    from matplotlib.patches import PathPatch
    from matplotlib.path import Path

    axes.set(xlim=(-1, 1), ylim=(-1, 1), aspect="equal", facecolor=colormaps["Blues"](0.0))
    shades = np.ceil(SHADES * np.sqrt(counts / max(1, counts.max())))
    corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
    for shade in np.unique(shades[shades > 0]):
        squares = 2 * (np.argwhere(shades == shade)[:, None] + corners) / counts.shape - 1
        colour = colormaps["Blues"](shade / SHADES / 1.6)
        axes.add_patch(PathPatch(Path.make_compound_path_from_polys(squares), facecolor=colour, linewidth=0))
