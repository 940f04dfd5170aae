"""Checks, before a run starts, that the model suits the data and that its outputs match the classes.

Explaining the wrong output would give scores that look plausible and mean nothing.
"""

import json

import numpy as np

from fedcore.analyses.census.geometry import reads
from fedcore.analyses.census.workflow import Census
from fedcore.analyses.evaluation.tasks import CountPredictions
from fedcore.core.errors import InputError, listing
from fedcore.core.own_code import without_digest
from fedcore.data.manifest import SPLITS
from fedcore.data.resampling import Resample
from fedcore.models.classifier import Classifier, ModelConfig
from fedcore.models.outputs import IMAGENET_WIDTH, output_name
from fedcore.models.predicting import problem_named
from fedcore.protocol.federation import Federation
from fedcore.spec.combinations import Inputs, misfits
from fedcore.spec.experiment import Spec

MIN_AGREEMENT = 0.1  # of a class's images whose top output is the class's own; chance is 0.001 on ImageNet
MIN_TO_JUDGE = 5
CLEARLY_BETTER, ABOVE_CHANCE = 0.2, 0.03  # in mean sensitivity


def check_kind(card: ModelConfig, census: Census, spec: Spec) -> None:
    """Raises unless the model, the sites' data and the spec agree on the modality, and every setting applies to it."""
    held = {site: "texts" if own.has_texts else reads(own.rasters) for site, own in census.sites.items()}
    if others := [site for site in {*census.sites_with(*SPLITS), *census.held_out} if held[site] != card.reads]:
        has = held[min(others)]
        fitting = {"texts": "hf:distilbert/distilbert-base-uncased"}.get(has, "resnet18" * card.reads_texts)
        advice = f", or set spec.model.name to a model such as {fitting}" if fitting else ""
        raise InputError(
            f"{without_digest(card.architecture)} reads {card.reads}, and the data at {listing(sorted(others))} holds "
            f"{has}. Give other data{advice}."
        )
    inputs: Inputs = (
        "texts" if card.reads_texts else "other inputs" if isinstance(card.preparation, Resample) else "square images"
    )
    for field, why in misfits(spec, None, inputs):
        raise InputError(f"spec.{field} {why}")


def check_task(card: ModelConfig, spec: Spec) -> None:
    """Raises for a setting that has no meaning for the run's task, which may be known only from the sites' data."""
    train, evaluation = spec.train, spec.evaluation
    if train and train.select_by and train.select_by not in (metrics := problem_named(card.task).selects_by):
        raise InputError(
            f"spec.train.selectBy cannot be {train.select_by} for the task {card.task}. Choose {listing(metrics, 10)}."
        )
    losses = [train.loss, *(override.loss for override in train.overrides or ())] if train else []
    if "focal" in losses and card.task == "regression":
        raise InputError(f"spec.train.loss does not apply to the task {card.task}. Remove it.")
    for field, given in (("positive", evaluation.positive), ("operatingPoint", evaluation.operating_point)):
        if given is not None and card.has_one_class and len(card.classes) != 2:
            raise InputError(
                f"spec.evaluation.{field} is for two classes, and the run has {len(card.classes)}. "
                "Remove it, or choose two in spec.classes."
            )


def check_validation(census: Census, card: ModelConfig, spec: Spec) -> None:
    """Raises if something is to be set on validation data that the sites do not have."""
    validators, point = census.sites_with_any("val"), spec.evaluation.operating_point
    if (fitted := spec.evaluation.fitted) and not validators:
        raise InputError(f"spec.evaluation.{fitted[0]} is set on validation data, and no site has any. Add some.")
    if point and card.positive is not None:
        name = card.classes[card.positive if point.sensitivity else 1 - card.positive]
        held = [census.sites[site] for site in validators]
        if not any(own.names or own.withholds_in("val") or own.images["val"].get(name) for own in held):
            raise InputError(f'spec.evaluation.operatingPoint needs validation examples of "{name}". Add some.')


async def check_outputs(fed: Federation, model: Classifier, will_train: bool) -> None:
    """Raises if the outputs do not match the classes. A model that will be trained may be poor, but not permuted."""
    fed.announce("Checking the model's classes")
    counts, card = (await fed.sum("outputs", CountPredictions(model=model))).counts, model.card
    if card.width != IMAGENET_WIDTH:
        _check_mean_sensitivity(counts, card, will_train)
    elif not will_train:
        _check_each_class(counts, card)


def _check_each_class(predictions: np.ndarray, card: ModelConfig) -> None:
    """Raises if an ImageNet model seldom gives a class's own output for that class's images."""
    for name, output, counts in zip(card.classes, card.outputs, predictions, strict=True):
        if counts.sum() >= MIN_TO_JUDGE and counts[output] < MIN_AGREEMENT * counts.sum():
            raise InputError(
                f"The model gives output {output_name(output, card.width)} for only {counts[output]} of {counts.sum()} "
                f'images of "{name}". Its most common answer is {output_name(int(counts.argmax()), card.width)}. '
                'Correct spec.model.outputs, or add "train: {}" to train it on these classes.'
            )


def _check_mean_sensitivity(counts: np.ndarray, card: ModelConfig, will_train: bool) -> None:
    """Raises if the classes seem permuted, or if a model that will not be trained is at chance.

    It goes by the mean sensitivity, as a model that misses one class is still worth auditing.
    """
    from scipy.optimize import linear_sum_assignment

    judged = counts.sum(axis=1) >= MIN_TO_JUDGE
    if judged.sum() < 2:
        return
    shares, classes = counts / counts.sum(axis=1, keepdims=True).clip(min=1), np.arange(len(counts))
    _, best_order = linear_sum_assignment(shares, maximize=True)
    given, best = (shares[classes, outputs][judged].mean() for outputs in (card.outputs, best_order))
    if best - given > CLEARLY_BETTER:
        outputs = json.dumps(dict(zip(card.classes, best_order.tolist(), strict=True)), ensure_ascii=False)
        raise InputError(
            f"The model's classes seem to be in another order: it gets {given:.0%} of each class right on average, and "
            f"would get {best:.0%} with this in spec.model:\noutputs: {outputs}"
        )
    if not will_train and given < 1 / card.logits + ABOVE_CHANCE:
        raise InputError(
            f"The model gets {given:.0%} of each class right on average, which is chance. Check that "
            "spec.model.imageSize, preprocessing and head are those that it was trained with."
        )
