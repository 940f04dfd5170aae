"""Writes and reads the run folder. It holds no path of the machine, so it can be moved."""

import json
from pathlib import Path

from fedcore.errors import InputError
from fedcore.files import write_whole
from fedcore.models.classifier import Classifier
from fedcore.pipeline import Results
from fedcore.report.summary import FORMAT, Json, picture_file, summarise
from fedcore.spec.loading import experiment_yaml

SUMMARY, MODEL, REPORT = "summary.json", "model.safetensors", "report.html"


def write_run_folder(results: Results, folder: Path) -> None:
    write_whole(folder / "experiment.yaml", experiment_yaml(results.experiment))
    results.model.save(folder / MODEL)
    if results.findings:
        results.findings.dictionary.save(folder / "dictionary.safetensors")
        for number, concept in enumerate(results.findings.concepts):
            for rank, (_, jpeg) in enumerate(concept.gallery):
                write_whole(folder / picture_file(number, rank), jpeg)
    summary = summarise(results)
    _write_report(summary, folder)
    write_whole(folder / SUMMARY, json.dumps(summary, indent=1, ensure_ascii=False))  # last: it marks the run finished


def rebuild_report(folder: Path) -> None:
    from jinja2 import UndefinedError

    try:
        _write_report(read_summary(folder), folder)
    except (LookupError, TypeError, ValueError, AttributeError, UndefinedError) as error:
        raise InputError(
            f"{folder / SUMMARY} is damaged ({error!r}). Copy it again from the run that made it."
        ) from None


def _write_report(summary: Json, folder: Path) -> None:
    from fedcore.report.page import render

    write_whole(folder / REPORT, render(summary, folder))


def read_summary(folder: Path) -> Json:
    if not (path := folder / SUMMARY).is_file():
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


def read_model(folder: Path) -> Classifier:
    read_summary(folder)
    return Classifier.load(folder / MODEL)
