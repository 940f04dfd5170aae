"""`fedcore trace`: attributes single predictions to the sites, over the whole run or in one round."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
from scipy.special import softmax

from fedcore.analyses.provenance.credit import Credit, with_last_layers_stressed
from fedcore.analyses.provenance.integrated_gradients import Tolerance, WeightPath
from fedcore.analyses.provenance.rankings import AttributionTarget, Ranking, SiteScore, Trace, margin, over_pixels
from fedcore.analyses.provenance.tracefl import TraceFL
from fedcore.core.errors import InputError
from fedcore.models.classifier import Classifier
from fedcore.models.contributions import Contributions, Layout
from fedcore.models.inputs import Input
from fedcore.models.networks import Network, network_of
from fedcore.models.predicting import in_batches, problem_of
from fedcore.models.segmenting import logits_on_grid, window_on

TOLERANCE = Tolerance(share=0.01, logits=1e-4, max_steps=512)
AT_ONCE, MAX_IN_A_QUERY = 64, 2**26  # inputs; numbers
Ask = Callable[[np.ndarray], dict[str, np.ndarray]]  # maps gradients to each site's score for each of them


def trace_whole_run(
    model: Classifier, whole: Contributions, inputs: Iterable[Input], by_layer: bool, chosen: int | None = None
) -> Iterator[Trace]:
    """Traces each input's prediction, or else the `chosen` class, over the whole run by integrated gradients."""
    card, network, path = model.card, network_of(model), WeightPath(model, whole.weights, whole.layout)
    credit = Credit(whole)
    for name, label, target in _targets(network, inputs, chosen):
        gradient, change = path.mean_gradient(target, TOLERANCE)
        layers = credit.by_layer(added := credit.added(gradient), _stressed(path, target, whole.layout, change))
        scores = np.sum(list(layers.values()), axis=0)
        sites, conclusive = _ranked(whole.sites, scores, None, layers if by_layer else None)
        logits = dict(zip(whole.sites, added.sum(axis=0).tolist(), strict=True))
        sites = [replace(one, added=logits[one.site]) for one in sites]
        yield Trace(name, card.classes[label], sites, conclusive, change, change - float(scores.sum()))


def trace_at_sites(
    model: Classifier,
    whole: Contributions,
    ask: Ask,
    site_count: int,
    inputs: Iterable[Input],
    chosen: int | None = None,
) -> Iterator[Trace]:
    """`trace_whole_run` under secure aggregation, where `site_count` sites keep contributions, and `whole` has none.

    A site answers a gradient with its residual and an even share of the total. That share is swapped for the change's.
    """
    card, network, path = model.card, network_of(model), WeightPath(model, whole.weights, whole.layout)
    found = _targets(network, inputs, chosen)
    while some := list(islice(found, max(1, min(AT_ONCE, MAX_IN_A_QUERY // whole.layout.size)))):
        names, labels, targets = zip(*some, strict=True)
        changes = list(map(path.change, targets))
        gradients = np.stack(
            [_stressed(path, one, whole.layout, own) for one, own in zip(targets, changes, strict=True)]
        )
        by_site = ask(gradients)
        credits = np.transpose([*by_site.values()]) + (changes - gradients @ path.delta)[:, None] / site_count
        for name, label, change, scores in zip(names, labels, changes, credits, strict=True):
            ranked = _ranked(list(by_site), scores, None, None)
            yield Trace(name, card.classes[label], *ranked, change, change - float(scores.sum()))


def trace_round(
    model: Classifier, updates: Contributions, inputs: Iterable[Input], by_layer: bool, chosen: int | None = None
) -> Iterator[Trace]:
    """Traces the predictions of one round's global model to that round's updates, by TraceFL."""
    if model.card.segments:
        raise InputError("TraceFL is for classifiers. Leave out --round to trace a mask over the whole run.")
    model = model.with_weights(model.weights | updates.layout.weights(updates.weights))
    card, network, tracefl = model.card, network_of(model), None
    for names, batch in in_batches(card, inputs, AT_ONCE):
        tracefl = tracefl or TraceFL(model, updates, batch[0])
        labels = _predicted(network, batch, chosen)
        outputs = np.array(card.outputs)[labels]
        parts = tracefl.by_layer(batch, outputs) if by_layer else tracefl.scores(batch, outputs)[..., None]
        for name, label, own in zip(names, labels, parts, strict=True):
            scores, layers = own.sum(axis=1), dict(zip(tracefl.layers, own.T, strict=True)) if by_layer else None
            yield Trace(name, card.classes[label], *_ranked(updates.sites, scores, softmax(scores), layers))


def _targets(
    network: Network, inputs: Iterable[Input], chosen: int | None
) -> Iterator[tuple[str, int, AttributionTarget]]:
    """Each input's name, the class that is traced, and its margin."""
    if (card := network.card).segments:
        yield from (_of_mask(network, one, chosen) for one in inputs)
        return
    for (name,), batch in in_batches(card, inputs, 1):
        [label] = _predicted(network, batch, chosen).tolist()
        yield name, label, AttributionTarget(batch, margin(card, label)[None])


def _of_mask(network: Network, given: Input, chosen: int | None) -> tuple[str, int, AttributionTarget]:
    """A structure's margin where the model marks it or, if it marks none, where it comes nearest to doing so."""
    card = network.card
    logits = logits_on_grid(network, image := card.resampling.on_grid(given.content))  # type: ignore[arg-type]
    predicted = logits.argmax(dim=0).numpy()
    label = int(np.bincount(predicted.ravel(), minlength=card.logits)[1:].argmax()) if chosen is None else chosen
    if not (where := predicted == label + 1).any():
        lead = (logits[label + 1] - logits.amax(dim=0)).numpy()
        where = lead == lead.max()
    window, where = window_on(image, where, card)
    return given.name, label, AttributionTarget(window[None], over_pixels(margin(card, label), where)[None])


def _predicted(network: Network, inputs: np.ndarray, chosen: int | None) -> np.ndarray:
    if chosen is not None:
        return np.full(len(inputs), chosen)
    return problem_of(network.card).predict(network.logits(inputs)[:, network.card.outputs]).labels


def _stressed(path: WeightPath, target: AttributionTarget, layout: Layout, change: float) -> np.ndarray:
    return with_last_layers_stressed(path.last_gradient(target), layout, path.delta, change)


def _ranked(
    sites: list[str], scores: np.ndarray, shares: np.ndarray | None, layers: dict[str, np.ndarray] | None
) -> tuple[list[SiteScore], bool]:
    ranking, rows = Ranking.of(sites, scores, shares), {site: row for row, site in enumerate(sites)}

    def of(site: str) -> dict[str, float] | None:
        return None if layers is None else {layer: float(part[rows[site]]) for layer, part in layers.items()}

    return [SiteScore(one.site, one.score, one.share, of(one.site)) for one in ranking.sites], ranking.is_conclusive
