"""Segment, embed, cluster, fit CAVs and score them."""

import math

import numpy as np

from fedcore.bus.values import Value
from fedcore.census.workflow import Census, welcome
from fedcore.concepts.curation import Centres
from fedcore.concepts.findings import Dictionary, Findings, describe
from fedcore.concepts.kmeans import Clusters
from fedcore.concepts.recipe import Recipe
from fedcore.concepts.tasks import AssignSegments, FitCavs, MeasureEffects, NameModels, ScoreCavs, ShowSegments
from fedcore.errors import FedcoreError, InputError, listing
from fedcore.federation.site import seeded
from fedcore.federation.steps import Federation
from fedcore.models.classifier import Classifier
from fedcore.spec.classifiers import architecture_of
from fedcore.spec.experiment import ConceptSpec

STEPS_BETWEEN_SPLITS = 4
MOST_STEPS = 100


class Layer(Value):
    name: str
    channels: int
    warnings: list[str]


class Plan(Value):
    recipe: Recipe
    layer: Layer


async def prepare(fed: Federation, model: Classifier, spec: ConceptSpec) -> Plan:
    """Finds whatever would stop concept discovery, before hours go into training."""
    fed.announce("Checking the sites' models")
    layer = await fed.compute("layer", Layer, lambda: _inspect_layer(model, spec.layer))
    (first, agreed), *others = (await fed.collect("models", NameModels(spec=spec))).items()
    for site, equipment in others:
        if equipment != agreed:
            differing = [name for name, digest in agreed.digests.items() if equipment.digests.get(name) != digest]
            raise InputError(
                f"{first} and {site} have different copies of {listing(differing) or spec.models.embedder}, so their "
                "numbers cannot be added. Give every site the same files, and start a new run."
            )
    recipe = Recipe(spec=spec, classes=model.card.classes, features=agreed.features, digests=agreed.digests)
    return Plan(recipe=recipe, layer=layer)


async def discover(
    fed: Federation, census: Census, model: Classifier, plan: Plan, seed: int
) -> tuple[Findings, Census]:
    """A site that comes while the others segment, which is the long part, still joins."""
    recipe, layer = plan.recipe, plan.layer
    start = await grow(fed.among(census.sites), recipe, seed)
    census = await welcome(fed, census)
    fed = fed.among(census.sites)
    centroids, classes = (await cluster(fed, recipe, start)).tightest()
    centres = Centres(centroids=centroids, classes=classes)

    fed.announce("Fitting CAVs")
    fit = FitCavs(recipe=recipe, centres=centres, model=model, layer=layer.name, channels=layer.channels)
    cavs = (await fed.sum("cavs", fit)).averaged()
    fed.announce("Scoring with TCAV")
    scores = await fed.collect("scores", ScoreCavs(model=model, layer=layer.name, cavs=cavs, classes=classes))
    fed.announce("Measuring effects")
    effects = await fed.collect("effects", MeasureEffects(recipe=recipe, centres=centres, model=model))
    fed.announce("Collecting galleries")
    pictures = await fed.collect("galleries", ShowSegments(recipe=recipe, centres=centres), wait_for="deadline")

    dictionary = Dictionary(recipe=recipe, layer=layer.name, centres=centres, cavs=cavs)
    bare = [name for label, name in enumerate(recipe.classes) if label not in classes]
    warnings = layer.warnings + ([f"There are no concepts for {listing(bare)}: no segments were kept."] if bare else [])
    concepts = describe(dictionary, scores, effects, pictures)
    return Findings(dictionary=dictionary, concepts=concepts, warnings=warnings), census


async def grow(fed: Federation, recipe: Recipe, seed: int) -> Clusters:
    """A start for k-means that shows no single segment: the pooled mean, doubled until there are enough."""
    spec = recipe.spec
    doublings = math.ceil(math.log2(spec.per_class)) + 1  # one to spare, for halves that ran empty
    fed.announce("Segmenting images")  # which the sites must do to answer the first step
    mean = await _lloyd_step(
        fed, recipe, Clusters.one_each(len(recipe.classes), spec.restarts, spec.per_class, recipe.features)
    )
    if not mean.counts.any():
        raise FedcoreError('No site kept any segment. Try "segmenter: slic" or "filter: none" in spec.concepts.')

    async def step(fed: Federation, clusters: Clusters) -> Clusters:
        fed.announce("Splitting clusters", clusters.steps - 1, doublings * STEPS_BETWEEN_SPLITS)
        if (clusters.steps - 1) % STEPS_BETWEEN_SPLITS == 0:
            clusters = clusters.split(seeded(seed, "split", str(clusters.steps)))
        return await _lloyd_step(fed, recipe, clusters)

    return await fed.loop("grow", mean, step, until=lambda clusters: clusters.steps > doublings * STEPS_BETWEEN_SPLITS)


async def cluster(fed: Federation, recipe: Recipe, start: Clusters) -> Clusters:
    async def step(fed: Federation, clusters: Clusters) -> Clusters:
        fed.announce("Clustering", clusters.steps - start.steps, MOST_STEPS)
        return await _lloyd_step(fed, recipe, clusters)

    return await fed.loop("kmeans", start, step, until=lambda c: c.settled or c.steps == start.steps + MOST_STEPS)


async def _lloyd_step(fed: Federation, recipe: Recipe, clusters: Clusters) -> Clusters:
    total = await fed.sum("assign", AssignSegments(recipe=recipe, centroids=clusters.centroids, live=clusters.live))
    return clusters.moved_to(total)


def _inspect_layer(model: Classifier, chosen: str | None) -> Layer:
    from fedcore.concepts.probe import Probe
    from fedcore.models.layers import stage_before_last
    from fedcore.models.networks import network_of

    network, size = network_of(model), model.card.framing.size
    usual = architecture_of(model.card.architecture).concept_layer or stage_before_last(network)
    name = usual if chosen is None else chosen
    probe = Probe(network, name)
    warning = (
        f"Only pooling and one linear layer follow {name}, so every TCAV score there is 0 or 1. "
        f"Set spec.concepts.layer to an earlier layer, such as {usual}."
    )
    channels = probe.activations(np.zeros((1, size, size, 3), np.uint8)).shape[1]
    return Layer(name=name, channels=channels, warnings=[warning] if probe.is_followed_by_a_line() else [])
