"""`fedcore evaluate`: a finished model's test figures on another labelled dataset, computed on this machine."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

from fedcore.analyses.census.geometry import describe_rasters, reads
from fedcore.analyses.census.groups import Grouping
from fedcore.analyses.evaluation.local import evaluate_locally
from fedcore.analyses.evaluation.summary import of_result
from fedcore.analyses.evaluation.tasks import cases_of
from fedcore.core.errors import InputError, listing
from fedcore.core.values import Json
from fedcore.data.class_names import spelt_as
from fedcore.data.dataset import temporary_dataset
from fedcore.data.manifest import SPLITS, Example, Manifest, Progress
from fedcore.data.targets import SEVERAL
from fedcore.models.classifier import Classifier, ModelConfig
from fedcore.runs.folder import is_site_copy, read_site_copy, read_summary
from fedcore.runs.recording import is_recording


def groupings_of(folder: Path) -> list[Grouping]:
    """The groups of patients by which the run broke its figures down."""
    if is_site_copy(folder):
        return read_site_copy(folder).groupings
    groups = {} if is_recording(folder) else read_summary(folder, so_far=True).get("groups") or {}
    return [Grouping(column=column, names=list(own["images"]), edges=own["edges"]) for column, own in groups.items()]


def evaluate(
    model: Classifier, manifest: Manifest, groupings: list[Grouping], warn: Callable[[str], object], progress: Progress
) -> Json:
    """The figures in the form of summary.json's `test`. Every split counts, and no small group is withheld."""
    card = model.card
    check_reads(card, manifest)
    with temporary_dataset(manifest) as data:
        examples = data.examples(*SPLITS, classes=card.classes)
        _check_classes(manifest, examples, card.classes, warn)
        cases = cases_of(model, data, examples, progress)
    return of_result(evaluate_locally(examples, cases, card.positive, groupings), card.classes)


def check_reads(card: ModelConfig, manifest: Manifest) -> None:
    if (has := "texts" if manifest.has_texts else reads(describe_rasters(manifest.examples, least=1))) != card.reads:
        raise InputError(f"The run's model reads {card.reads}, and the data holds {has}. Give other data.")


def _check_classes(manifest: Manifest, kept: list[Example], classes: list[str], warn: Callable[[str], object]) -> None:
    advice = f'The model has {listing(classes, 10)}, and "classes" in a dataset file renames the data\'s.'
    if manifest.task in SEVERAL:
        return _check_labels(manifest.classes(), classes, advice, warn)
    known = {(example.origin, example.file, example.row) for example in kept}
    others = Counter(one.label for one in manifest.examples if (one.origin, one.file, one.row) not in known)
    if not kept:
        raise InputError(f"The data's classes are {listing(sorted(others), 10)}, and the model knows none. {advice}")
    if others:
        warn(f"Left out: {others.total():,} examples of {listing(sorted(others))}. {advice}")


def _check_labels(found: set[str], labels: list[str], advice: str, warn: Callable[[str], object]) -> None:
    if not (shared := spelt_as(found, labels)):
        raise InputError(f"The data's labels are {listing(sorted(found), 10)}, and the model knows none. {advice}")
    if unknown := found - shared.keys():
        warn(f"Not counted: the labels {listing(sorted(unknown))}. {advice}")
    if absent := set(labels) - set(shared.values()):
        warn(f"No example has {listing(sorted(absent))}, so each counts as a negative for that.")
