"""The rounds of training in summary.json and in the report."""

from collections.abc import Iterator

from fedcore.analyses.census.section import of_participation
from fedcore.analyses.training.history import RoundRecord
from fedcore.core.values import Json
from fedcore.report.charts import Svg, as_svg, legend, line, mark_round, panel
from fedcore.report.section import Finding, ReportSection, Rows, rows_from


def of_round(number: int, record: RoundRecord) -> Json:
    return {
        "round": number,
        **of_participation(record.attendance),
        "learningRate": record.settings.learning_rate,
        "localEpochs": record.settings.local_epochs,
        "loss": record.settings.loss,
        "trainLoss": record.train_loss,
        "val": record.val and record.val.as_written(),
    }


def best_round(run: Json) -> int:
    """The round whose model the run kept, or 0 if it did not train."""
    return run["train"]["bestRound"] if run["train"] else 0


def _findings(run: Json) -> Iterator[Finding]:
    """The validation accuracy, which stands in while there is no test accuracy."""
    if not run["test"] and (train := run["train"]) and (val := train["rounds"][train["bestRound"] - 1]["val"]):
        examples, so_far = "images" if run["model"]["imageSize"] else "texts", " so far" * bool(run.get("soFar"))
        best = f"The best of {len(train['rounds'])} rounds{so_far}, round {train['bestRound']}"
        yield Finding(f"{best}, gets {val['accuracy']:.1%} of the validation {examples} right.", "training")


def _rounds(run: Json) -> Rows:
    counted = (
        one
        | {key: len(one[key]) for key in ("sites", "missing", "rejected")}
        | {f"val{k[0].upper()}{k[1:]}": v for k, v in (one["val"] or {}).items()}
        for one in (run["train"] or {}).get("rounds", [])
    )
    about = ["round", "sites", "missing", "rejected", "learningRate", "trainLoss"]
    return rows_from([*about, "valAccuracy", "valMacroF1", "valWeightedF1", "valLoss"], counted)


def _curves(train: Json) -> Iterator[Svg]:
    rounds, quality, loss = train["rounds"], panel("Validation"), panel("Loss")
    for axes, key, series in [(quality, "accuracy", 0), (quality, "macroF1", 1), (loss, "loss", 0)]:
        line(axes, ((record["round"], record["val"][key]) for record in rounds if record["val"]), series)
    if has_loss := rounds[0]["trainLoss"] is not None:
        line(loss, ((record["round"], record["trainLoss"]) for record in rounds), 1)
    quality.set_ylim(bottom=min(quality.get_ylim()[0], 0.9), top=1.005)  # or a tiny change would look like a leap
    loss.set_ylim(bottom=0)
    for axes, names in [(quality, ["accuracy", "macro-F1"]), (loss, ["validation", *["training"] * has_loss])]:
        mark_round(axes, train["bestRound"])
        legend(axes, [*names, "best round"])
    yield as_svg(quality, "Validation accuracy and macro-F1 by round")
    yield as_svg(loss, "Loss by round")


SECTION = ReportSection(
    "analyses/training/section.html.jinja",
    position=50,
    findings_position=30,
    findings=_findings,
    tables=lambda run: [("rounds", _rounds(run))],
    charts=lambda run: {"training": run["train"] and list(_curves(run["train"]))},
)
