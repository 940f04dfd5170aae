"""The report's charts of training, the monitor and who took part."""

from collections import Counter
from collections.abc import Iterator

from matplotlib.axes import Axes

from fedcore.core.values import Json
from fedcore.report.charts import BLUE, COLOURS, GREY, ORANGE, Chart, chart, legend, line, panel

MAX_ROWS = 40  # of the timeline
FATES = {"sites": ("counted", "o", BLUE), "missing": ("missing", "x", ORANGE), "rejected": ("rejected", "^", "black")}


def training_curves(train: Json) -> Iterator[Chart]:
    rounds, quality, loss = train["rounds"], panel("Validation"), panel("Loss")
    for axes, key, series in [(quality, "accuracy", 0), (quality, "macroF1", 1), (loss, "loss", 0)]:
        line(axes, ((record["round"], record["val"][key]) for record in rounds if record["val"]), series)
    if has_loss := rounds[0]["trainLoss"] is not None:
        line(loss, ((record["round"], record["trainLoss"]) for record in rounds), 1)
    quality.set_ylim(bottom=min(quality.get_ylim()[0], 0.9), top=1.005)  # or a tiny change would look like a leap
    loss.set_ylim(bottom=0)
    for axes, names in [(quality, ["accuracy", "macro-F1"]), (loss, ["validation", *["training"] * has_loss])]:
        _mark_best(axes, train["bestRound"])
        legend(axes, [*names, "best round"])
    yield chart(quality, "Validation accuracy and macro-F1 by round")
    yield chart(loss, "Loss by round")


def monitor_curves(rounds: list[Json], best_round: int) -> Iterator[Chart]:
    for key, title in [
        ("faithfulness", "Faithfulness (higher is better)"),
        ("deletionAuc", "Deletion AUC (lower is better)"),
    ]:
        line(axes := panel(title), ((reading["round"], reading[key]["mean"]) for reading in rounds))
        low, high = ([reading[key]["mean"] + side * reading[key]["std"] for reading in rounds] for side in (-1, 1))
        axes.fill_between([reading["round"] for reading in rounds], low, high, color=BLUE, alpha=0.15, linewidth=0)
        axes.axhline(0, color=GREY, linewidth=0.8) if key == "faithfulness" else axes.set_ylim(0, 1)
        _mark_best(axes, best_round)
        yield chart(axes)
    sites = sorted({site for reading in rounds for site in reading["bySite"] or ()})[:100]
    for key, title in [
        ("faithfulness", "Faithfulness at each site"),
        ("drift", "Drift of each site's heatmaps"),
    ] * bool(sites):
        axes, is_legible = panel(title), len(sites) <= len(COLOURS)
        for index, site in enumerate(sites):
            points = ((one["round"], one["bySite"][site][key]) for one in rounds if site in one["bySite"])
            line(axes, points, index if is_legible else None)
        if is_legible:
            legend(axes, sites)
        axes.axhline(0, color=GREY, linewidth=0.8)
        _mark_best(axes, best_round)
        yield chart(axes)


def reliability_diagram(bins: list[Json]) -> Chart:
    axes, most = panel("", None, (3.6, 3.4)), max(row["images"] for row in bins)
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
    sizes = [6 + 200 * row["images"] / most for row in bins]
    axes.scatter([row["confidence"] for row in bins], [row["accuracy"] for row in bins], sizes, BLUE, clip_on=False)
    axes.set(xlabel="confidence", ylabel="share that is right", xlim=(0, 1.03), ylim=(0, 1.03))
    return chart(axes, "The share of right answers against the model's confidence")


def timeline(rounds: list[Json]) -> Chart:
    """Of many sites, those that lapsed most often."""
    lapses = Counter(site for record in rounds for site in record["reasons"])
    asked = {site for record in rounds for fate in FATES for site in record[fate]}
    shown = sorted(sorted(asked, key=lambda site: (-lapses[site], site))[:MAX_ROWS], key=lambda site: (len(site), site))
    rows, title = {site: row for row, site in enumerate(shown)}, "Each site's update in each round of training"
    axes = panel(
        title if len(shown) == len(asked) else f"{len(shown)} of the {len(asked):,} sites",
        size=(4.6, 1.1 + 0.22 * len(rows)),
    )
    for fate, (_, marker, colour) in FATES.items():
        places = [(record["round"], rows[site]) for record in rounds for site in record[fate] if site in rows]
        size = 6 if fate != "sites" else max(1.5, min(6, 150 / len(rounds)))
        axes.plot([x for x, _ in places], [y for _, y in places], marker, color=colour, ms=size)
    axes.set_yticks(list(rows.values()), [site[:16] for site in rows], parse_math=False)
    axes.set(xlim=(0.5, len(rounds) + 0.5), ylim=(len(rows) - 0.5, -0.5))
    legend(axes, [name for name, _, _ in FATES.values()])
    return chart(axes, title)


def _mark_best(axes: Axes, best_round: int) -> None:
    axes.axvline(best_round, color=GREY, linestyle=":", linewidth=1)
