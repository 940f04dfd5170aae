"""The sentences on the test figures that the report opens with. An older run's summary may lack the newer fields."""

from collections.abc import Iterator

from fedcore.analyses.evaluation.group_gaps import NOTABLE, NOTABLE_RATIO
from fedcore.analyses.evaluation.summary import confusion_cells
from fedcore.core.errors import listing
from fedcore.core.values import Json
from fedcore.report.figures import FIGURES, Figure, figure_in, leading_figures, task_of
from fedcore.report.section import Finding

MAX_GROUPS = 3  # findings. The table marks the others.
NOTABLE_BIAS = 0.25  # of the mean absolute error


def findings(run: Json) -> Iterator[Finding]:
    if test := run["test"]:
        examples = "images" if run["model"]["imageSize"] else "texts"
        yield from HEADLINES[task_of(run)](run, test, examples)
        yield from _decision(run.get("decision"), test)
        yield from _gaps(run, test)
        yield from _groups(test, "")
    if run["external"]:
        yield from _groups(run["external"], " at the held-out sites")


def is_clearly_worse(metrics: Json, figure: Figure, test: Json, against: str | None = None) -> bool:
    """Whether a figure is notably worse than the test's figure `against`, with intervals that do not meet."""
    key, against = figure.key, against or figure.key
    if key not in metrics["intervals"] or against not in test["intervals"]:
        return False
    (low, high), (test_low, test_high) = metrics["intervals"][key], test["intervals"][against]
    if figure.is_error:
        return low > test_high and metrics[key] >= NOTABLE_RATIO * test[against]
    return high < test_low and metrics[key] <= test[against] - NOTABLE


def _of_classes(run: Json, test: Json, examples: str) -> Iterator[Finding]:
    yield _accuracy(test, examples)
    yield from _two_classes(test, examples)


def _of_grades(run: Json, test: Json, examples: str) -> Iterator[Finding]:
    if test["kappa"] is not None:
        agreement = f"The model's grades agree with the true ones with a quadratic kappa of {_shown(test, 'kappa')}"
        off = f"and are off by {figure_in(test, 'mae').of(test)} of a grade on average."
        is_chance = test["intervals"].get("kappa", [test["kappa"]])[0] <= 0
        yield Finding(f"{agreement}, {off}" + " That is not clearly better than chance." * is_chance, "test", is_chance)
    yield from _of_classes(run, test, examples)


def _of_labels(run: Json, test: Json, examples: str) -> Iterator[Finding]:
    rated = {name: own for name, own in test["byClass"].items() if own["auroc"] is not None}
    if test["auroc"] is not None:
        is_chance = test["intervals"]["auroc"][0] <= 0.5
        sentence = (
            f"Over {len(rated)} labels, the model's mean AUROC is {_shown(test, 'auroc')} on {_tested(test, examples)}."
        )
        yield Finding(sentence + " That is not clearly better than chance." * is_chance, "test", is_chance)
    if unproved := [name for name, own in rated.items() if own["intervals"]["auroc"][0] <= 0.5]:
        sentence = f"The test does not show that the model is better than chance at {listing(unproved)}."
        yield Finding(sentence, "by-class", True)
    missed = {name: own["sensitivity"] for name, own in rated.items() if own["intervals"]["sensitivity"][1] < 0.5}
    if missed:
        shares = listing(f"{name} ({missed[name]:.0%})" for name in sorted(missed, key=missed.__getitem__))
        is_set = (run["decision"] or {}).get("thresholds")
        advice = (
            "" if is_set else " It calls a label from a probability of 0.5 on, which evaluation.operatingPoint changes."
        )
        yield Finding(f"The model finds under half of the cases of {shares}.{advice}", "by-class", True)


def _of_values(run: Json, test: Json, examples: str) -> Iterator[Finding]:
    (name,), is_chance = run["classes"], test["intervals"].get("r2", [test["r2"] or 0])[0] <= 0
    off = f"The model's {name} is off by {_shown(test, 'mae')} on average, on {_tested(test, examples)}."
    if is_chance:
        yield Finding(f"{off} That is not clearly better than always predicting their mean.", "test", True)
    else:
        yield Finding(f"{off} It accounts for {test['r2']:.0%} of the variance among them (R²).", "test")
    low, high = test["intervals"].get("bias", (0, 0))
    if low * high > 0 and abs(test["bias"]) >= NOTABLE_BIAS * test["mae"]:
        side = "high" if test["bias"] > 0 else "low"
        yield Finding(f"The model's {name} runs too {side}: its bias is {_shown(test, 'bias')}.", "test", True)


