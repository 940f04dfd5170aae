"""Turns a run's results into events, so that the console shows finished and running runs in the same way."""

from collections.abc import Iterator

from fedcore.analyses.training.history import by_tag
from fedcore.bus.events import Event, Finding, Found, RoundClosed
from fedcore.core.values import Json
from fedcore.pipeline import privacy_section
from fedcore.pipeline.results import Results
from fedcore.report.figures import leading_figures, task_of
from fedcore.report.section import ReportSection, ordered_findings
from fedcore.runs.report import SECTIONS
from fedcore.runs.summary import summarise
from fedcore.runs.tensorboard import scalars_of

SO_FAR = {"state": "Running", "soFar": {"stage": "", "progress": 0, "message": None}}


def events_of(summary: Json) -> Iterator[Event]:
    by_round: dict[int, dict[str, float]] = {}
    for number, tag, value in scalars_of(summary):
        if isinstance(value, float) and tag.startswith(("train/", "val/", "monitor/")):
            by_round.setdefault(number, {})[tag] = value
    for record in (summary["train"] or {}).get("rounds", []):
        reasons, by_site = record.get("reasons", {}), record.get("valBySite") or {}
        yield RoundClosed(
            round=record["round"],
            task=task_of(summary),
            scalars=by_round.get(record["round"], {}),
            by_site={site: by_tag("val", own) for site, own in by_site.items()},
            counted=record["sites"],
            missing={site: reasons.get(site, "") for site in record["missing"]},
            rejected={site: reasons.get(site, "") for site in record["rejected"]},
        )
    yield _found(summary, SECTIONS)


def found_so_far(results: Results) -> Found:
    """The coordinator's event with a run's findings so far. It omits those on privacy, as computing ε imports torch."""
    training = results.training and results.training.model_copy(update={"final": {}})
    light = results.model_copy(update={"model": results.model.with_weights({}), "training": training, "spent": {}})
    return _found(summarise(light, progress=SO_FAR), [one for one in SECTIONS if one is not privacy_section.SECTION])


def _found(summary: Json, sections: list[ReportSection]) -> Found:
    findings = (one.as_written() for one in ordered_findings(sections, summary))
    test = summary["test"]
    known = [figure for figure in leading_figures(test) if test.get(figure.key) is not None] if test else []
    return Found(
        findings=[Finding(kind=one["kind"], text=one["text"], to_check=one["toCheck"]) for one in findings],
        test={figure.title: figure.with_interval(test) for figure in known},
    )
