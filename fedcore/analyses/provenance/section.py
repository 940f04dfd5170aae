"""Which sites taught the model its mistakes and shortcuts, in summary.json and in the report."""

from collections.abc import Iterator

from fedcore.analyses.concepts.section import described
from fedcore.analyses.provenance.label_noise import Mistake
from fedcore.analyses.provenance.rankings import Ranking
from fedcore.analyses.provenance.shortcuts import POWER_AGAINST
from fedcore.analyses.provenance.workflow import Provenance
from fedcore.core.values import Json
from fedcore.report.figures import subject_of, task_of
from fedcore.report.section import Finding, ReportSection, Rows, rows_from

MAX_LISTED = 100  # sites in one ranking
NEEDS_COUNTS = "that needs each site's own counts, which secure aggregation hides."
RARE = 5  # times fewer images at all other sites together


def of_provenance(provenance: Provenance, classes: list[str]) -> Json:
    inquiry, power = provenance.inquiry, provenance.shortcut_power
    named = {row["site"]: row for row in reversed(suspects(provenance, classes))}

    def worst_pair(site: str) -> dict[str, str]:
        if site in named:
            return {key: named[site][key] for key in ("class", "takenFor")}
        return _pair(max(inquiry.mistakes, key=lambda one: one.count * one.ranking.score_of(site)), classes)

    return {
        "rounds": [number for number, _ in provenance.rounds],
        "keptAt": provenance.kept_at and provenance.kept_at.model_dump(),
        "notTraced": provenance.not_traced,
        "labelsUntested": provenance.labels_untested,
        "shortcutPower": power and {"pairs": power.pairs, "withPower": power.with_power},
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


def suspects(provenance: Provenance, classes: list[str]) -> list[Json]:
    return [
        {"site": one.site, "class": classes[one.truth], "takenFor": classes[one.label], "p": one.p}
        for one in provenance.inquiry.suspects
    ]


def of_ranking(ranking: Ranking | None) -> list[Json]:
    return [one.model_dump() for one in ranking.sites[:MAX_LISTED]] if ranking else []


def taught_by(rankings: dict[str, Ranking]) -> dict[str, Json]:
    """The fields that provenance adds to each concept or cue that it traced, by its id."""
    return {
        name: {"taughtBy": of_ranking(ranking), "taughtByIsConclusive": bool(ranking.is_conclusive)}
        for name, ranking in rankings.items()
    }


def _pair(mistake: Mistake, classes: list[str]) -> dict[str, str]:
    return {"class": classes[mistake.label], "takenFor": classes[mistake.answer]}


def is_traced(run: Json) -> bool:
    """Whether the run could tell which site taught the model a concept or a mistake."""
    return not (run["provenance"] or {}).get("notTraced")


def suspicion(suspect: Json, is_traced: bool) -> str:
    site, truth, label = suspect["site"], suspect["class"], suspect["takenFor"]
    if is_traced:
        return f"{site} taught the model to take {truth} for {label}."
    return f"What {site} labels {label} looks more like {truth} than at the other sites."


def own_suspects(run: Json) -> list[Json]:
    """A run with `labelErrors` has that analysis's suspects, and reports them there."""
    return [] if run.get("labelErrors") else run["suspects"]


def concept_shortcuts(run: Json) -> list[Json]:
    """Those that rest on the counts alone. A run that looks for regions has none, as it tests its concepts."""
    return [shortcut for shortcut in run["shortcuts"] if "verdict" not in shortcut]


def _how_rare(support: dict[str, int], site: str) -> str:
    if RARE * (elsewhere := sum(support.values()) - support[site]) <= support[site]:
        return "Hardly any other site's images have it."
    return f"Of the images that were segmented, {support[site]} have it there, and {elsewhere} at the other sites."


def _findings(run: Json) -> Iterator[Finding]:
    concepts = {concept["id"]: concept for concept in run["concepts"]}
    for number, shortcut in enumerate(concept_shortcuts(run), 1):
        concept, site = concepts[shortcut["concept"]], shortcut["site"]
        part = "taught" if is_traced(run) else "holds"
        sentence = (
            f"The model relies on {described(concept)} for {subject_of(run, concept['class'])}; {site} {part} it."
        )
        sentence += f" {_how_rare(concept['support'], site)}"
        yield Finding(sentence, f"shortcut-{number}", True, concept["id"], sites=[site])
    if (power := (run["provenance"] or {}).get("shortcutPower")) and not concept_shortcuts(run):
        yield _without_a_shortcut(power, is_strict=run["labels"] is None)
    for one in own_suspects(run):
        sentence = f"{suspicion(one, is_traced(run))} Check its labels."
        yield Finding(sentence, "provenance", True, kind="labels", sites=[one["site"]])
    if run["provenance"] and not (run["suspects"] or run.get("labelErrors") or task_of(run) == "segmentation"):
        sentence = f"Whether a site has wrong labels could not be tested: {_why_labels_are_untested(run)}"
        yield Finding(sentence, "provenance", kind="labels-untested")


def _without_a_shortcut(power: Json, is_strict: bool) -> Finding:
    if is_strict or not power["withPower"]:
        why = NEEDS_COUNTS if is_strict else "the sites have segmented too few images of the classes that they share."
        sentence = f"Whether a concept is one site's shortcut could not be tested: {why}"
        return Finding(sentence, "provenance", kind="shortcut-untested")
    sentence = (
        f"No concept was shown to be one site's shortcut. The counts would show one that is on {POWER_AGAINST:.0%} of "
        f"a site's images of a class and nowhere else, for {power['withPower']} of {power['pairs']} pairs of a site "
        "and a class. A mark that did not become a concept was not tested."
    )
    return Finding(sentence, "provenance", kind="shortcut-not-found")


def _why_labels_are_untested(run: Json) -> str:
    if run["labels"] is None:
        return NEEDS_COUNTS
    if task_of(run) == "regression":
        return "a site's values may be unusual for good reasons."
    if run["provenance"].get("labelsUntested"):
        return (
            "the sites' images look different, and that alone can make one site's labels seem wrong. "
            'Add "labelErrors: {}" to the Experiment, whose test allows for that.'
        )
    sentence = "none stands out in the model's mistakes, but those can hide many wrong labels."
    can_be_added = task_of(run) != "multilabel" and run["model"].get("imageSize") and "inputShape" not in run["model"]
    return sentence + (' Add "labelErrors: {}" to the Experiment, which tests all examples.' if can_be_added else "")


def _tables(run: Json) -> Iterator[tuple[str, Rows]]:
    by_site = (one | site for one in (run["provenance"] or {}).get("mistakes", []) for site in one["sites"])
    yield "mistakes", rows_from(["class", "takenFor", "count", "of", "site", "score", "share"], by_site)


SECTION = ReportSection(
    "analyses/provenance/section.html.jinja",
    position=90,
    findings_position=10,
    findings=_findings,
    tables=_tables,
    variables=lambda run, _: {"concept_shortcuts": concept_shortcuts(run), "own_suspects": own_suspects(run)},
    links=lambda run: {"provenance": "Sites"} if run["provenance"] else {},
)
