"""Each site's credit for a prediction, apart from what all sites taught together.

A site's contribution to a tensor is a multiple of all sites' sum, and a rest at right angles to that. The multiple
mostly measures the site's size, and would put the largest site first for every class. So the sites share evenly what
the sum's direction added, and each keeps what its rest added. The total stays the same.

`fedcore trace`: the sites behind single predictions.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
from scipy.special import softmax

from fedcore.analyses.provenance.integrated_gradients import Line, Tolerance
from fedcore.analyses.provenance.questions import Question, margin
from fedcore.analyses.provenance.rankings import Ranking, SiteScore, Trace
from fedcore.analyses.provenance.tracefl import Neurons
from fedcore.models.classifier import Classifier
from fedcore.models.contributions import Contributions
from fedcore.models.inputs import Input
from fedcore.models.networks import network_of
from fedcore.models.predicting import in_batches

TOLERANCE = Tolerance(share=0.01, logits=1e-4, most_steps=512)
AT_ONCE, MAX_IN_A_QUERY = 64, 2**26  # inputs; numbers
Ask = Callable[[np.ndarray], dict[str, np.ndarray]]  # from gradients to each site's score for each


class Credit:
    def __init__(self, whole: Contributions) -> None:
        self._parts = {tensor: whole.by_site[:, place] for tensor, place, _ in whole.layout.places()}
        self._excess = np.array([_beyond_an_even_share(part) for part in self._parts.values()])
        self._places = [place for _, place, _ in whole.layout.places()]

    def added(self, gradient: np.ndarray) -> np.ndarray:
        """(tensors, sites), in logits."""
        return np.array(
            [part @ gradient[at] for part, at in zip(self._parts.values(), self._places, strict=True)], float
        )

    def by_layer(self, added: np.ndarray) -> dict[str, np.ndarray]:
        layers: dict[str, np.ndarray] = {}
        for tensor, credit in zip(self._parts, added - self._excess * added.sum(axis=1, keepdims=True), strict=True):
            layer = tensor.rpartition(".")[0]
            layers[layer] = layers.get(layer, 0) + credit
        return layers


def over_the_run(model: Classifier, whole: Contributions, inputs: Iterable[Input], by_layer: bool) -> Iterator[Trace]:
    card, network, line = model.card, network_of(model), Line(model, whole.weights, whole.layout)
    credit = Credit(whole)
    for (name,), prepared in in_batches(card, inputs, 1):
        label = int(network.logits(prepared)[0, card.outputs].argmax())
        gradient, change = line.slope(Question(prepared, margin(card, label)[None]), TOLERANCE)
        layers = credit.by_layer(added := credit.added(gradient))
        scores = np.sum(list(layers.values()), axis=0)
        sites, conclusive = _ranked(whole.sites, scores, None, layers if by_layer else None)
        logits = dict(zip(whole.sites, added.sum(axis=0).tolist(), strict=True))
        sites = [replace(one, added=logits[one.site]) for one in sites]
        yield Trace(name, card.classes[label], sites, conclusive, change, change - float(scores.sum()))


def at_the_sites(model: Classifier, whole: Contributions, ask: Ask, inputs: Iterable[Input]) -> Iterator[Trace]:
    """`over_the_run`, where each site has its own account. `whole` has only the first weights."""
    card, network, line = model.card, network_of(model), Line(model, whole.weights, whole.layout)
    for names, prepared in in_batches(card, inputs, max(1, min(AT_ONCE, MAX_IN_A_QUERY // whole.layout.size))):
        labels = network.logits(prepared)[:, card.outputs].argmax(axis=1)
        questions = (
            Question(one[None], margin(card, label)[None]) for one, label in zip(prepared, labels, strict=True)
        )
        gradients, changes = zip(*(line.slope(question, TOLERANCE) for question in questions), strict=True)
        answers = ask(np.stack(gradients))
        for name, label, change, scores in zip(names, labels, changes, np.transpose([*answers.values()]), strict=True):
            ranked = _ranked(list(answers), scores, None, None)
            yield Trace(name, card.classes[label], *ranked, change, change - float(scores.sum()))


def in_one_round(model: Classifier, updates: Contributions, inputs: Iterable[Input], by_layer: bool) -> Iterator[Trace]:
    """For that round's global model, and its predictions."""
    model = model.with_weights(model.weights | updates.layout.weights(updates.weights))
    card, network, neurons = model.card, network_of(model), None
    for names, prepared in in_batches(card, inputs, AT_ONCE):
        neurons = neurons or Neurons(model, updates, prepared[0])
        labels = network.logits(prepared)[:, card.outputs].argmax(axis=1)
        outputs = np.array(card.outputs)[labels]
        parts = neurons.by_layer(prepared, outputs) if by_layer else neurons.scores(prepared, outputs)[..., None]
        for name, label, own in zip(names, labels, parts, strict=True):
            scores, layers = own.sum(axis=1), dict(zip(neurons.layers, own.T, strict=True)) if by_layer else None
            yield Trace(name, card.classes[label], *_ranked(updates.sites, scores, softmax(scores), layers))


def _beyond_an_even_share(by_site: np.ndarray) -> np.ndarray:
    """Of the sum's direction. A site that never moved the tensor has no share."""
    along, has_moved = (by_site @ by_site.sum(axis=0)).astype(float), by_site.any(axis=1)
    return along / along.sum() - has_moved / has_moved.sum() if along.sum() > 0 else np.zeros(len(by_site))


def _ranked(
    sites: list[str], scores: np.ndarray, shares: np.ndarray | None, layers: dict[str, np.ndarray] | None
) -> tuple[list[SiteScore], bool]:
    ranking, rows = Ranking.of(sites, scores, shares), {site: row for row, site in enumerate(sites)}

    def of(site: str) -> dict[str, float] | None:
        return None if layers is None else {layer: float(part[rows[site]]) for layer, part in layers.items()}

    return [SiteScore(one.site, one.score, one.share, of(one.site)) for one in ranking.sites], ranking.is_conclusive
