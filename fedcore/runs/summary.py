"""A run's results as summary.json. docs/reference/run-folder.md describes each field."""

from typing import NamedTuple

from fedcore.analyses.attribution import section as attribution
from fedcore.analyses.census import section as census
from fedcore.analyses.census.tasks import Holdings
from fedcore.analyses.concepts import section as concepts
from fedcore.analyses.confounding.verdict import of_confounding
from fedcore.analyses.evaluation import summary as evaluation
from fedcore.analyses.provenance import section as provenance
from fedcore.analyses.provenance.undo_section import of_undo
from fedcore.analyses.shortcuts.repair_section import of_repair
from fedcore.analyses.shortcuts.summary import of_search
from fedcore.analyses.site_results import run_warnings
from fedcore.analyses.training.resampling import Repeat, Resampling
from fedcore.analyses.training.resampling_section import with_means
from fedcore.analyses.training.section import of_round
from fedcore.core.values import Json
from fedcore.data.manifest import SPLITS
from fedcore.data.resampling import Resample
from fedcore.models.classifier import ModelConfig
from fedcore.models.predicting import problem_of
from fedcore.models.tensor_files import weights_digest
from fedcore.pipeline import privacy_section
from fedcore.pipeline.results import Results
from fedcore.report.section import ReportSection

FORMAT = 1
REPRODUCTION = ReportSection("runs/reproducing.html.jinja", 120, links=lambda run: {"reproducing": "Reproducing"})


class Local(NamedTuple):
    """The command line and the `--limit` of a run on one machine."""

    command: str
    limit: int | None


def summarise(results: Results, local: Local | None = None, progress: Json | None = None) -> Json:
    """The content of summary.json. For an unfinished run, `progress` has its `state` and, as `soFar`, its stage."""
    card, training, findings = results.model.card, results.training, results.findings
    metrics = evaluation.of_evaluation(results.evaluation, card.classes)
    spec, traced, labels = results.experiment.spec, results.provenance, results.label_errors
    history, limit = training.history if training else None, local.limit if local else None
    outcomes = problem_of(card).outcomes(card.classes).names if traced else []
    taught = provenance.taught_by(traced.taught) if traced else {}
    steps = [{"step": key, **census.of_participation(sites)} for key, sites in results.steps.items()]
    return {
        "format": FORMAT,
        "name": results.experiment.metadata.name,
        "description": (results.experiment.metadata.annotations or {}).get("description"),
        "state": "Succeeded",
        "task": card.task,
        "classes": card.classes,
        "sites": {site: _of_holdings(holdings) for site, holdings in results.census.sites.items()},
        "labels": None
        if spec.privacy.secure_aggregation
        else {
            site: {name: holdings.images.get("train", {}).get(name, 0) for name in card.classes}
            for site, holdings in results.census.sites.items()
        },
        "heldOut": results.census.held_out,
        "model": {
            "sha256": weights_digest(training.final if training else results.model.weights),
            "name": card.architecture,
            "imageSize": None if card.reads_texts else max(card.imaging.shape),
            **_of_resampled_inputs(card),
            "outputs": dict(zip(card.classes, card.outputs, strict=True)),
            **({"scale": scale.model_dump(include={"centre", "spread"})} if (scale := card.value_scale) else {}),
            "conceptLayer": findings.dictionary.layer if findings else None,
        },
        "train": training
        and {
            "rounds": [of_round(number, record) for number, record in enumerate(training.history.rounds, 1)],
            "bestRound": training.best_round,
            "selectBy": training.history.select_by or "macroF1",
            **({"adjustedLogits": True} if training.adjusted_logits else {}),
            **({"earlierRounds": earlier} if (earlier := training.history.earlier_rounds) else {}),
            "startVal": training.history.start and training.history.start.as_written(),
            "stoppedEarly": bool(spec.train and len(training.history.rounds) < spec.train.rounds),
            "test": metrics["test"],
        },
        **metrics,
        **({"overlays": results.overlays.as_written()} if card.segments else {}),
        "decision": evaluation.of_decision(card, spec.evaluation, results.evaluation),
        "confounding": results.confounding and of_confounding(results.confounding, card, results.census),
        "driftReference": _of_reference(results),
        "baselines": [
            {
                "kind": baseline.kind,
                "site": baseline.site,
                "bestRound": baseline.best_round,
                "test": evaluation.of_pooled(baseline.evaluation.test, card.classes),
                "external": evaluation.of_pooled(baseline.evaluation.external, card.classes),
                **attribution.spreads(baseline.reading),
            }
            for baseline in results.contenders
        ],
        **_of_resampling(results.resampling, card.classes),
        "monitor": results.monitored and attribution.of_monitor(results.monitored, history, spec.monitor),
        "concepts": concepts.of_concepts(findings, taught) if findings else [],
        "dictionary": findings and concepts.of_dictionary(findings),
        "provenance": traced and provenance.of_provenance(traced, outcomes),
        "labelErrors": labels and labels.as_written(card.classes),
        "suspects": labels.suspects(card.classes)
        if labels
        else provenance.suspects(traced, outcomes)
        if traced
        else [],
        **_of_shortcuts(results),
        "undo": results.undone and of_undo(results.undone, results.evaluation.test, card.classes),
        "privacy": privacy_section.of_privacy(results),
        "analyses": {name: table.model_dump(exclude_none=True) for name, table in results.analyses.items()},
        "reproduction": _reproduction(results) | {"command": local and local.command},
        "steps": steps,
        "warnings": [
            *([f"This is a trial, on at most {limit:,} examples of each dataset."] if limit else []),
            *privacy_section.warnings(results),
            *run_warnings(
                results.census, results.steps, training, results.evaluation, results.monitored, findings, traced
            ),
        ],
        **(_progress(progress) if progress else {}),
    }


