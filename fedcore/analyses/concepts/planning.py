"""Preflight checks for concept discovery. They run before training, so that a mistake does not cost hours."""

import json
from typing import ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from fedcore.analyses.concepts.changes import check_comparable
from fedcore.analyses.concepts.dictionary import Dictionary
from fedcore.analyses.concepts.recipe import Recipe
from fedcore.analyses.concepts.tcav.examples import examples_in
from fedcore.core.errors import InputError, listing, suggestion
from fedcore.core.values import Value
from fedcore.data.readers.folders import CONCEPTS
from fedcore.models.classifier import Classifier
from fedcore.models.foundation import plugins
from fedcore.models.foundation.catalogue import digests_of, weight_files
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site
from fedcore.protocol.sums import Counts
from fedcore.protocol.tasks import Task, task
from fedcore.spec.concepts import ConceptSpec
from fedcore.spec.model import architecture_of


class Layer(Value):
    """A layer at which CAVs are fitted."""

    name: str
    channels: int
    warnings: list[str]


class Plan(NamedTuple):
    """What the checks before training hand on to concept discovery."""

    recipe: Recipe
    layers: list[Layer]  # the main one first
    earlier: Dictionary | None  # the dictionary that the run starts from


class FoundationModels(Value):
    digests: dict[str, str]  # by model
    features: int = Field(ge=1, le=2**16)


@task("NameModels")
class NameModels(Task[FoundationModels]):
    """Identifies the site's foundation models. Only their digests and the embedder's width leave the site."""

    work: ClassVar[str] = "concepts"
    allow_unmasked: ClassVar[bool] = True
    spec: ConceptSpec

    def run(self, site: Site) -> FoundationModels:
        digests, embedder = digests_of(self.spec), self.spec.models.embedder
        if plugins.is_plugin(embedder):
            return FoundationModels(digests=digests, features=plugins.width_of(embedder))
        config = json.loads(weight_files(self.spec)[embedder].with_name("config.json").read_text())
        return FoundationModels(digests=digests, features=config["hidden_size"])


@task("CountExamples")
class CountExamples(Task[Counts]):
    """Counts the examples of user-defined concepts. Only a count for each folder leaves the site."""

    work: ClassVar[str] = "concepts"
    folders: list[str]

    def run(self, site: Site) -> Counts:
        return Counts(counts=np.array([len(examples_in(site, name)) for name in self.folders], np.int64))

    def zero(self) -> Counts:
        return Counts(counts=np.zeros(len(self.folders), np.int64))


async def prepare(fed: Federation, model: Classifier, spec: ConceptSpec, dictionary: bytes | None = None) -> Plan:
    """Checks the layers, the sites' foundation models, the user-defined concepts and any earlier dictionary."""
    fed.announce("Checking the sites' models")
    layer = await fed.compute_with_torch("layer", Layer, _inspect_layer, model, spec.layer, "layer")
    names = [name for name in dict.fromkeys(spec.more_layers or ()) if name != layer.name]
    more = await fed.compute_with_torch("layers", list[Layer], _inspect_more_layers, model, names)
    (first, agreed), *others = (await fed.collect("models", NameModels(spec=spec))).items()
    for site, models in others:
        if models != agreed:
            differing = [name for name, digest in agreed.digests.items() if models.digests.get(name) != digest]
            raise InputError(
                f"{first} and {site} have different copies of {listing(differing) or spec.models.embedder}, so their "
                "numbers cannot be added. Give every site the same files, and start a new run."
            )
    classes, scale = model.card.classes, model.card.framing.scale
    recipe = Recipe(spec=spec, classes=classes, features=agreed.features, digests=agreed.digests, scale=scale)
    await _check_own_concepts(fed, recipe)
    return Plan(recipe, [layer, *more], _earlier(recipe, dictionary))


def _earlier(recipe: Recipe, content: bytes | None) -> Dictionary | None:
    if (name := recipe.spec.dictionary) is None:
        return None
    if content is None:
        raise InputError('The run has spec.concepts.dictionary, but came without that file. Use "fedcore submit".')
    earlier = Dictionary.parse(content, name)
    advice = "Use its settings in spec.concepts, or remove spec.concepts.dictionary."
    check_comparable(earlier, earlier.model_copy(update={"recipe": recipe}), f"This run and {name}", advice)
    return earlier


async def _check_own_concepts(fed: Federation, recipe: Recipe) -> None:
    for name in (name for own in recipe.spec.own or () for name in own.classes or ()):
        if name not in recipe.classes:
            hint = suggestion(name, recipe.classes)
            raise InputError(f'spec.concepts.own names "{name}", which is not a class. {hint}')
    if folders := recipe.spec.folders:
        found = await fed.sum("examples", CountExamples(folders=folders))
        if empty := [f"{CONCEPTS}/{name}/" for name, count in zip(folders, found.counts, strict=True) if not count]:
            raise InputError(
                f"No site has images in {listing(empty)}, which spec.concepts.own needs. Put the folder {CONCEPTS} "
                'at the top of a site\'s data, or give the concept a "prompt".'
            )


def _inspect_more_layers(model: Classifier, names: list[str]) -> list[Layer]:
    return [_inspect_layer(model, name, "moreLayers") for name in names]


def _inspect_layer(model: Classifier, chosen: str | None, field: str) -> Layer:
    from fedcore.analyses.concepts.tcav.activations import Probe
    from fedcore.models.layers import layer_named, stage_before_last
    from fedcore.models.networks import network_of

    network, size = network_of(model), model.card.framing.size
    default = architecture_of(model.card.architecture).concept_layer or stage_before_last(network)
    name = default if chosen is None else chosen
    layer_named(network, name, f"spec.concepts.{field}")
    probe = Probe(network, name)
    warning = (
        f"Only pooling and one linear layer follow {name}, so every TCAV score there is 0 or 1. "
        f"Set spec.concepts.{field} to an earlier layer, such as {default}."
    )
    channels = probe.activations(np.zeros((1, size, size, 3), np.uint8)).shape[1]
    return Layer(name=name, channels=channels, warnings=[warning] if probe.has_linear_head() else [])
