"""Inference with a finished run's model: predictions, explanations and provenance, for the CLI and the Python API.

Tracing reads the run folder's contribution files. Whoever has those files has each site's updates.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress, starmap, tee
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fedcore.analyses.concepts.effects import Present, Recogniser
from fedcore.analyses.provenance.rankings import Trace
from fedcore.analyses.site_results import HOME
from fedcore.core.errors import DamagedFileError, InputError, listing
from fedcore.data.raster import Raster
from fedcore.data.resampling import Content
from fedcore.models.classifier import Classifier, ModelConfig
from fedcore.models.contributions import Contributions, OwnContribution, Query
from fedcore.models.inputs import Input
from fedcore.models.predicting import outputs_for, problem_of
from fedcore.report.overlay import overlay
from fedcore.runs import migrations
from fedcore.runs.folder import checked_at_site, read_dictionary, read_experiment, read_home, read_model, read_summary
from fedcore.runs.integrity import Digests
from fedcore.runs.layout import PRIVATE, SITES, contributions_file, has_old_layout, private_part, records_folder
from fedcore.runs.recording import is_recording, recorded_contributions

Tracer = Callable[[Iterable[Input]], Iterator[Trace]]
Relay = Callable[[Query], dict[str, np.ndarray]]  # gives each site's scores
OVERLAY_SIDE = 512
TO_KEEP_UPDATES = (
    'The hub keeps them only if all sites consent to single updates, in a run without "secureAggregation: true".'
)


@dataclass(frozen=True)
class Prediction:
    """The model's prediction for one input, as `Run.predict` returns it.

    Args:
        input: The file's path, the text, or `inputs[N]` for an image in memory.
        label: The most probable class, or the class that the model's operating point gives. It is None for a model of
            several labels, of a number or of masks.
        probabilities: Each class's or label's probability, by name. They are recalibrated if the model is.
        labels: For a model of several labels, those that it calls, the most probable first.
        value: For a model of a number, that number.
        mask: For a segmenter, each pixel's or voxel's class, in the order of the input's file: 0 for the background,
            and the run's classes from 1.
        sizes: The size of each structure in that mask, in pixels or in millilitres.
        interval: Its conformal prediction interval, if the run had `evaluation.predictionSets`.
        prediction_set: The classes in the conformal prediction set, the most probable first. It may be empty, and is
            None unless the run had `evaluation.predictionSets`.

    Example:
        >>> (prediction,) = run.predict("new.jpg")
        >>> prediction.probabilities[prediction.label]
    """

    input: str
    label: str | None
    probabilities: dict[str, float]
    labels: list[str] | None = field(default=None, kw_only=True)
    value: float | None = field(default=None, kw_only=True)
    interval: tuple[float, float] | None = field(default=None, kw_only=True)
    prediction_set: list[str] | None = field(default=None, kw_only=True)
    mask: np.ndarray | None = field(default=None, kw_only=True, repr=False, compare=False)
    sizes: dict[str, float] | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Heatmap:
    """A saliency map for one image, as an Explanation holds it.

    Args:
        label: The class that it explains.
        picture: The map drawn over the image.
        map: The saliency, of shape (side, side), from 0 to 1. A volume's has three axes.
        deletion_auc: The area under the class's probability as the most salient pixels are deleted. Lower is better.
        faithfulness: The deletion AUC in a random order, minus the map's own. At 0 it is no better than chance.

    Example:
        >>> run.explain("new.jpg")[0].heatmap.picture.save("heatmap.png")
    """

    label: str
    picture: Image.Image = field(repr=False)
    map: np.ndarray = field(repr=False)
    deletion_auc: float
    faithfulness: float


@dataclass(frozen=True)
class Explanation(Prediction):
    """A Prediction with its explanations, as `Run.explain` returns it. A part is None if the run cannot give it.

    Args:
        heatmap: The saliency map. A text has none.
        concepts: The run's concepts in the image, each with `id`, `name`, `similarity`, `area` and `effect`.
        trace: The sites' contributions to the prediction.
        overlay: For a segmenter, its mask drawn over the input.

    Example:
        >>> (explanation,) = run.explain("new.jpg")
        >>> [(concept.id, concept.effect) for concept in explanation.concepts or []]
    """

    heatmap: Heatmap | None = None
    concepts: list[Present] | None = None
    trace: Trace | None = None
    overlay: Image.Image | None = field(default=None, repr=False)


def predictions(model: Classifier, inputs: Iterable[Input]) -> Iterator[Prediction]:
    if model.card.segments:
        return (prediction for prediction, _, _ in _masks(model, inputs))
    return starmap(partial(_prediction, model.card), outputs_for(model, inputs))


def explanations(
    folder: Path,
    model: Classifier,
    inputs: Iterable[Input],
    label: str | None,
    warn: Callable[[str], object],
    *,
    concepts: bool,
    sites: bool,
    relay: Relay | None = None,
) -> Iterator[Explanation]:
    if label and model.card.reads_texts:
        raise InputError("--class chooses a heatmap, and a text has none. Leave it out.")
    traced = None if model.card.has_one_class else label  # several labels have no one prediction to trace
    tracer = (
        tracer_of(folder, None, False, relay, traced)[1] if relay or (sites and _can_trace_here(folder, warn)) else None
    )
    first, second = tee(inputs)
    if model.card.reads_texts:
        found: Iterator[Explanation] = (Explanation(**vars(one)) for one in predictions(model, first))
    elif model.card.segments:
        drawn = ((one, overlay(content, mask, None, OVERLAY_SIDE)) for one, content, mask in _masks(model, first))
        found = (Explanation(**vars(one), overlay=picture) for one, picture in drawn)
    else:
        found = _of_images(folder, model, first, label, concepts, warn)
    for one, trace in zip(found, tracer(second) if tracer else (None for _ in second), strict=True):
        yield replace(one, trace=trace)


def read_contributions(folder: Path, model: Classifier, number: int | None = None) -> Contributions:
    """The sites' contributions in one round, or by default over the whole run."""
    summary = read_summary(folder)
    if summary["train"] is None:
        raise InputError(f"The model of {folder} was trained elsewhere, so there are no sites' updates to trace.")
    if not summary["train"]["bestRound"]:
        raise InputError(f"The run in {folder} kept its starting model, so no site's update is in it.")
    if summary["provenance"] is None:
        raise InputError(f'The run in {folder} kept no updates. Add "provenance: {{}}" to its spec, and run it again.')
    if number is not None and summary["provenance"]["keptAt"]:
        raise InputError(
            f"Secure aggregation hid each round's single updates. {TO_KEEP_UPDATES} "
            "Leave out --round to trace the whole run."
        )
    if number is not None and number not in (kept := summary["provenance"]["rounds"]):
        had = f"It has those of round {listing(map(str, reversed(kept)))}" if kept else "It has those of no round"
        raise InputError(
            f"The run did not keep the single updates of round {number}. {had}: spec.provenance.keepRounds says how "
            "many are kept. Leave out --round to trace over the whole run."
        )
    path = Digests(folder, summary).check(private_part(folder, summary) / contributions_file(number))
    found = Contributions.load(path, model.weights)
    if has_old_layout(summary) and number is None:
        migrations.check_whole_run(found, model, summary, read_experiment(folder).spec, path)
    elif has_old_layout(summary) and number is not None:
        migrations.check_round(found, number, summary, path)
    if not (found.sites or summary["provenance"]["keptAt"]):  # masked updates under a server optimiser
        raise InputError(" ".join(summary["provenance"].get("notTraced") or ["The run kept no site's updates."]))
    return found


