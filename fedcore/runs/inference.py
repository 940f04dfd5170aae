"""Inference with a finished run's model: predictions and explanations, for the CLI and the Python API."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress, starmap, tee
from pathlib import Path

import numpy as np
from PIL import Image

from fedcore.analyses.concepts.effects import Present, Recogniser
from fedcore.analyses.provenance.rankings import Trace
from fedcore.core.errors import DamagedFileError, InputError
from fedcore.data.raster import Raster
from fedcore.data.resampling import Content
from fedcore.models.classifier import Classifier, ModelConfig
from fedcore.models.inputs import Input
from fedcore.models.predicting import outputs_for, problem_of
from fedcore.report.overlay import overlay
from fedcore.runs.drift import screen_of
from fedcore.runs.folder import is_site_copy, read_dictionary, read_experiment, read_summary
from fedcore.runs.tracers import Relay, can_trace_here, tracer_of

OVERLAY_SIDE = 512


@dataclass(frozen=True)
class Prediction:
    """The model's prediction for one input, as `Run.predict` returns it.

    Args:
        input: The file's path, the text, or `inputs[N]` for an image in memory.
        label: The most probable class, or the class that the model's operating point gives. It is None for a model of
            several labels, of a number or of masks.
        probabilities: Each class's or label's probability, by name. They are recalibrated if the model is.
        labels: For a model of several labels, those that it predicts, the most probable first.
        value: For a model of a number, that number.
        interval: That number's conformal prediction interval, if the run had `evaluation.predictionSets`.
        mask: For a segmenter, each pixel's or voxel's class, in the order of the input's file: 0 for the background,
            and the run's classes from 1.
        sizes: The size of each structure in that mask, in pixels or in millilitres.
        prediction_set: The classes in the conformal prediction set, the most probable first. It may be empty, and is
            None unless the run had `evaluation.predictionSets`.
        unfamiliar: Whether the input is unlike the run's data, so that the answer should not be relied on. It is None
            if the run has no drift reference.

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
    unfamiliar: bool | None = field(default=None, kw_only=True)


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
        heatmap: The saliency map. A model of texts or of masks gives none.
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


def screened_predictions(folder: Path, model: Classifier, inputs: Iterable[Input]) -> Iterator[Prediction]:
    """The predictions, each of which says whether its input is unfamiliar."""
    (first, second), is_unfamiliar = tee(inputs), screen_of(folder)
    for found, given in zip(predictions(model, first), second, strict=True):
        yield replace(found, unfamiliar=is_unfamiliar(given))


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
    """Explains each input's prediction, or the class `label`. `warn` is told of any part that has to be left out."""
    if label and model.card.reads_texts:
        raise InputError("--class chooses a heatmap, and a text has none. Leave it out.")
    traced = None if model.card.has_one_class else label  # several labels have no one prediction to trace
    tracer = (
        tracer_of(folder, None, False, relay, traced)[1] if relay or (sites and can_trace_here(folder, warn)) else None
    )
    (first, second, third), is_unfamiliar = tee(inputs, 3), screen_of(folder)
    if model.card.reads_texts:
        found: Iterator[Explanation] = (Explanation(**vars(one)) for one in predictions(model, first))
    elif model.card.segments:
        drawn = ((one, overlay(content, mask, None, OVERLAY_SIDE)) for one, content, mask in _masks(model, first))
        found = (Explanation(**vars(one), overlay=picture) for one, picture in drawn)
    else:
        found = _of_images(folder, model, first, label, concepts, warn)
    for one, trace, given in zip(found, tracer(second) if tracer else (None for _ in second), third, strict=True):
        yield replace(one, trace=trace, unfamiliar=is_unfamiliar(given))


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
            if not is_site_copy(folder):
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
    """Each input's prediction, with its content and its mask in the model's orientation, not the file's."""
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
