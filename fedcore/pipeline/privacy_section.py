"""Privacy's part of summary.json: ε, and whatever a run released outside it."""

from collections.abc import Iterator
from typing import Any

from fedcore.pipeline.results import Results
from fedcore.privacy.accountant import epsilon_of, merged


def of_privacy(results: Results) -> dict[str, Any]:
    privacy = results.experiment.spec.privacy
    about = _of_masks(results) | {"epsilon": None, "delta": None}
    if not privacy.noise_multiplier:
        return about
    by_site: dict[str, Any] = {
        site: {
            "epsilon": epsilon_of(spends, privacy.delta),
            "spent": [spend.model_dump(by_alias=True) for spend in merged(spends)],
        }
        for site, spends in results.spent.items()
    }
    return about | {
        "epsilon": max((own["epsilon"] for own in by_site.values()), default=0.0),
        "delta": privacy.delta,
        "level": privacy.level,
        "bySite": by_site,
        "outsideBudget": [{"kind": kind, "what": what} for kind, what in _outside_the_budget(results)],
    }


def _of_masks(results: Results) -> dict[str, Any]:
    """`secureSums` names the kinds of work that were masked, in a run that also has figures by site."""
    spec = results.experiment.spec
    protection = results.census.protection_of(spec)
    if results.census.protection is None and spec.privacy.secure_aggregation is None:  # a run that has only begun
        return {"secureAggregation": False, "secureSums": []}
    if protection.is_strict or not protection.masks_totals:
        return {"secureAggregation": protection.is_strict}
    kinds = [
        *(["train"] if spec.train and protection.masks_updates else []),
        *(["clusters", "concepts"] if spec.concepts else []),
    ]
    return {"secureAggregation": bool(kinds) and protection.masks_updates, "secureSums": kinds}


def _outside_the_budget(results: Results) -> Iterator[tuple[str, str]]:
    """By the kinds that the sites' policies and audit logs use."""
    spec, findings, monitored = results.experiment.spec, results.findings, results.monitored
    protection = results.census.protection_of(spec)
    is_older = results.census.protection is None  # the results of version 0.1, which released more beside its noise
    yield (
        "census",
        "Each site's class names, and its number of examples in each split."
        if protection.is_strict
        else "Each site's class names, its number of examples in each class and split, and its data's fingerprint.",
    )
    figures = "Confusion matrices, losses and histograms on validation and test examples, which choose the best round."
    is_checked = spec.model.weights or not spec.train
    yield (
        "evaluate",
        figures + (" Counts of the starting model's answers, on training examples too." if is_checked else ""),
    )
    if spec.privacy.level == "site":
        if spec.train and not protection.masks_updates:
            yield "train", "To the hub alone: each site's clipped update, before the hub adds the noise."
        if findings and not protection.masks_totals:
            yield "clusters", "To the hub alone: each site's clipped cluster sums, before the hub adds the noise."
    if monitored:
        yield "monitor", "Deletion AUC, faithfulness and drift on validation images."
    if findings:
        images = "Most rest on training images" if is_older else "They rest on validation and test images"
        yield "concepts", f"Each concept's CAV, scores, support, effect and name, and the map. {images}."
    if results.provenance:
        what = "Counts of mistakes and histograms of scores, on validation examples"
        if is_older:
            what = "Gradients on a few examples for each mistake and concept, training images among them"
        updates = ", and each site's part in the model before the noise" if spec.privacy.level == "site" else ""
        yield "provenance", f"{what}{updates}."
    if results.analyses:
        yield "other", f"Whatever these analyses ask for: {', '.join(results.analyses)}."
    if (findings and any(concept.gallery for concept in findings.concepts)) or (monitored and monitored.strips):
        yield "thumbnails", "Pictures of real images, from the sites that allow them."
