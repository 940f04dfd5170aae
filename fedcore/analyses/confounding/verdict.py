"""Decides from the totals whether the site gives away the label, and writes that as summary.json has it."""

from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np

from fedcore.analyses.census.workflow import Census
from fedcore.analyses.confounding.statistics import MIN_COMPARED, site_only_auroc
from fedcore.analyses.confounding.tasks import CaseMix, Comparison, statistics_of
from fedcore.core.values import Json, Value
from fedcore.data.manifest import Split
from fedcore.models.classifier import ModelConfig

MIN_AT_ONE_SITE = 10  # examples. A rarer class can fall to one site by chance.
NO_PAIRS = "No site has test examples both with and without the class."
NO_COUNTS = "It needs each site's class counts, which this run does not have."


class SiteCounts(NamedTuple):
    """What the census has of a site, for each class."""

    shares: list[float]  # as the site-only baseline has them
    tested: list[tuple[int, int]]  # the negatives and the positives


class Confounding(Value):
    """The totals of the check for site confounding, and what follows from them."""

    sites: list[str]  # that are in `mix`
    described: list[Split]
    mix: CaseMix
    comparison: Comparison

    @property
    def looks(self) -> Literal["different", "alike", "untested"]:
        """Whether examples of the same class look different from site to site."""
        if (contrast := self.comparison.contrast).differences():
            return "different"
        return "alike" if contrast.compared >= MIN_COMPARED else "untested"

    @property
    def is_inseparable(self) -> bool:
        """Whether the sites have different classes, and none has more than one."""
        classes = self.mix.classes
        return bool(((classes.members > 0) & (classes.members < classes.examples)).any() and not classes.mixed.any())

    def lies_at_one_site(self, label: int) -> bool:
        classes = self.mix.classes
        return bool(classes.holders[label] == 1 < classes.sites and classes.members[label] >= MIN_AT_ONE_SITE)


def of_confounding(found: Confounding, card: ModelConfig, census: Census) -> Json:
    names, has_classes = _names(card), card.task != "regression"
    counts = _site_counts(card.classes, census) if has_classes else None
    by_class = {name: _of_class(found, label, has_classes, counts) for label, name in enumerate(names)}
    baseline, contrast = found.comparison.site_only, found.comparison.contrast
    is_inseparable, classes = has_classes and found.is_inseparable, found.mix.classes
    is_visible = found.looks != "alike" and any(own["givenAway"] for own in by_class.values())
    leading = [by_class[names[card.positive]]] if card.positive is not None else list(by_class.values())
    return {
        "flagged": is_inseparable or is_visible or any(own["atOneSite"] for own in by_class.values()),
        "inseparable": is_inseparable,
        **({"alwaysPresent": bool((classes.members == classes.examples).all())} if card.segments else {}),
        "looks": found.looks,
        "differences": [statistics_of(card)[index] for index in contrast.differences()],
        "siteOnly": {
            "accuracy": baseline.right / baseline.examples if has_classes and baseline.examples else None,
            **_means([own["siteOnly"] for own in leading]),
        },
        "withinSite": _means([own["withinSite"] for own in leading]),
        "byClass": by_class,
    }


def _names(card: ModelConfig) -> list[str]:
    if card.task != "regression":
        return card.classes
    return [f"{card.classes[0]} above {card.value_scale.centre if card.value_scale else 0:.12g}"]


def _of_class(found: Confounding, label: int, has_classes: bool, counts: dict[str, SiteCounts] | None) -> Json:
    baseline, within = found.comparison.site_only, found.comparison.within_site.auroc(label)
    balanced, shares, area = baseline.balanced_accuracy(label), None, None
    if counts:
        shares = {site: own.shares[label] for site, own in counts.items()}
        area = site_only_auroc(
            np.array(list(shares.values())), np.array([own.tested[label] for own in counts.values()])
        )
    return {
        "givenAway": baseline.gives_away(label),
        "atOneSite": has_classes and found.lies_at_one_site(label),
        "shares": shares,
        "siteOnly": {
            "auroc": area,
            "balancedAccuracy": balanced and balanced.value,
            "intervals": {"balancedAccuracy": list(balanced[1:])} if balanced else {},
            "whyNull": {} if shares else {"auroc": NO_COUNTS},
        },
        "withinSite": {
            "auroc": within and within.value,
            "intervals": {"auroc": list(within[1:])} if within else {},
            "whyNull": {} if within else {"auroc": NO_PAIRS},
        },
    }


def _site_counts(classes: list[str], census: Census) -> dict[str, SiteCounts] | None:
    """None if the census hides the sites' classes."""
    counts = {}
    for site in census.sites_with("train", "test"):
        if (held := census.sites[site]).names is not None:
            return None
        split: Split = "train" if held.count("train") else "test"
        size, tested = held.count(split), held.count("test")
        positives = [held.count_in(name, "test") for name in classes]
        shares = [held.count_in(name, split) / size for name in classes]
        counts[site] = SiteCounts(shares, [(tested - count, count) for count in positives])
    return counts


def _means(by_class: list[Json]) -> Json:
    """One class's figures as they are, or else the means over the classes that have them."""
    if len(by_class) == 1:
        return by_class[0]
    known = {
        name: [own[name] for own in by_class if own[name] is not None]
        for name in ("auroc", "balancedAccuracy")
        if name in by_class[0]
    }
    why_null = {name: why for own in by_class for name, why in own["whyNull"].items() if not known[name]}
    return {name: fmean(values) if values else None for name, values in known.items()} | {
        "intervals": {},
        "whyNull": why_null,
    }
