"""Two finished runs side by side: their settings, their figures, and the paired tests of their models."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fedcore.analyses.evaluation.paired import COMPARED, PairedFigures
from fedcore.core.values import Json
from fedcore.models.classifier import ModelConfig
from fedcore.report.figures import Figure, figure_in, figures_in, task_of

LEVEL = 0.05  # the family-wise error rate of one comparison's tests


def side_by_side(summaries: list[Json], specs: list[Json]) -> Json:
    """The part of a comparison that needs no data: both runs' figures, and the settings in which `specs` differ."""
    return {"runs": list(map(_of_run, summaries)), "settings": differing_settings(*specs)}


def differing_settings(first: Json, second: Json) -> dict[str, list[Any]]:
    """Both values of each setting that differs, by its path. A section that only one has counts as one setting."""

    def differences(ours: Any, theirs: Any, path: str) -> Iterator[tuple[str, list[Any]]]:
        if isinstance(ours, dict) and isinstance(theirs, dict):
            for name in ours | theirs:
                yield from differences(ours.get(name), theirs.get(name), f"{path}.{name}")
        elif ours != theirs:
            yield path[1:], [True if isinstance(side, dict) else side for side in (ours, theirs)]

    return {path: values for path, values in differences(first, second, "") if not path.startswith("goesOnFrom")}


def setting_in_words(value: Any) -> str:
    return "–" if value is None else {True: "yes", False: "no"}[value] if isinstance(value, bool) else str(value)


def figure_rows(tests: list[Json | None]) -> list[list[str]]:
    """Each figure that either run has, with both runs' values and intervals."""
    figures: dict[str, Figure] = {one.key: one for test in tests if test for one in figures_in(test) if one.key in test}
    return [
        [figure.title, *(figure.with_interval(test) if test else "–" for test in tests)] for figure in figures.values()
    ]


def why_not_comparable(first: ModelConfig, second: ModelConfig) -> str | None:
    if (first.task, first.classes, first.reads) != (second.task, second.classes, second.reads):
        return "The two models do not have the same task, classes and kind of input."
    return None


def sites_withheld_in(summaries: list[Json]) -> list[str]:
    """The sites whose own test figures either run withheld, to hide a small class in its pooled ones.

    A paired test lacks the small class. If it had these sites, the pooled figures less its own would give that away.
    """
    hiding = [one for one in summaries if "bySite" in (one["test"] or {}).get("whyNull", {})]
    return sorted({site for one in hiding for site in one["sites"] if site not in (one["test"]["bySite"] or {})})


def of_paired(found: PairedFigures, card: ModelConfig, is_by_site: bool = False) -> Json:
    """The paired tests, with p-values adjusted by Holm's method. Each difference is the second minus the first."""
    tests, unit = found.tests(), card.value_scale.spread if card.value_scale else 1
    keys = sorted(tests, key=lambda key: tests[key].p)
    adjusted = np.maximum.accumulate([min(1, (len(keys) - rank) * tests[key].p) for rank, key in enumerate(keys)])
    figures = {}
    for key, p in sorted(zip(keys, adjusted.tolist(), strict=True), key=lambda pair: COMPARED.index(pair[0])):
        first, second, change, _ = tests[key]
        has_improved = (change.value < 0) == figure_in({"task": card.task}, key).is_error
        figures[key] = {
            "first": first * unit,
            "second": second * unit,
            "difference": change.value * unit,
            "interval": change.interval and [end * unit for end in change.interval],
            "p": p,
            "better": None if p >= LEVEL else "second" if has_improved else "first",
        }
    differ = any(own["better"] for own in figures.values())
    return {"patients": found.patients, "differ": differ, "aurocIsWithinSites": is_by_site, "figures": figures}


def _of_run(summary: Json) -> Json:
    train = summary["train"] or {}
    return {
        "name": summary["name"],
        "task": task_of(summary),
        "sites": list(summary["sites"]),
        "rounds": len(train.get("rounds", [])),
        "bestRound": train.get("bestRound"),
        "epsilon": summary["privacy"]["epsilon"],
        "shortcuts": len(summary["shortcuts"]),
        "test": summary["test"],
    }
