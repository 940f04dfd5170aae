"""The report's training curves, as SVG."""

import io

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedcore.report.summary import Json

BLUE, ORANGE, GREY = "#1f5fa8", "#c2571a", "#6b7280"


def training_curves(train: Json) -> bytes:
    rounds = train["rounds"]
    validated = [record for record in rounds if record["val"]]
    figure = Figure(figsize=(10.5, 3.1), layout="constrained")
    quality, loss = figure.subplots(1, 2)
    marker = "o" if len(rounds) <= 30 else None
    loss.plot(
        [r["round"] for r in rounds],
        [r["trainLoss"] for r in rounds],
        color=GREY,
        marker=marker,
        ms=3,
        label="training",
    )
    for axes, key, label, colour in [
        (quality, "accuracy", "accuracy", BLUE),
        (quality, "macroF1", "macro-F1", ORANGE),
        (loss, "loss", "validation", BLUE),
    ]:
        values = [r["val"][key] for r in validated]
        axes.plot([r["round"] for r in validated], values, color=colour, marker=marker, ms=3, label=label)
    for axes, title in [(quality, "Validation"), (loss, "Loss")]:
        axes.axvline(train["bestRound"], color=GREY, linestyle=":", linewidth=1, label="best round")
        axes.set_title(title, loc="left")
        axes.set_xlabel("round")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
        axes.legend(frameon=False)
    quality.set_ylim(bottom=min(quality.get_ylim()[0], 0.9), top=1.005)  # or a tiny change would look like a leap
    loss.set_ylim(bottom=0)
    stream = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "fedcore"}):  # the same run gives the same page
        figure.savefig(stream, format="svg", metadata={"Date": None})
    return stream.getvalue()