HEADLINES = {"multiclass": _of_classes, "ordinal": _of_grades, "multilabel": _of_labels, "regression": _of_values}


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
        f"({_interval(test, 'auroc')}).",
        "test",
    )


def _decision(decision: Json | None, test: Json) -> Iterator[Finding]:
    for name, target in ((decision or {}).get("target") or {}).items():
        goal = f"set on validation data for a {name} of {100 * target:g}%"
        if task_of(test) == "multilabel":
            rated = {label: own for label, own in test["byClass"].items() if own[name] is not None}
            short = [f"{label} ({own[name]:.0%})" for label, own in rated.items() if own["intervals"][name][1] < target]
            outcome = f"it falls short for {listing(short)}" if short else "no label clearly falls short of that"
            yield Finding(f"Each label's threshold was {goal}. On the test data {outcome}.", "decision", bool(short))
        elif test[name] is not None:
            is_missed = test["intervals"][name][1] < target
            outcome = f"On the test data it {'falls to' if is_missed else 'is'} {test[name]:.1%}."
            yield Finding(f"The threshold was {goal}. {outcome}", "decision", is_missed)
    if decision and (sets := test["predictionSets"]):
        made, held = f"made for {100 * decision['coverage']:g}% coverage", f"{sets['coverage']:.1%} of test cases"
        held += f" ({_interval(sets, 'coverage')})"
        if half := decision.get("halfWidth"):
            sentence = f"The prediction intervals of ±{half:,.4g}, {made}, hold the true value in {held}."
        else:
            single = f"{sets['single']:.0%} of them name exactly one class"
            sentence = f"The prediction sets, {made}, hold the true class in {held}, and {single}."
        yield Finding(sentence, "decision", sets["intervals"]["coverage"][1] < decision["coverage"])


def _gaps(run: Json, test: Json) -> Iterator[Finding]:
    main = leading_figures(run)[0]
    if (external := run["external"]) and external[main.key] is not None:
        is_concern = is_clearly_worse(external, main, test)
        verb = "is" if not is_concern else "rises to" if main.is_error else "falls to"
        sentence = f"At the sites that took no part in training, {main.name} {verb} {main.of(external)}."
        yield Finding(sentence, "external", is_concern)
    if task_of(run) in ("multiclass", "ordinal"):
        yield from _weakest_class(run, test)
    if weak := {site: own for site, own in (test["bySite"] or {}).items() if is_clearly_worse(own, main, test)}:
        site = (max if main.is_error else min)(weak, key=lambda site: weak[site][main.key])
        among = "Of the sites that have figures, the" if test.get("whyNull", {}).get("bySite") else "The"
        there = (
            f"it gets {main.of(weak[site])} right"
            if main.key == "accuracy"
            else f"its {main.name} is {main.of(weak[site])}"
        )
        yield Finding(f"{among} model does worst at {site}, where {there}.", "test", True)


def _weakest_class(run: Json, test: Json) -> Iterator[Finding]:
    rates = (
        pair for pair in test["byClass"].items() if is_clearly_worse(pair[1], FIGURES["sensitivity"], test, "accuracy")
    )
    if weak := {name: own["sensitivity"] for name, own in rates}:
        worst = run["classes"].index(name := min(weak, key=weak.__getitem__))
        taken_for = {column: count for true, column, count in confusion_cells(test) if true == worst != column}
        other = run["classes"][max(taken_for, key=taken_for.__getitem__)]
        rest = "takes" if len(taken_for) == 1 else "most often takes"
        sentence = f"The model finds only {weak[name]:.0%} of class {name}, and {rest} the rest for {other}."
        yield Finding(sentence, "by-class", True)


def _groups(metrics: Json, where: str) -> Iterator[Finding]:
    worse = [
        (
            gap["p"],
            f"Where {column} is {group}{where}, {one.name} is {one.of(own)}, against {gap['others']:{one.style}}",
        )
        for column, groups in (metrics.get("byGroup") or {}).items()
        for group, own in groups.items()
        for one, gap in ((figure_in(metrics, key), gap) for key, gap in own["worse"].items())
    ]
    for _, sentence in sorted(worse)[:MAX_GROUPS]:
        yield Finding(f"{sentence} in the other groups. Chance is unlikely to explain that.", "groups", True)


def _tested(test: Json, examples: str) -> str:
    return f"{test['images']:,} test {examples}" + f" of {test['patients']:,} patients" * (
        test["patients"] < test["images"]
    )


def _shown(metrics: Json, key: str) -> str:
    figure = figure_in(metrics, key)
    return figure.of(metrics) + (f" (95% interval: {ends})" if (ends := figure.interval(metrics)) else "")


def _interval(metrics: Json, key: str) -> str:
    return FIGURES[key].interval(metrics)
