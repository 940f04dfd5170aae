"""Sweeps: an Experiment in which a setting lists several values stands for one run for each combination.

Each run of a sweep that goes to a hub carries the settings of all the others in an annotation. A site's owner can thus
read them all, and approve them at once.
"""

import copy
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from fedcore.core.errors import InputError
from fedcore.core.values import Json
from fedcore.spec.document import Location, dotted
from fedcore.spec.experiment import Experiment
from fedcore.spec.loading import Place, experiment_document, experiment_from, single_valued_fields

SWEEP = "fedcore.dev/sweep"  # the annotation: for each run's name, the settings in which the runs differ
MAX_RUNS = 32
Settings = dict[str, Any]  # by their paths below `spec`, such as train.learningRate


class Variant(NamedTuple):
    """One run of a sweep."""

    experiment: Experiment
    values: Settings  # its value from each list. An Experiment that is no sweep has none.


def load_variants(path: Path) -> list[Variant]:
    document = experiment_document(path)
    return variants_from(document.content, lambda at: f"{document.place(at)}: ")


def variants_from(content: Any, place: Place = lambda at: "") -> list[Variant]:
    """One Experiment for each combination, each named after the sweep and its number."""
    if not (lists := dict(_lists_in(content))):
        return [Variant(experiment_from(content, place), {})]
    for at, values in lists.items():
        if len(values) < 2 or any(values.count(value) > 1 for value in values):
            raise InputError(f"{place(at)}{dotted(at)} needs one value or, for a sweep, two or more that differ.")
    if (count := math.prod(map(len, lists.values()))) > MAX_RUNS:
        raise InputError(f"{place(next(iter(lists)))}the lists make {count:,} runs, and a sweep may have {MAX_RUNS}.")
    variants = []
    for number, chosen in enumerate(itertools.product(*lists.values()), 1):
        own = copy.deepcopy(content)
        for at, value in zip(lists, chosen, strict=True):
            _parent_of(at, own)[at[-1]] = value
        written = experiment_from(own, place).as_written()
        written["metadata"]["name"] = f"{written['metadata']['name'][:60].rstrip('.-')}-{number}"
        settings = {dotted(at[1:]): _parent_of(at, written).get(at[-1]) for at in lists}
        variants.append(Variant(Experiment.model_validate(written), settings))
    return variants


def settings_in_words(settings: Settings) -> str:
    return ", ".join(f"{path} {'absent' if value is None else value}" for path, value in settings.items())


def as_sweep(experiments: list[Experiment]) -> list[Experiment]:
    """The runs of a sweep, each with the annotation that lists them all."""
    if len(experiments) == 1:
        return experiments
    flat = {one.metadata.name: dict(_flattened(one.as_written()["spec"])) for one in experiments}
    paths = sorted({path for own in flat.values() for path in own})
    varied = [path for path in paths if len({repr(own.get(path)) for own in flat.values()}) > 1]
    listed = json.dumps({name: {path: own.get(path) for path in varied} for name, own in flat.items()})
    return [_annotated(one, listed) for one in experiments]


def runs_listed_in(experiment: Experiment) -> dict[str, Settings]:
    """The runs that an Experiment's annotation lists, with their settings. A malformed one lists none."""
    try:
        listed = TypeAdapter(dict[str, Settings]).validate_json((experiment.metadata.annotations or {})[SWEEP])
    except (KeyError, ValidationError):
        return {}
    return listed if len(listed) <= MAX_RUNS else {}


def siblings_of(experiment: Experiment) -> dict[str, Experiment]:
    """The other runs of its sweep, as its annotation makes them. If any is not valid, there are none."""
    siblings = {}
    for name, settings in runs_listed_in(experiment).items():
        flat = dict(_flattened(experiment.as_written()["spec"])) | settings
        written: Json = experiment.as_written() | {"spec": {}}
        try:
            for path, value in flat.items():
                if value is not None:
                    _parent_of(at := ("spec", *path.split(".", 1)), written, makes=True)[at[-1]] = value
            siblings[name] = Experiment.model_validate(written | {"metadata": written["metadata"] | {"name": name}})
        except (ValidationError, TypeError, AttributeError):
            return {}
    return {name: one for name, one in siblings.items() if name != experiment.metadata.name}


def _lists_in(content: Any) -> Iterator[tuple[Location, list[Any]]]:
    for at in single_valued_fields():
        if at[0] == "spec" and isinstance(values := _parent_of(at, content).get(at[-1]), list):
            yield at, values


def _parent_of(at: Location, content: Any, makes: bool = False) -> Any:
    for name in at[:-1]:
        if makes:
            content.setdefault(name, {})
        content = content.get(name) if isinstance(content, dict) else None
    return content if makes or isinstance(content, dict) else {}


def _flattened(spec: Json) -> Iterator[tuple[str, Any]]:
    """The fields of the spec and of its sections. Anything deeper is one value."""
    for name, value in spec.items():
        if isinstance(value, dict) and value:
            yield from ((f"{name}.{field}", own) for field, own in value.items())
        else:
            yield name, value


def _annotated(experiment: Experiment, listed: str) -> Experiment:
    annotations = (experiment.metadata.annotations or {}) | {SWEEP: listed}
    return experiment.model_copy(
        update={"metadata": experiment.metadata.model_copy(update={"annotations": annotations})}
    )
