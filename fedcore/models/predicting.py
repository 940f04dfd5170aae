"""Prediction: a model's problem, and its outputs for a user's inputs. Importing this needs no torch."""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice

import numpy as np

from fedcore.core.entry_points import entry_point
from fedcore.models.classifier import Classifier, ModelConfig
from fedcore.models.inputs import Input
from fedcore.problems.base import PROBLEMS, Outputs, Problem
from fedcore.problems.value_scale import STANDARD


def problem_of(config: ModelConfig) -> Problem:
    """The problem that a model solves, with its decision rule."""
    return problem_named(config.task)(config.rule, config.value_scale or STANDARD)


@cache
def problem_named(name: str) -> type[Problem]:
    return entry_point(PROBLEMS, name).load()


def explained_score(config: ModelConfig, logits: Outputs, choice: "int | Outputs") -> Outputs:
    """The score whose gradient explains each input's chosen logit. It is linear in the logits."""
    if config.width < config.logits:  # one logit is a constant 0, so the log-odds are explained: twice the margin
        return 2 * problem_of(config).explained(logits, choice, centred=True)
    return problem_of(config).explained(logits, choice)


def outputs_for(model: Classifier, inputs: Iterable[Input]) -> Iterator[tuple[str, np.ndarray]]:
    """Each input's name, and its logit for each of the run's classes."""
    from fedcore.models.networks import network_of

    config, network = model.card, network_of(model)
    for names, prepared in in_batches(config, inputs, 1 if config.reads_volumes else 32):
        yield from zip(names, network.logits(prepared)[:, config.outputs], strict=True)


def in_batches(config: ModelConfig, inputs: Iterable[Input], size: int) -> Iterator[tuple[tuple[str, ...], np.ndarray]]:
    """Batches of the inputs' names and their preprocessed contents."""
    prepared = ((one.name, config.preparation(one.content)) for one in inputs)  # type: ignore[arg-type]
    while batch := list(islice(prepared, size)):
        names, rows = zip(*batch, strict=True)
        yield names, np.array(rows)