def fingerprints_of(results: Results) -> dict[str, str]:
    """Each site's digest of its data. It is private: whoever knows all labels but one could find the last from it."""
    introduced = {site: held.introduction for site, held in results.census.sites.items() if held.introduction}
    return {site: own.fingerprint for site, own in introduced.items() if own.fingerprint}


def _of_reference(results: Results) -> Json | None:
    if reference := results.reference:
        return {"patients": reference.pooled.patients, "numbers": reference.width}
    return {"whyNone": census.without_details(results.no_reference)} if results.no_reference else None


def _of_resampled_inputs(card: ModelConfig) -> Json:
    if not isinstance(resampling := card.preparation, Resample):
        return {}
    about = {"inputShape": list(resampling.shape), "channels": len(card.mean), "hasDecoder": card.head == "decoder"}
    return about | ({"spacing": list(resampling.spacing)} if resampling.spacing else {})


def _of_shortcuts(results: Results) -> Json:
    """The fields on shortcuts. The search's candidates come first, and then any concepts that provenance flagged."""
    taught = provenance.taught_by(results.provenance.taught_cues) if results.provenance else {}
    more = {cue: taught.get(cue, {}) | {"verdictsAtSites": by_site} for cue, by_site in results.verdicts.items()}
    written, card = of_search(results.search, taught | more), results.model.card
    first = len(results.search.candidates) + 1 if results.search else 1
    classes = {concept.id: concept.label for concept in results.findings.concepts} if results.findings else {}
    written["shortcuts"] += [
        {"id": f"s{number}", "kind": "region", "class": classes[one.concept], "flips": None, **one.model_dump()}
        for number, one in enumerate(results.provenance.shortcuts if results.provenance else [], first)
    ]
    is_balanced = bool(results.training and results.training.adjusted_logits)
    return written | {"repair": results.repair and of_repair(results.repair, card, results.census, is_balanced)}


def _of_resampling(found: Resampling, classes: list[str]) -> Json:
    def written(repeat: Repeat) -> Json:
        return {"bestRound": repeat.best_round, "test": repeat.test and evaluation.of_result(repeat.test, classes)}

    folds = [{"fold": number, **written(repeat)} for number, repeat in enumerate(found.folds, 1)]
    sites = [
        {
            "site": site,
            **written(repeat),
            "changeWithout": repeat.model_dump(mode="json", include={"changes"})["changes"],
        }
        for site, repeat in found.without.items()
    ]
    return {"crossValidation": with_means("folds", folds), "leaveOneSiteOut": with_means("sites", sites)}


def _of_holdings(holdings: Holdings) -> Json:
    counts: Json = {split: holdings.count(split) for split in SPLITS}
    return counts | {"skipped": holdings.skipped} | ({"patients": holdings.patients} if holdings.patients else {})


def _reproduction(results: Results) -> Json:
    introduced = {site: held.introduction for site, held in results.census.sites.items() if held.introduction}
    models = {"starting weights": results.start, "model.safetensors": weights_digest(results.model.weights)}
    models |= results.findings.dictionary.recipe.digests if results.findings else {}
    return {
        "versions": results.versions,
        "models": {name: digest for name, digest in models.items() if digest},
        "data": {},  # see fingerprints_of
        "sites": {site: own.version for site, own in introduced.items()},
    }


def _progress(progress: Json) -> Json:
    message = progress["soFar"]["message"]
    return progress | {"soFar": progress["soFar"] | {"message": message and census.without_details(message)}}
