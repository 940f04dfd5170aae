"""Starts a run or a dry run on this machine, and prints a finished run's results."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedcore.cli.common import aligned, err, out, start_computing, stoppable
from fedcore.core.errors import FedcoreError, duration, listing
from fedcore.report.figures import in_words, leading_figures, named, validation_figures

if TYPE_CHECKING:
    from fedcore.local.sources import Sources
    from fedcore.models.classifier import Upload
    from fedcore.spec.experiment import Experiment

CHANGES = ("new", "drifted", "retired")


def print_outcome(folder: Path) -> None:
    from fedcore.analyses.attribution.section import best_reading
    from fedcore.analyses.concepts.section import images_with, largest_effects, small_but_decisive
    from fedcore.analyses.provenance.section import concept_shortcuts, is_traced, own_suspects, suspicion
    from fedcore.pipeline.privacy_section import unit_in
    from fedcore.runs.folder import read_summary
    from fedcore.runs.layout import MODEL, PRIVATE, REPORT, REVIEW

    summary = read_summary(folder)
    for warning in summary["warnings"]:
        err(f"Warning: {warning}")
    _print_metrics(summary)
    if reading := best_reading(summary):
        area, faithfulness = reading["deletionAuc"]["mean"], reading["faithfulness"]["mean"]
        method = summary["monitor"].get("method", "Grad-CAM")
        out(f"{method}'s deletion AUC {area:.3f}, faithfulness {faithfulness:+.3f}")
    lists = {"Small but decisive concepts": small_but_decisive, "Largest effects of stable concepts": largest_effects}
    for title, choose in lists.items():
        if concepts := choose(summary["concepts"]):
            out(f"{title}:")
        for concept in concepts:
            width = max(len(other["id"]) for other in concepts)
            where = listing((site for site, images in (concept["support"] or {}).items() if images), at_most=3)
            effect = f"{concept['effect']:+.2f} logits, {concept['area']:3.0%} of the image"
            name = f" ({concept['name']})" if concept["name"] else ""
            out(f"  {concept['id']:{width}}  {effect}, in {images_with(concept)} images{where and ' at '}{where}{name}")
    _print_dictionary(summary["dictionary"] or {})
    for shortcut in concept_shortcuts(summary):
        use = "taught the model to use it" if is_traced(summary) else "the model uses it"
        out(f"Shortcut to check: {shortcut['site']} holds {shortcut['concept']}, and {use}.")
    for suspect in own_suspects(summary):
        out(f"Labels to check: {suspicion(suspect, is_traced(summary))}")
    if (privacy := summary["privacy"])["epsilon"] is not None:
        outside = ", ".join(row["kind"] for row in privacy["outsideBudget"])
        spent = f"ε = {privacy['epsilon']:,.2f} at δ = {privacy['delta']:g}"
        out(f"Privacy: {spent}, for one {unit_in(privacy)}. Released outside it: {outside}.")
    out(f"Model:  {folder / MODEL}\nReport: {folder / REPORT}")
    if (review := folder / PRIVATE / REVIEW).exists():
        out(f"Labels: {review}")


def launch(experiment: "Experiment", sources: "Sources", folder: Path, upload: "Upload | None" = None) -> None:
    from fedcore.local.launch import run_locally
    from fedcore.local.progress import ProgressLine
    from fedcore.runs.layout import MODEL, SUMMARY_SO_FAR

    try:
        with stoppable("Stopped. The same command resumes."), ProgressLine() as progress:
            run_locally(experiment, sources, folder, progress, upload)
    finally:
        if (folder / SUMMARY_SO_FAR).exists():
            err(f'The model is in {folder / MODEL}, and "fedcore predict", "export" and "report" can use it already.')
    print_outcome(folder)


def log_to_mlflow(folder: Path, address: str | None) -> None:
    """Logs a run to MLflow if there is an address. A failure is only a warning, as the run itself is done."""
    from fedcore.runs.mlflow import log_run

    try:
        if address:
            err(f"It is the run {log_run(folder, address)} in MLflow.")
    except FedcoreError as error:
        err(f"Warning: {error}")


def print_sweep(runs: list[tuple[Path, dict[str, Any]]]) -> None:
    """Prints a sweep's validation figures. Choosing a run by its test figures would bias those upwards."""
    from fedcore.runs.comparison import setting_in_words
    from fedcore.runs.folder import read_summary

    rows = [["RUN", *runs[0][1], "BEST ROUND", "ITS VALIDATION"]]
    for folder, values in runs:
        summary = read_summary(folder)
        best = summary["train"]["bestRound"] if summary["train"] else 0
        val = {"task": summary["task"]} | ((best and summary["train"]["rounds"][best - 1]["val"]) or {})
        figures = ", ".join(f"{one.name} {one.of(val)}" for one in validation_figures(val))
        rows.append([str(folder), *map(setting_in_words, values.values()), str(best), figures or "–"])
    out(
        "\n".join(["", *aligned(rows), 'Choose by validation. "fedcore compare" tests two of them against each other.'])
    )


