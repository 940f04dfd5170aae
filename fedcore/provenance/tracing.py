"""`fedcore trace`: the sites behind single predictions."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
from scipy.special import softmax

from fedcore.models.classifier import Classifier
from fedcore.models.contributions import Contributions
from fedcore.models.inputs import Input
from fedcore.models.networks import network_of
from fedcore.models.predicting import in_batches
from fedcore.provenance.credit import Credit
from fedcore.provenance.line import Line, Tolerance
from fedcore.provenance.neurons import Neurons
from fedcore.provenance.questions import Question, margin
from fedcore.provenance.shares import Ranking
from fedcore.provenance.traces import SiteScore, Trace

TOLERANCE = Tolerance(share=0.01, logits=1e-4, most_steps=512)
AT_ONCE, MOST_IN_A_QUERY = 64, 2**26  # inputs; numbers
Ask = Callable[[np.ndarray], dict[str, np.ndarray]]  # from gradients to each site's score for each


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
    for names, prepared in in_batches(card, inputs, max(1, min(AT_ONCE, MOST_IN_A_QUERY // whole.layout.size))):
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


def _ranked(
    sites: list[str], scores: np.ndarray, shares: np.ndarray | None, layers: dict[str, np.ndarray] | None
) -> tuple[list[SiteScore], bool]:
    ranking, rows = Ranking.of(sites, scores, shares), {site: row for row, site in enumerate(sites)}

    def of(site: str) -> dict[str, float] | None:
        return None if layers is None else {layer: float(part[rows[site]]) for layer, part in layers.items()}

    return [SiteScore(one.site, one.score, one.share, of(one.site)) for one in ranking.sites], ranking.is_conclusive