def tracer_of(
    folder: Path, number: int | None, by_layer: bool, relay: Relay | None = None, label: str | None = None
) -> tuple[ModelConfig, Tracer]:
    """The model's config and a function that traces inputs. `relay` queries sites that keep their own updates."""
    model = read_model(folder)
    chosen = model.card.chosen_class(label)
    if (folder / HOME).exists():
        if not (home := read_home(folder)).keepers or number is not None:
            raise InputError("The sites' updates are not at this site. Whoever pulled the run can trace an input.")
        path = checked_at_site(folder, home, folder / contributions_file(None))
        contributions = Contributions.load(path, model.weights)
        kept_at: Any = {"run": home.run, "sites": home.keepers}
    elif is_recording(folder):
        contributions, kept_at = recorded_contributions(folder, model, number), None
    else:
        contributions = read_contributions(folder, model, number)
        kept_at = read_summary(folder)["provenance"]["keptAt"]
    if kept_at and by_layer:
        raise InputError("Under secure aggregation a site gives one number for an input. Leave out --layers.")
    if kept_at and not (relay or _has_site_files(folder)):
        raise InputError(
            f'The run in {folder} left each site\'s updates at that site. Give "fedcore trace" their --hub.'
        )
    from fedcore.analyses.provenance.tracing import trace_at_sites, trace_round, trace_whole_run

    def ask(gradients: np.ndarray) -> dict[str, np.ndarray]:
        if relay and not _has_site_files(folder):
            return relay(Query(**kept_at, gradients=gradients))
        return {site: _own_account(folder, site, kept_at["run"]).scores(gradients, True) for site in kept_at["sites"]}

    if kept_at:
        return model.card, partial(trace_at_sites, model, contributions, ask, len(kept_at["sites"]), chosen=chosen)
    tracing = trace_whole_run if number is None else trace_round
    return model.card, partial(tracing, model, contributions, by_layer=by_layer, chosen=chosen)


