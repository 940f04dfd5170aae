"""The hub's side of concept discovery: segment, embed and cluster; fit, score and test CAVs; name the concepts."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fedcore.analyses.census.workflow import Census, add_new_sites
from fedcore.analyses.concepts.appearance import appearances
from fedcore.analyses.concepts.changes import changes
from fedcore.analyses.concepts.clustering import Clustering, choose_clustering, cluster, clustering_of, grow, warm_start
from fedcore.analyses.concepts.completeness import completeness
from fedcore.analyses.concepts.dictionary import Dictionary
from fedcore.analyses.concepts.dp_kmeans import cluster_with_noise
from fedcore.analyses.concepts.effects import Effects, MeasureEffects
from fedcore.analyses.concepts.findings import Concept, Findings, flags_of
from fedcore.analyses.concepts.galleries import galleries
from fedcore.analyses.concepts.naming import name_concepts
from fedcore.analyses.concepts.planning import Layer, Plan
from fedcore.analyses.concepts.projection import project_concepts
from fedcore.analyses.concepts.recipe import Recipe
from fedcore.analyses.concepts.segmentation.masks import MAX_AREA
from fedcore.analyses.concepts.stability import MIN_STABILITY, stabilities
from fedcore.analyses.concepts.tcav.examples import curate
from fedcore.analyses.concepts.tcav.uncertainty import mean_interval
from fedcore.analyses.concepts.tcav.workflow import Assessment, assess
from fedcore.bus.blobs import BlobRef
from fedcore.core.errors import listing
from fedcore.models.classifier import Classifier
from fedcore.protocol.federation import Federation
from fedcore.spec.experiment import Spec


async def discover(
    fed: Federation, census: Census, model: Classifier, plan: Plan, spec: Spec, rounds: Mapping[int, BlobRef]
) -> tuple[Findings, Census]:
    """Runs concept discovery. `rounds` refers to the stored models of earlier rounds, which are also scored.

    A site that connects while the others are segmenting still joins, so the updated census is returned too.
    """
    (recipe, (layer, *more_layers), earlier), privacy, seed = plan, spec.privacy, spec.seed
    if privacy.noise_multiplier:
        fed = fed.among(census.sites)
        clusters = await cluster_with_noise(fed, recipe, privacy, seed)
        found = clustering_of(recipe, clusters.merge_duplicates(), None, None)
        recipe = recipe.model_copy(update={"spares_training_images": True})
    else:
        start = await grow(fed.among(census.sites), recipe, seed)
        census = await add_new_sites(fed, census)
        fed = fed.among(census.sites)
        start = await warm_start(fed, recipe, earlier, start) if earlier else start
        found = await choose_clustering(fed, recipe, await cluster(fed, recipe, start, seed), earlier)
    centres, (targets, identities) = found.centres, _targets(recipe, found)
    if not privacy.noise_multiplier:  # clustering again would spend the sites' privacy again
        for identity, stability in zip(identities, await stabilities(fed, recipe, centres, seed), strict=False):
            identity["stability"] = stability

    curation = await curate(fed, recipe, centres)
    main = await assess(fed, curation, targets, model, layer)
    by_layer, by_round = {}, {}
    for index, other in enumerate(more_layers):
        of_layer = fed.within(f"layer-{index}")
        by_layer[other.name] = await assess(of_layer, curation, targets, model, other, f" at {other.name}")
    for number, blob in sorted(rounds.items()):
        checkpoint, of_round = await fed.artifacts.get(Classifier, blob), fed.within(f"round-{number}")
        by_round[number] = await assess(of_round, curation, targets, checkpoint, layer, f" for round {number}")
    fed.announce("Measuring effects")
    effects = await fed.itemise("effects", MeasureEffects(curation=curation, model=model))
    complete = await completeness(fed, recipe, centres, model)
    measured = await appearances(fed, recipe, centres)
    namings, unnamed = await name_concepts(fed, recipe, centres, measured)

    dictionary = Dictionary(
        recipe=plan.recipe,
        layer=layer.name,
        centres=centres,
        ids=found.ids,
        cavs=main.cavs[: len(centres)],
        own_cavs=main.cavs[len(centres) :] if recipe.spec.own else None,
        names={concept: one.name for concept, one in zip(found.ids, namings, strict=True) if one and one.name},
        scores={
            concept: one.score for concept, one in zip(found.ids, main.scores, strict=False) if one.score is not None
        },
        **_inherited(earlier, found.ids),
    )
    projection = await project_concepts(fed, recipe, centres)
    titles = [f"{concept} {dictionary.name_of(concept) or ''}" for concept in found.ids]
    pictures = await galleries(fed, curation, titles + [own.name for own in recipe.spec.own or ()])
    for identity, naming, appearance, silhouette in zip(identities, namings, measured, found.silhouettes, strict=False):
        identity |= {"naming": naming, "description": appearance and appearance.in_words(), "silhouette": silhouette}
    concepts = [
        Concept(
            **identities[n],
            **_support_and_effect(*effects, concept, identities[n], census, recipe),
            gallery=pictures[concept],
            tcav=main.scores[n],
            by_layer={at: one.scores[n] for at, one in by_layer.items()},
            by_round=[(number, one.scores[n]) for number, one in by_round.items()],
        )
        for n, (concept, _) in enumerate(targets)
    ]
    sources: tuple[Layer | Assessment, ...] = (*plan.layers, main, *by_layer.values(), *by_round.values())
    of_concepts = _warnings(concepts, recipe, is_noisy=bool(privacy.noise_multiplier))
    warnings = [*(warning for one in sources for warning in one.warnings), *of_concepts, *unnamed]
    findings = Findings(
        dictionary=dictionary,
        concepts=concepts,
        warnings=warnings,
        changes=changes(earlier, dictionary) if earlier else None,
        completeness=complete,
        curves=found.curves,
        atlas=projection,
    )
    return findings, census


def _targets(recipe: Recipe, found: Clustering) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """The (concept, class) pairs to score, and the fields that identify each pair's `Concept`."""
    pairs, classes = list(enumerate(found.centres.classes)), recipe.classes
    identities = [{"id": found.ids[concept], "label": classes[label]} for concept, label in pairs]
    for concept, own in enumerate(recipe.spec.own or (), len(pairs)):
        for label in dict.fromkeys(own.classes or classes):
            pairs.append((concept, classes.index(label)))
            source = "prompt" if own.prompt else "examples"
            identities.append({"id": f"{label}/{own.name}", "label": label, "source": source})
    return np.array(pairs, np.int64), identities


