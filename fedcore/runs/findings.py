"""What a run found, in plain sentences. Those that call for action come first."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from fedcore.analyses.census.section import by_site, losses
from fedcore.analyses.concepts.section import largest_effects, small_but_decisive
from fedcore.analyses.evaluation.section import confusion_cells
from fedcore.core.errors import listing
from fedcore.core.values import Json

NOTABLE = 0.05  # a gap in accuracy. It must also lie outside the 95% intervals.
WEAK_EPSILON = 20


class Finding(NamedTuple):
    sentence: str
    evidence: str  # its anchor in the page
    is_concern: bool = False
    concept: str | None = None  # whose pictures go with it


def findings_of(run: Json) -> list[Finding]:
    kinds = (_faults, _performance, _gaps, _comparisons, _concepts, _heatmaps, _plugged, _participation, _privacy)
    return sorted((finding for kind in kinds for finding in kind(run)), key=lambda finding: not finding.is_concern)


def concept_anchors(run: Json) -> dict[str, str]:
    return {concept["id"]: f"concept-{number}" for number, concept in enumerate(run["concepts"])}


def is_traced(run: Json) -> bool:
    """Whether the run could tell which site taught the model a concept or a mistake."""
    return not (run["provenance"] or {}).get("notTraced")


def _faults(run: Json) -> Iterator[Finding]:
    concepts = {concept["id"]: concept for concept in run["concepts"]}
    for number, shortcut in enumerate(run["shortcuts"], 1):
        concept, site = concepts[shortcut["concept"]], shortcut["site"]
        part = "taught" if is_traced(run) else "holds"
        sentence = f"The model relies on {_described(concept)} for class {concept['class']}; {site} {part} it."
        yield Finding(f"{sentence} Hardly any other site's images have it.", f"shortcut-{number}", True, concept["id"])
    for one in run["suspects"]:
        yield Finding(f"{suspicion(one, is_traced(run))} Check its labels.", "provenance", True)


def suspicion(suspect: Json, is_traced: bool) -> str:
    site, truth, label = suspect["site"], suspect["class"], suspect["takenFor"]
    if is_traced:
        return f"{site} taught the model to take {truth} for {label}."
    return f"What {site} labels {label} looks more like {truth} than at the other sites."


def _performance(run: Json) -> Iterator[Finding]:
    examples = "images" if run["model"]["imageSize"] else "texts"
    if test := run["test"]:
        low, high = test["intervals"]["accuracy"]
        right = f"The model gets {test['accuracy']:.1%} of {test['images']:,} test {examples} right"
        if low <= (commonest := max(own["images"] for own in test["byClass"].values()) / test["images"]):
            guess = f"That is not clearly better than always naming the most common class, which gets {commonest:.1%}."
            yield Finding(f"{right}. {guess}", "test", True)
        else:
            yield Finding(f"{right} (95% interval: {low:.1%} to {high:.1%}).", "test")
    elif (train := run["train"]) and (val := train["rounds"][train["bestRound"] - 1]["val"]):
        best = (
            f"The best of {len(train['rounds'])} rounds{' so far' * bool(run.get('soFar'))}, round {train['bestRound']}"
        )
        yield Finding(f"{best}, gets {val['accuracy']:.1%} of the validation {examples} right.", "training")


def _gaps(run: Json) -> Iterator[Finding]:
    if not (test := run["test"]):
        return

    def falls_short(figures: Json, name: str) -> bool:
        is_clear = name in figures["intervals"] and figures["intervals"][name][1] < test["intervals"]["accuracy"][0]
        return is_clear and figures[name] <= test["accuracy"] - NOTABLE

    if (external := run["external"]) and falls_short(external, "accuracy"):
        sentence = f"At the sites that took no part in training, accuracy falls to {external['accuracy']:.1%}."
        yield Finding(sentence, "external", True)
    elif external:
        yield Finding(
            f"At the sites that took no part in training, accuracy is {external['accuracy']:.1%}.", "external"
        )
    if weak := {name: own["sensitivity"] for name, own in test["byClass"].items() if falls_short(own, "sensitivity")}:
        worst = run["classes"].index(name := min(weak, key=weak.__getitem__))
        taken_for = {column: count for true, column, count in confusion_cells(test) if true == worst != column}
        other = run["classes"][max(taken_for, key=taken_for.__getitem__)]
        sentence = f"The model finds only {weak[name]:.0%} of class {name}, and most often takes the rest for {other}."
        yield Finding(sentence, "by-class", True)
    if weak := {site: own["accuracy"] for site, own in (test["bySite"] or {}).items() if falls_short(own, "accuracy")}:
        site = min(weak, key=weak.__getitem__)
        yield Finding(f"The model does worst at {site}, where it gets {weak[site]:.1%} right.", "test", True)


def _comparisons(run: Json) -> Iterator[Finding]:
    if (undo := run["undo"]) and undo["before"] and undo["after"]:
        change = f"from {undo['before']['accuracy']:.1%} to {undo['after']['accuracy']:.1%}"
        yield Finding(f"Taking {undo['site']} out of the model changed accuracy {change}.", "undo")
    scores: dict[str, list[float]] = {}
    for one in run["baselines"]:
        scores.setdefault(one["kind"], []).extend([one["test"]["accuracy"]] if one["test"] else [])
    if alone := scores.get("alone"):
        yield Finding(f"A site that trains alone gets {sum(alone) / len(alone):.1%} right on average.", "baselines")
    for accuracy in scores.get("centralised", []):
        yield Finding(f"Training on all the data in one place gets {accuracy:.1%} right.", "baselines")


def _concepts(run: Json) -> Iterator[Finding]:
    told, anchors = {shortcut["concept"] for shortcut in run["shortcuts"]}, concept_anchors(run)
    for concept in [one for one in small_but_decisive(run["concepts"]) if one["id"] not in told][:1]:
        told.add(concept["id"])
        sentence = f"For class {concept['class']}, the model leans on {_described(concept)}, though that covers only"
        sentence += f" {concept['area']:.0%} of an image. Check that it belongs there."
        yield Finding(sentence, anchors[concept["id"]], True, concept["id"])
    for concept in [one for one in largest_effects(run["concepts"])[:1] if one["id"] not in told and one["effect"] > 0]:
        sentence = f"The concept with the largest effect is {_described(concept)}, for class {concept['class']}."
        yield Finding(sentence, anchors[concept["id"]], concept=concept["id"])


def _heatmaps(run: Json) -> Iterator[Finding]:
    best = run["train"]["bestRound"] if run["train"] else 0
    for reading in (one for one in (run["monitor"] or {}).get("rounds", []) if one["round"] == best):
        spread = reading["faithfulness"]
        if spread["mean"] > 2 * spread["std"] / math.sqrt(reading["images"]):
            sentence = (
                "The heatmaps show where the model looks: hiding their hot parts sways it more than hiding others."
            )
        else:
            sentence = (
                "Do not lean on the heatmaps: hiding their hot parts is not clearly worse than hiding any others."
            )
        yield Finding(sentence, "monitor")


def _plugged(run: Json) -> Iterator[Finding]:
    for number, table in enumerate(run["analyses"].values(), 1):
        yield from (Finding(sentence, f"analysis-{number}") for sentence in table["findings"])


def _participation(run: Json) -> Iterator[Finding]:
    yield from (Finding(sentence, "participation", True) for sentence, matters in losses(run["steps"]) if matters)
    trained = {site: record.trained for site, record in sorted(by_site(run["steps"]).items()) if record.trained[False]}
    if lapses := [f"{site} in {rounds[False]} of {rounds.total()}" for site, rounds in trained.items()]:
        yield Finding(f"Some rounds of training went ahead without a site: {listing(lapses, 3)}.", "participation")


def _privacy(run: Json) -> Iterator[Finding]:
    privacy = run["privacy"]
    if (epsilon := privacy["epsilon"]) is not None:
        whom = "training example" if privacy["level"] == "record" else "site"
        verdict = ", which is so large that it guarantees next to nothing" * (epsilon > WEAK_EPSILON)
        where = "In the model" if run["train"] else "In the concepts' centroids"
        sentence = f"{where}, noise hides any one {whom} with ε = {epsilon:,.2f}{verdict}."
        yield Finding(f"{sentence} Counts and test figures have no noise.", "privacy", bool(verdict))
    if privacy["secureAggregation"]:
        yield Finding("The hub saw only the sums of the sites' updates, and no single one.", "privacy")


def _described(concept: Json) -> str:
    """A name is mostly a model's guess."""
    for site, name in concept["namedAt"].items():
        return f"what {site} calls “{name}” ({concept['id']})"
    return (
        f"what looks like “{concept['name']}” ({concept['id']})" if concept["name"] else f"the pattern {concept['id']}"
    )
