"""Formats predictions, heatmaps and traces for the commands: as rows of JSON, and as text."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedcore.core.errors import listing

if TYPE_CHECKING:
    from fedcore.analyses.provenance.rankings import Trace
    from fedcore.models.classifier import ModelConfig
    from fedcore.runs.inference import Heatmap, Prediction

Row = dict[str, Any]
SHOWN = 5  # classes, concepts, sites or layers, for each input


def row_of(found: "Prediction", config: "ModelConfig") -> Row:
    answer = {"label": found.label, "labels": found.labels, "value": found.value, "interval": found.interval}
    row = {
        "input": found.input,
        **answer,
        "probabilities": found.probabilities or None,
        "predictionSet": found.prediction_set,
        "millilitres" if config.reads_volumes else "pixels": found.sizes,
        "unfamiliar": found.unfamiliar,
    }
    return {name: part for name, part in row.items() if part is not None}


def heatmap_fields(found: "Heatmap", picture: Path) -> Row:
    scores = {"deletionAuc": found.deletion_auc, "faithfulness": found.faithfulness}
    return {"explained": found.label, "heatmap": str(picture), "map": found.map.tolist(), **scores}


def in_words(row: Row) -> str:
    words = f"{_shortened(row['input'])}: {_answer_in_words(row)}"
    if row.get("unfamiliar"):
        words += "  UNFAMILIAR: it is unlike the training data, so do not rely on this."
    if "predictionSet" in row:
        words += f"  Prediction set: {listing(row['predictionSet']) or 'empty'}"
    if "heatmap" not in row:
        return "  ".join([words, *(row[file] for file in ("mask", "overlay") if file in row)])
    import numpy as np

    metrics = f"deletion AUC {row['deletionAuc']:.3f}, faithfulness {row['faithfulness']:+.3f}"
    remark = metrics if np.any(row["map"]) else "empty, as no region speaks for that class"
    lines = [words, f"  Heatmap for {row['explained']}: {row['heatmap']}  ({remark})"]
    for one in row.get("concepts", [])[:SHOWN]:
        name = f" ({one['name']})" if one["name"] else ""
        lines.append(f"  Concept {one['id']}{name}: {one['effect']:+.2f} logits, {one['area']:.0%} of the image")
    return "\n".join(lines)


def _answer_in_words(row: Row) -> str:
    for unit, style in (("pixels", ",.0f"), ("millilitres", ",.2f")):
        if unit in row:
            return ", ".join(f"structure {name} has {size:{style}} {unit}" for name, size in row[unit].items())
    if "value" in row:
        ends = " to ".join(f"{end:,.4g}" for end in row.get("interval", ()))
        return f"{row['value']:,.4g}" + f"  (prediction interval: {ends})" * bool(ends)
    top = sorted(row["probabilities"].items(), key=lambda item: -item[1])[:SHOWN]
    answer = row["label"] if "label" in row else ", ".join(row["labels"]) or "no label"
    return f"{answer}  ({', '.join(f'{name} {probability:.3f}' for name, probability in top)})"


def _shortened(name: str) -> str:
    """Shortens a long text to one line. A file's name stays whole."""
    return textwrap.shorten(name, 80, placeholder=" …") if len(name.split()) > 12 else name


def trace_in_words(trace: "Trace") -> str:
    lines = [f"{_shortened(trace.input)}: {trace.label}", sites_in_words(trace)]
    if parts := trace.sites[0].layers:
        largest = sorted(parts, key=lambda layer: -abs(parts[layer]))[:SHOWN]
        lines.append(f"  {trace.sites[0].site} by layer: {', '.join(f'{one} {parts[one]:+.3f}' for one in largest)}")
    return "\n".join(lines)


def sites_in_words(trace: "Trace") -> str:
    shown, rest = trace.sites[:SHOWN], len(trace.sites) - SHOWN
    width = max(len(one.site) for one in shown)
    lines = [f"  {one.site:{width}}  {one.share:4.0%}  ({one.score:+.2f})" for one in shown]
    lines += [f"  and {rest} more sites"] * (rest > 0)
    if trace.change and trace.remainder and abs(trace.remainder) > max(0.02 * abs(trace.change), 0.01):
        lines.append(f"  {trace.remainder:+.2f} of the change of {trace.change:+.2f} logits belongs to no one site.")
    return "\n".join(lines if trace.conclusive else [*lines, "  Inconclusive: no site stands out."])
