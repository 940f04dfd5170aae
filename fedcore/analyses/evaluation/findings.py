"""The sentences on the test figures that the report opens with. An older run's summary may lack the newer fields."""

from collections.abc import Iterator

from fedcore.analyses.evaluation.group_gaps import NOTABLE
from fedcore.analyses.evaluation.summary import confusion_cells
from fedcore.core.values import Json
from fedcore.report.section import Finding

MAX_GROUPS = 3  # findings. The table marks the others.


def findings(run: Json) -> Iterator[Finding]:
    if test := run["test"]:
        examples = "images" if run["model"]["imageSize"] else "texts"
        yield _accuracy(test, examples)
        yield from _two_classes(test, examples)
        yield from _decision(run.get("decision"), test)
        yield from _gaps(run, test)
        yield from _groups(test, "")
    if run["external"]:
        yield from _groups(run["external"], " at the held-out sites")


def _accuracy(test: Json, examples: str) -> Finding:
    right = f"The model gets {test['accuracy']:.1%} of {test['images']:,} test {examples} right"
    commonest = max(own["images"] for own in test["byClass"].values()) / test["images"]
    if test["intervals"]["accuracy"][0] <= commonest:
        guess = f"That is not clearly better than always naming the most common class, which gets {commonest:.1%}."
        return Finding(f"{right}. {guess}", "test", True)
    patients = (
        f", from {test['patients']:,} patients" if (test.get("patients") or test["images"]) < test["images"] else ""
    )
    return Finding(f"{right} (95% interval: {_interval(test, 'accuracy')}{patients}).", "test")


def _two_classes(test: Json, examples: str) -> Iterator[Finding]:
    if (positive := test.get("positive")) is None or test["auroc"] is None:
        return
    positives = test["byClass"][positive]["images"]
    yield Finding(
        f"With {positive} as the positive class, sensitivity is {test['sensitivity']:.1%} "
        f"({_interval(test, 'sensitivity')}) on {positives:,} {examples}, specificity {test['specificity']:.1%} "
        f"({_interval(test, 'specificity')}) on {test['images'] - positives:,}, and AUROC {test['auroc']:.3f} "
        f"({_interval(test, 'auroc', '.3f')}).",
        "test",
    )


def _decision(decision: Json | None, test: Json) -> Iterator[Finding]:
    for name, target in ((decision or {}).get("target") or {}).items():
        if test[name] is not None:
            is_missed = test["intervals"][name][1] < target
            outcome = f"On the test data it {'falls to' if is_missed else 'is'} {test[name]:.1%}."
            sentence = f"The threshold was set on validation data for a {name} of {100 * target:g}%. {outcome}"
            yield Finding(sentence, "decision", is_missed)
    if decision and (sets := test["predictionSets"]):
        yield Finding(
            f"The prediction sets, made for {100 * decision['coverage']:g}% coverage, hold the true class in "
            f"{sets['coverage']:.1%} of test cases ({_interval(sets, 'coverage')}), and {sets['single']:.0%} of them "
            "name exactly one class.",
            "decision",
            sets["intervals"]["coverage"][1] < decision["coverage"],
        )


def _gaps(run: Json, test: Json) -> Iterator[Finding]:
    def falls_short(metrics: Json, name: str) -> bool:
        is_clear = name in metrics["intervals"] and metrics["intervals"][name][1] < test["intervals"]["accuracy"][0]
        return is_clear and metrics[name] <= test["accuracy"] - NOTABLE

    if external := run["external"]:
        verb, is_concern = ("falls to", True) if falls_short(external, "accuracy") else ("is", False)
        sentence = f"At the sites that took no part in training, accuracy {verb} {external['accuracy']:.1%}."
        yield Finding(sentence, "external", is_concern)
    if weak := {name: own["sensitivity"] for name, own in test["byClass"].items() if falls_short(own, "sensitivity")}:
        worst = run["classes"].index(name := min(weak, key=weak.__getitem__))
        taken_for = {column: count for true, column, count in confusion_cells(test) if true == worst != column}
        other = run["classes"][max(taken_for, key=taken_for.__getitem__)]
        rest = "takes" if len(taken_for) == 1 else "most often takes"
        sentence = f"The model finds only {weak[name]:.0%} of class {name}, and {rest} the rest for {other}."
        yield Finding(sentence, "by-class", True)
    if weak := {site: own["accuracy"] for site, own in (test["bySite"] or {}).items() if falls_short(own, "accuracy")}:
        site = min(weak, key=weak.__getitem__)
        among = "Of the sites that have figures, the" if test.get("whyNull", {}).get("bySite") else "The"
        yield Finding(f"{among} model does worst at {site}, where it gets {weak[site]:.1%} right.", "test", True)


def _groups(metrics: Json, where: str) -> Iterator[Finding]:
    worse = [
        (gap["p"], f"Where {column} is {group}{where}, {name} is {own[name]:.1%}, against {gap['others']:.1%}")
        for column, groups in (metrics.get("byGroup") or {}).items()
        for group, own in groups.items()
        for name, gap in own["worse"].items()
    ]
    for _, sentence in sorted(worse)[:MAX_GROUPS]:
        yield Finding(f"{sentence} in the other groups. Chance is unlikely to explain that.", "groups", True)


def _interval(metrics: Json, name: str, style: str = ".1%") -> str:
    return " to ".join(format(end, style) for end in metrics["intervals"][name])
