"""Provenance's part of summary.json."""

from typing import Any

from fedcore.analyses.evaluation.intervals import Metrics
from fedcore.analyses.evaluation.section import of_pooled
from fedcore.analyses.provenance.label_noise import Mistake
from fedcore.analyses.provenance.rankings import Ranking
from fedcore.analyses.provenance.unlearning import Undone
from fedcore.analyses.provenance.workflow import Provenance

MAX_LISTED = 100  # sites in one ranking


def of_provenance(provenance: Provenance, classes: list[str]) -> dict[str, Any]:
    inquiry = provenance.inquiry
    named = {row["site"]: row for row in reversed(suspects(provenance, classes))}

    def worst_pair(site: str) -> dict[str, str]:
        if site in named:
            return {key: named[site][key] for key in ("class", "takenFor")}
        return _pair(max(inquiry.mistakes, key=lambda one: one.count * one.ranking.score_of(site)), classes)

    return {
        "rounds": [number for number, _ in provenance.rounds],
        "keptAt": provenance.kept_at and provenance.kept_at.model_dump(),
        "notTraced": provenance.not_traced,
        "mistakes": [
            {
                **_pair(mistake, classes),
                "count": mistake.count,
                "of": mistake.of,
                "sites": of_ranking(mistake.ranking),
                "conclusive": mistake.ranking.is_conclusive,
            }
            for mistake in inquiry.mistakes
        ],
        "responsibility": [row | worst_pair(row["site"]) for row in of_ranking(inquiry.overall)],
    }


def suspects(provenance: Provenance, classes: list[str]) -> list[dict[str, Any]]:
    return [
        {"site": one.site, "class": classes[one.truth], "takenFor": classes[one.label], "p": one.p}
        for one in provenance.inquiry.suspects
    ]


def of_ranking(ranking: Ranking | None) -> list[dict[str, Any]]:
    return [one.model_dump() for one in ranking.sites[:MAX_LISTED]] if ranking else []


def of_undo(undone: Undone, repaired: Metrics | None, classes: list[str]) -> dict[str, Any]:
    stages = {"before": undone.before, "subtracted": undone.subtracted, "after": repaired}
    return {"run": undone.run, "site": undone.site, **{name: of_pooled(one, classes) for name, one in stages.items()}}


def _pair(mistake: Mistake, classes: list[str]) -> dict[str, str]:
    return {"class": classes[mistake.label], "takenFor": classes[mistake.answer]}