def _inherited(earlier: Dictionary | None, ids: list[str]) -> dict[str, Any]:
    """The fields that a dictionary takes over from its previous version."""
    if earlier is None:
        return {}
    return {
        "renamed": {concept: given for concept, given in earlier.renamed.items() if concept in ids},
        "retired": [*earlier.retired, *(concept for concept in earlier.ids if concept not in ids)],
        "ancestors": [*earlier.ancestors, earlier.fingerprint],
    }


def _support_and_effect(
    total: Effects, by_site: dict[str, Effects] | None, n: int, identity: dict[str, Any], census: Census, recipe: Recipe
) -> dict[str, Any]:
    """The fields of a `Concept` that come from the ablation of concept `n`, and its flags."""
    images, is_found = int(total.images[n]), "source" not in identity
    support = {site: int(sums.images[n]) for site, sums in (by_site or {}).items()}
    holders = [
        site
        for site in support
        if is_found and any(census.sites[site].images.get(split, {}).get(identity["label"]) for split in recipe.splits)
    ]
    fields: dict[str, Any] = {"support": support, "flags": flags_of(support or {"": images}, holders, recipe.spec)}
    if by_site is None:
        fields["hidden_support"] = images
    if is_found and images:
        fields |= {
            "effect": total.fall[n] / images,
            "effect_interval": mean_interval(total.fall[n], total.square[n], images),
            "area": total.area[n] / images,
        }
    fields["flags"] += ["unstable"] * (identity.get("stability", 1) < MIN_STABILITY)
    fields["flags"] += ["whole image"] * bool(fields.get("area", 0) > MAX_AREA)
    return fields


def _warnings(concepts: list[Concept], recipe: Recipe, is_noisy: bool) -> Iterator[str]:
    found = [concept for concept in concepts if concept.source == "found"]
    if empty := [label for label in recipe.classes if not any(concept.label == label for concept in found)]:
        yield f"There are no concepts for {listing(empty)}: no segments were kept."
    for site in sorted({site for concept in concepts for site in concept.support}):
        if alone := [concept.id for concept in concepts if concept.flags == ["one site"] and concept.support.get(site)]:
            yield f"Only {site} has {listing(alone)}. That may be a mark of the site, and not of the class."
    if unmet := {c.id.rpartition("/")[2] for c in concepts if c.source == "prompt" and not c.images}:
        yield f"No segment fits the prompt of {listing(sorted(unmet))}. Try other words, or give a folder of examples."
    if is_noisy and 2 * len(found) < (asked := int(recipe.spec.per_class) * len(recipe.classes)):
        advice = "Add images, or lower privacy.clusterNoiseMultiplier."
        yield f"Only {len(found)} of {asked} concepts stood out from the noise. {advice}"
