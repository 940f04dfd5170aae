"""Which of a site's training examples did most for one prediction: influence functions (Koh and Liang 2017).

They are taken at the last layer, as a logistic regression of the predicted class against the rest. So they say nothing
of what an example taught the layers before it. This module imports torch.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedcore.data.dataset import Dataset
from fedcore.data.manifest import Example, Progress
from fedcore.models.backbones import last_linear
from fedcore.models.classifier import Classifier
from fedcore.models.networks import Tap, network_of
from fedcore.models.predicting import problem_of

DAMPING = 0.1  # times the Hessian's mean eigenvalue. It stands in for the weight decay and the early stop.


class Influences(NamedTuple):
    label: str  # the prediction
    probability: float
    examples: Sequence[Example]
    scores: np.ndarray  # above 0 for an example without which the class would be less probable


def influences_on(image: np.ndarray, model: Classifier, data: Dataset, progress: Progress) -> Influences:
    card, network = model.card, network_of(model)
    tap, problem = Tap(network, last_linear(network, card)), problem_of(card)
    query, logits = tap(card.framing(image)[None])
    prediction, examples = problem.predict(logits[:, card.outputs]), data.examples("train", classes=card.classes)
    [label], read = prediction.labels, []
    for start in range(0, len(examples), network.batch_size):
        progress(start, len(examples))
        read.append(
            tap(np.stack([data.prepared(one, card.framing) for one in examples[start : start + network.batch_size]]))
        )
    features, logits = map(np.concatenate, zip(*read, strict=True))
    as_trained = problem_of(model.unfitted().card).predict(logits[:, card.outputs]).probabilities[:, label]
    has_class = problem.unanswered(examples, card.classes).against_rest()[0][:, label]
    scores = influences(query[0], features, as_trained, has_class)
    return Influences(card.classes[label], prediction.probabilities[0, label], examples, scores)


def influences(
    query: np.ndarray,
    features: np.ndarray,
    probabilities: np.ndarray,
    has_class: np.ndarray,
    penalty: float | None = None,
) -> np.ndarray:
    """By how much the query's log odds would fall without each example, after one Newton step."""
    features, query = np.column_stack([features, np.ones(len(features))]), np.append(query, 1)
    curvatures = probabilities * (1 - probabilities)
    hessian = (features.T * curvatures) @ features
    penalty = max(DAMPING * hessian.diagonal().mean(), 1e-6) if penalty is None else penalty
    solved = np.linalg.solve(hessian + penalty * np.eye(len(hessian)), features.T).T
    leverages = curvatures * (solved * features).sum(axis=1)
    return (has_class - probabilities) * (solved @ query) / (1 - leverages)