def _can_trace_here(folder: Path, warn: Callable[[str], object]) -> bool:
    """Warns if the run could name the sites behind a prediction, and this copy of it cannot."""
    if is_recording(folder):
        return (folder / PRIVATE).exists()
    if (folder / HOME).exists() or not (summary := read_summary(folder, so_far=True))["provenance"]:
        return False
    if not (path := private_part(folder, summary) / contributions_file(None)).exists():
        warn(f"Leaving out the sites that taught it, as {path} is not there.")
        return False
    if summary["provenance"]["keptAt"]:
        return _has_site_files(folder)
    return bool(Contributions.load(Digests(folder, summary).check(path), read_model(folder).weights).sites)


def _has_site_files(folder: Path) -> bool:
    """Whether the sites' own contribution files are here, as they are for a run on one machine."""
    return any(file for place in (folder, folder / PRIVATE) for file in (place / SITES).glob("*/account.*"))


def _of_images(
    folder: Path,
    model: Classifier,
    inputs: Iterator[Input],
    label: str | None,
    with_concepts: bool,
    warn: Callable[[str], object],
) -> Iterator[Explanation]:
    from fedcore.analyses.attribution.explain import explain

    spec, recogniser = read_experiment(folder).spec, None
    try:
        if with_concepts and spec.concepts:
            if not (folder / HOME).exists():
                read_summary(folder)  # an unfinished run has no dictionary yet
            recogniser = Recogniser(read_dictionary(folder), model)
    except DamagedFileError:
        raise
    except InputError as error:  # the rest of the answer needs no foundation model
        warn(f"Leaving out the concepts. {error}")
    images, same = tee(inputs)
    for one, image in zip(explain(model, images, spec.monitor, label), same, strict=True):
        yield Explanation(
            **vars(_prediction(model.card, one.name, one.outputs)),
            heatmap=Heatmap(one.explained, one.picture, one.saliency, one.deletion_area, one.faithfulness),
            concepts=recogniser.concepts_in(np.asarray(image.content), one.explained) if recogniser else None,
        )


def _masks(model: Classifier, inputs: Iterable[Input]) -> Iterator[tuple[Prediction, Content, np.ndarray]]:
    """Each input's prediction, with its content and its upright mask."""
    from fedcore.models.networks import network_of
    from fedcore.models.segmenting import mask_of

    card, network = model.card, network_of(model)
    for name, _, content in inputs:
        assert not isinstance(content, str)
        raster, mask = content if isinstance(content, Raster) else Raster(content), mask_of(network, content)
        each = math.prod(raster.geometry.spacing) / (1000 if card.reads_volumes else 1)
        sizes = dict(
            zip(card.classes, (each * np.bincount(mask.ravel(), minlength=card.logits)[1:]).tolist(), strict=True)
        )
        yield Prediction(name, None, {}, mask=raster.as_stored(mask), sizes=sizes), content, mask


def _prediction(card: ModelConfig, name: str, outputs: np.ndarray) -> Prediction:
    if scale := card.value_scale:
        (output,), half = outputs.tolist(), card.rule.half_width()
        interval = None if half is None else (scale.in_units(output - half), scale.in_units(output + half))
        return Prediction(name, None, {}, value=scale.in_units(output), interval=interval)
    row, (label,) = problem_of(card).predict(outputs[None])
    probabilities = dict(zip(card.classes, row[0].tolist(), strict=True))

    def named(are_members: np.ndarray) -> list[str]:
        return sorted(compress(card.classes, are_members[0]), key=lambda member: -probabilities[member])

    if not card.has_one_class:
        return Prediction(name, None, probabilities, labels=named(card.rule.calls(row)))
    sets = card.rule.sets(row)
    return Prediction(name, card.classes[label], probabilities, prediction_set=None if sets is None else named(sets))


def _own_account(folder: Path, site: str, run: str) -> OwnContribution:
    summary = read_summary(folder)
    records = records_folder(private_part(folder, summary), site)
    for path in records.glob("account.*"):
        Digests(folder, summary).check(path)
    try:
        return OwnContribution.load(records, run)
    except InputError:
        raise InputError(f"{records} has no account. Copy it from the run that made it.") from None