def print_estimate(experiment: "Experiment", sources: "Sources", upload: "Upload | None") -> None:
    from fedcore.local.launch import estimate_locally
    from fedcore.local.progress import ProgressLine

    start_computing()
    with stoppable("Stopped."), ProgressLine() as progress:
        seconds, memory, disk = estimate_locally(experiment, sources, progress, upload)
    for stage, time in [*seconds.items(), ("In all", sum(seconds.values()))]:
        out(f"{stage:24}{duration(time):>8}")
    out(f"{'Memory':24}{memory / 10**9:5.1f} GB\n{'Disk':24}{disk / 10**9:5.1f} GB")
    out("These are estimates for this machine, from a few examples. Nothing was run.")


def _print_metrics(summary: dict[str, Any]) -> None:
    """Prints the report's findings on the test, and then the figures that they leave out."""
    from fedcore.analyses.confounding import section as confounding
    from fedcore.analyses.evaluation.section import SECTION
    from fedcore.analyses.label_errors import section as label_errors
    from fedcore.analyses.shortcuts import repair_section
    from fedcore.analyses.shortcuts import section as shortcuts
    from fedcore.report.section import ordered_findings

    sections = (confounding.SECTION, repair_section.SECTION, shortcuts.SECTION, label_errors.SECTION, SECTION)
    for finding in ordered_findings(sections, summary):
        out(finding.sentence)
    if test := summary["test"]:
        best = f" (round {summary['train']['bestRound']})" if summary["train"] else ""
        out(f"Test {_second_figure(test)}{best}")
    if (undo := summary["undo"]) and undo["before"]:
        out(f"Before {undo['site']} was taken out: {in_words(undo['before'])}")
        out(f"With its updates only subtracted: {in_words(undo['subtracted'])}")
    if undo and not undo.get("retrained"):
        err("Undoing a site is an approximation. It does not guarantee that its data has left no trace.")
    if personalised := summary["personalised"]:
        out(f"With each site's own layers: {in_words(personalised)}")
    if external := summary["external"]:  # the findings give its accuracy only beside the test's
        out("At the held-out sites: " + (_second_figure(external) if test else in_words(external)))
    for baseline in summary["baselines"]:
        if baseline["kind"] != "federated" and baseline["test"]:
            out(f"{baseline['site'] + ' alone' if baseline['site'] else 'Centralised'}: {in_words(baseline['test'])}")


def _print_dictionary(dictionary: dict[str, Any]) -> None:
    if found := dictionary.get("completeness"):
        right = f"{found['accuracy']:.0%} of {found['images']} test images right"
        out(f"The concepts alone get {right}, and the model {found['modelAccuracy']:.0%}.")
    if changes := dictionary.get("changes"):
        kinds = {kind: [c["after"] or c["before"] for c in changes if c["status"] == kind] for kind in CHANGES}
        listed = "; ".join(f"{kind}: {listing(concepts)}" for kind, concepts in kinds.items() if concepts)
        out(f"Version {dictionary['version']} of the dictionary, {listed or 'with every concept as it was'}.")


def _second_figure(metrics: dict[str, Any]) -> str:
    """The second of a task's two leading figures, in words. The findings already give the first."""
    return named(leading_figures(metrics)[1], metrics)
