"""Prediction: a model's problem, and its class probabilities for a user's inputs. Importing this needs no torch."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import islice

import numpy as np

from fedcore.core.entry_points import entry_point
from fedcore.models.classifier import Classifier, ModelConfig
from fedcore.models.inputs import Input
from fedcore.problems.base import PROBLEMS, Problem
from fedcore.problems.decision import Decision


def problem_of(config: ModelConfig) -> Problem:
    """The problem that a model solves, with its decision rule. A stored model names none, as all are multiclass."""
    return _installed_problem("multiclass")(config.rule)


def predict(model: Classifier, inputs: Iterable[Input]) -> Iterator[tuple[str, dict[str, float]]]:
    """Each input's name, and its probability for each of the run's classes."""
    from fedcore.models.networks import network_of

    config, network = model.card, network_of(model)
    for names, prepared in in_batches(config, inputs, 32):
        probabilities = problem_of(config).predict(network.logits(prepared)[:, config.outputs]).probabilities
        for name, row in zip(names, probabilities.tolist(), strict=True):
            yield name, dict(zip(config.classes, row, strict=True))


def in_batches(config: ModelConfig, inputs: Iterable[Input], size: int) -> Iterator[tuple[tuple[str, ...], np.ndarray]]:
    """Batches of the inputs' names and their preprocessed contents."""
    prepared = ((one.name, config.preparation(one.content)) for one in inputs)  # type: ignore[arg-type]
    while batch := list(islice(prepared, size)):
        names, rows = zip(*batch, strict=True)
        yield names, np.array(rows)


@cache
def _installed_problem(name: str) -> Callable[[Decision], Problem]:
    return entry_point(PROBLEMS, name).load()
