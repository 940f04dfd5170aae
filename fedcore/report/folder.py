"""Writes and reads the run folder. Nothing in it depends on where it lies, so it can be moved."""

import json
from pathlib import Path

from pydantic import ValidationError

from fedcore.bus.messages import Plotted
from fedcore.bus.subjects import token
from fedcore.concepts import dictionary
from fedcore.errors import InputError
from fedcore.files import write_whole
from fedcore.handing_back import HOME, Home
from fedcore.models.classifier import Classifier
from fedcore.models.personal import save_personal, with_personal
from fedcore.report.concepts import picture_file
from fedcore.report.readings import heatmap_files
from fedcore.report.summary import FORMAT, Local, summarise, with_every_field
from fedcore.results import Results
from fedcore.spec.experiment import Experiment
from fedcore.spec.loading import experiment_yaml, load_experiment
from fedcore.values import Json

SUMMARY, MODEL, REPORT = "summary.json", "model.safetensors", "report.html"
EXPERIMENT, FINAL, PERSONAL = "experiment.yaml", "final.safetensors", "personal.safetensors"
SITES, TABLES = "sites", "tables"
EVENTS = "tensorboard/events.out.tfevents.fedcore"


def write_run_folder(results: Results, folder: Path, local: Local | None = None) -> None:
    write_whole(folder / EXPERIMENT, experiment_yaml(results.experiment))
    results.model.save(folder / MODEL)
    if results.training:
        results.model.with_weights(results.training.final).save(folder / FINAL)
        if results.training.personal:
            save_personal(results.training.personal, folder / PERSONAL)
    for file, jpeg in heatmap_files(results.monitored) if results.monitored else []:
        write_whole(folder / file, jpeg)
    if results.findings:
        results.findings.dictionary.save(folder / dictionary.FILE)
        for number, concept in enumerate(results.findings.concepts):
            for rank, (_, jpeg) in enumerate(concept.gallery):
                write_whole(folder / picture_file(number, rank), jpeg)
    if results.provenance:
        results.provenance.whole_run.save(folder / contributions_file(None))
        for number, updates in results.provenance.rounds:
            updates.save(folder / contributions_file(number))
    summary = summarise(results, local)
    _write_report(summary, folder)
    write_summary(summary, folder)  # last: it marks the run finished


def write_report_so_far(results: Results, standing: Json, folder: Path, local: Local | None) -> None:
    _write_page(summarise(results, local) | standing, folder, experiment_yaml(results.experiment))


def write_summary(summary: Json, folder: Path) -> None:
    write_whole(folder / SUMMARY, json.dumps(summary, indent=1, ensure_ascii=False))


def plot_round(plotted: Plotted, folder: Path) -> None:
    """While the run is under way."""
    from fedcore.report.events import add_events

    add_events([(plotted.round, *scalar) for scalar in plotted.scalars.items()], plotted.round, folder / EVENTS)


def contributions_file(number: int | None) -> str:
    return f"provenance/{'whole-run' if number is None else f'round-{number}'}.safetensors"


def records_folder(folder: Path, site: str) -> Path:
    """In a run on one machine: the site's audit log, and its account."""
    return folder / SITES / token(site)


def rebuild_report(folder: Path) -> None:
    from jinja2 import UndefinedError

    try:
        _write_report(read_summary(folder), folder, is_rebuilt=True)
    except (LookupError, TypeError, ValueError, AttributeError, UndefinedError) as error:
        raise InputError(
            f"{folder / SUMMARY} is damaged ({error!r}). Copy it again from the run that made it."
        ) from None


def _write_report(summary: Json, folder: Path, is_rebuilt: bool = False) -> None:
    from fedcore.report.events import add_events, scalars_of

    scalars, experiment = list(scalars_of(summary)), folder / EXPERIMENT
    is_its_own = experiment.is_file() and not experiment.is_symlink()  # the folder may come from someone else
    _write_page(summary, folder, experiment.read_text("utf-8", errors="replace") if is_its_own else None)
    if is_rebuilt:
        (folder / EVENTS).unlink(missing_ok=True)
    add_events(scalars, 0, folder / EVENTS)


def _write_page(summary: Json, folder: Path, experiment: str | None) -> None:
    from fedcore.report.exports import csv_files
    from fedcore.report.page import render

    tables = csv_files(summary := with_every_field(summary))
    write_whole(folder / REPORT, render(summary, folder, tables, experiment))
    for name, content in tables.items():
        write_whole(folder / TABLES / f"{name}.csv", content)


def read_summary(folder: Path) -> Json:
    if not (path := folder / SUMMARY).is_file():
        if (folder / HOME).exists():
            raise InputError(f'{folder} is a site\'s own copy of a run. "fedcore site report" shows it.')
        if (folder / "run.json").exists():
            raise InputError(f"The run in {folder} has not finished. Give the command that began it again to resume.")
        raise InputError(f"{folder} is not a run folder: it has no {SUMMARY}. Give the --out folder of a run.")
    try:
        summary = json.loads(path.read_bytes())
        version = summary["format"]
    except (ValueError, TypeError, KeyError):
        raise InputError(f"{path} is damaged. Copy it again from the run that made it.") from None
    if version != FORMAT:
        raise InputError(f"{path} has format {version}, and this fedcore reads format {FORMAT}. Upgrade fedcore.")
    return summary


def read_home(folder: Path) -> Home:
    try:
        return Home.model_validate_json((folder / HOME).read_bytes())
    except ValidationError:
        raise InputError(f"{folder / HOME} is damaged, or from a newer fedcore. Upgrade fedcore.") from None


def _check_finished(folder: Path) -> None:
    read_home(folder) if (folder / HOME).exists() else read_summary(folder)


def read_experiment(folder: Path) -> Experiment:
    _check_finished(folder)
    return load_experiment(folder / EXPERIMENT)


def read_model(folder: Path, site: str | None = None) -> Classifier:
    """The best round's, with a `site`'s own layers if one is named."""
    _check_finished(folder)
    model = Classifier.load(folder / MODEL)
    return model if site is None else with_personal(model, folder / PERSONAL, site)
