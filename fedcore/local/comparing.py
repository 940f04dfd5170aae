"""`fedcore compare`: finds the examples on which two runs' models can be paired, here or at a hub's sites."""

from collections.abc import Callable
from pathlib import Path

from fedcore.analyses.evaluation.paired import PairedFigures, paired_for_comparison
from fedcore.analyses.evaluation.tasks import cases_of
from fedcore.core.errors import DataError, InputError
from fedcore.core.values import Json
from fedcore.data.dataset import temporary_dataset
from fedcore.data.manifest import SPLITS, Manifest, Progress, pooled
from fedcore.data.scanning import scan, spec_of
from fedcore.local.uploads import sources_of
from fedcore.local.workspace import Workspace
from fedcore.models.classifier import Classifier, Comparing, Upload
from fedcore.protocol.disclosures import COMPARES
from fedcore.runs.comparison import of_paired, side_by_side, sites_withheld_in, why_not_comparable
from fedcore.runs.evaluating import check_reads
from fedcore.runs.folder import read_experiment, read_model, read_summary
from fedcore.runs.layout import MODEL
from fedcore.spec.experiment import Experiment

AskTheSites = Callable[[Experiment, Upload], PairedFigures]
NOT_HERE = "The data of {} is not here. Name its sites' hub with --hub, or other labelled data with --data."
WOULD_GIVE_AWAY = (
    "With the runs' own figures, it would give away a class with few patients. Give other data with --data."
)


class NotPairedError(Exception):
    """Says why there can be no paired test. The runs are still shown side by side."""


def compare(
    folders: list[Path], data: Path | None, ask: AskTheSites | None, progress_of: Callable[[str], Progress]
) -> Json:
    """Puts two runs side by side, and makes a paired test of their models.

    With `ask`, a hub's sites make the test. With `data`, it is made on all of that. Otherwise it is made here, on the
    examples that both runs tested on.
    """
    experiments, models = list(map(read_experiment, folders)), list(map(read_model, folders))
    summaries = list(map(read_summary, folders))
    found = side_by_side(summaries, [one.as_written()["spec"] for one in experiments])
    left_out = sites_withheld_in(summaries) if ask else []
    try:
        if why := why_not_comparable(models[0].card, models[1].card):
            raise NotPairedError(why)
        if ask:
            if left_out and len(set(summaries[1]["sites"]) - set(left_out)) < 2:
                raise NotPairedError(WOULD_GIVE_AWAY)
            paired = ask(*_comparison_run(folders, experiments[1], models, left_out))
        elif data:
            spec_of(data).allow_its_code()
            paired = _paired_on(
                scan(data, progress=progress_of("the data"), task=models[0].card.task), models, progress_of
            )
        else:
            paired = _paired_on(_shared_tests(folders, experiments, progress_of), models, progress_of)
        if paired.patients < 2:
            raise NotPairedError(
                "The data has too few examples of their classes." if data else "They share no test data."
            )
    except NotPairedError as reason:
        return found | {"paired": None, "whyNotPaired": str(reason)}
    tests = of_paired(paired, models[0].card, is_by_site=bool(ask)) | {"sitesLeftOut": left_out}
    return found | {"paired": tests, "whyNotPaired": None}


def _paired_on(manifest: Manifest, models: list[Classifier], progress_of: Callable[[str], Progress]) -> PairedFigures:
    card = models[0].card
    with temporary_dataset(manifest) as data:
        if not (examples := data.examples(*SPLITS, classes=card.classes)):
            return PairedFigures(patients=0, figures={})
        check_reads(card, manifest)
        first, second = (
            cases_of(one, data, examples, progress_of(f"with model {n}")) for n, one in enumerate(models, 1)
        )
    return paired_for_comparison(first, second, card.positive)


def _shared_tests(
    folders: list[Path], experiments: list[Experiment], progress_of: Callable[[str], Progress]
) -> Manifest:
    """The examples that no site of either run trained or validated on. They have the second run's labels."""
    manifests = []
    for folder, experiment in zip(folders, experiments, strict=True):
        if (sources := sources_of(folder)) is None:
            raise NotPairedError(NOT_HERE.format(folder))
        try:
            by_site = sources.without(experiment.spec.participation.exclude or []).scan(experiment.spec, progress_of)
        except DataError as error:
            raise NotPairedError(f"The data of {folder} cannot be read where it was. {error}") from None
        manifests.append(pooled(list(by_site.values())))
    tested = [{one.digest for one in own.examples if one.split == "test"} for own in manifests]
    used = {one.digest for own in manifests for one in own.examples if one.split != "test"}
    shared = (tested[0] & tested[1]) - used
    return manifests[1].model_copy(update={"examples": [one for one in manifests[1].examples if one.digest in shared]})


def _comparison_run(
    folders: list[Path], second: Experiment, models: list[Classifier], left_out: list[str]
) -> tuple[Experiment, Upload]:
    """The run that has the sites compare the models. It asks them for nothing but "evaluate" work."""
    ours, theirs = (Workspace(folder).run_id for folder in folders)
    if not (ours and theirs):
        raise InputError("The sites know a run by the id in its run.json, which has gone. Pull the run again.")
    written = second.as_written()
    spec = {
        name: part for name, part in written["spec"].items() if name in ("dataset", "task", "classes", "participation")
    }
    spec["model"] = {"name": second.spec.model.name, "weights": MODEL}
    spec["evaluation"] = {"driftReference": False, "groups": []}
    spec["privacy"] = second.spec.privacy.model_dump(by_alias=True, include={"secure_aggregation", "threshold"})
    description = (
        f"Only a paired test of the models of the runs {ours} and {theirs}, on the examples that both tested on."
    )
    metadata = {
        "name": f"compare-{ours}-{theirs}",
        "annotations": {"description": description, COMPARES: f"{ours} {theirs}"},
    }
    comparing = Comparing(
        card=models[0].card, weights=models[0].weights, runs=(ours, theirs), left_out=left_out or None
    )
    upload = Upload(card=models[1].card, weights=models[1].weights, comparing=comparing)
    return Experiment.model_validate({"metadata": metadata, "spec": spec}), upload
