"""The rounds of training in summary.json and in the report."""

from collections.abc import Iterator

from fedcore.analyses.census.section import of_participation
from fedcore.analyses.training.history import RoundRecord
from fedcore.core.errors import listing
from fedcore.core.values import Json
from fedcore.report.charts import Svg, as_svg, legend, line, mark_round, panel
from fedcore.report.figures import Figure, examples_in, figure_in, task_of, validation_figures
from fedcore.report.section import Finding, ReportSection, Rows, rows_from

VALIDATED = ["valAccuracy", "valMacroF1", "valWeightedF1", "valLoss", "valAuroc", "valKappa", "valMae", "valRmse"]
VALIDATED += ["valDice"]


def of_round(number: int, record: RoundRecord) -> Json:
    return {
        "round": number,
        **of_participation(record.attendance),
        "learningRate": record.settings.learning_rate,
        "localEpochs": record.settings.local_epochs,
        "loss": record.settings.loss,
        "trainLoss": record.train_loss,
        "val": record.val and record.val.as_written(),
        **({"valBySite": record.val_by_site} if record.val_by_site else {}),
    }


def best_round(run: Json) -> int:
    """The round whose model the run kept, or 0 if it did not train."""
    return run["train"]["bestRound"] if run["train"] else 0


def _findings(run: Json) -> Iterator[Finding]:
    """Says if training gained nothing. A validation figure stands in while there is no test figure."""
    if not (train := run["train"]):
        return
    rounds, so_far = len(train["rounds"]), " so far" * bool(run.get("soFar"))
    if not train["bestRound"]:
        metric = _selected_by(run).name
        sentence = f"No round of training{so_far} beat the starting model's validation {metric}, so that model is kept."
        yield Finding(sentence, "training", True)
    elif not run["test"] and (val := train["rounds"][train["bestRound"] - 1]["val"]) and len(val) > 1:
        examples = examples_in(run)
        best = f"The best of {rounds} rounds{so_far}, round {train['bestRound']}"
        main = validation_figures({"task": task_of(run), **val})[0]
        outcome = f"gets {main.of(val)} of the validation {examples} right"
        if task_of(run) != "multiclass":
            outcome = f"has a validation {main.name} of {main.of(val)}"
        yield Finding(f"{best}, {outcome}.", "training")


def _selected_by(run: Json) -> Figure:
    return figure_in(run, (run["train"] or {}).get("selectBy", "macroF1"))


def _rounds(run: Json) -> Rows:
    counted = [
        one
        | {key: len(one[key]) for key in ("sites", "missing", "rejected")}
        | {f"val{k[0].upper()}{k[1:]}": v for k, v in (one["val"] or {}).items()}
        for one in (run["train"] or {}).get("rounds", [])
    ]
    about = ["round", "sites", "missing", "rejected", "learningRate", "trainLoss"]
    return rows_from([*about, *(name for name in VALIDATED if any(name in one for one in counted))], counted)


def _curves(run: Json) -> Iterator[Svg]:
    train = run["train"]
    rounds, quality, loss = train["rounds"], panel("Validation"), panel("Loss")
    validated = [(0, train.get("startVal")), *((record["round"], record["val"]) for record in rounds)]
    usual = validation_figures({"task": task_of(run), **next((val for _, val in validated if val), {})})
    figures = [one for one in dict.fromkeys([*usual, _selected_by(run)]) if one.key != "loss"]
    shown = [one.key for one in figures]
    for axes, key, series in [*((quality, key, index) for index, key in enumerate(shown)), (loss, "loss", 0)]:
        line(axes, ((number, val.get(key)) for number, val in validated if val), series)
    if has_loss := rounds[0]["trainLoss"] is not None:
        line(loss, ((record["round"], record["trainLoss"]) for record in rounds), 1)
    if any(one.is_error for one in figures):  # or a tiny change would look like a leap
        quality.set_ylim(min(quality.get_ylim()[0], 0), 1.05 * quality.get_ylim()[1])
    else:
        quality.set_ylim(bottom=min(quality.get_ylim()[0], 0.9), top=1.005)
    loss.set_ylim(0, 1.05 * loss.get_ylim()[1])
    for axes, names in [
        (quality, [one.name for one in figures]),
        (loss, ["validation", *["training"] * has_loss]),
    ]:
        mark_round(axes, train["bestRound"])
        legend(axes, [*names, "best round"])
    yield as_svg(quality, f"Validation {listing(one.name for one in figures)} by round")
    yield as_svg(loss, "Loss by round")


SECTION = ReportSection(
    "analyses/training/section.html.jinja",
    position=50,
    findings_position=30,
    findings=_findings,
    tables=lambda run: [("rounds", _rounds(run))],
    variables=lambda run, _: {"selected_by": _selected_by(run)},
    charts=lambda run: {"training": run["train"] and list(_curves(run))},
)
