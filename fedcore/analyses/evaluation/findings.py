"""The report's opening sentences on the test figures. An older run's summary may lack the newer fields."""

from collections.abc import Iterator

from fedcore.analyses.evaluation.group_gaps import NOTABLE, NOTABLE_RATIO
from fedcore.analyses.evaluation.headlines import collapse, headlines
from fedcore.analyses.evaluation.outlines import outline_findings
from fedcore.analyses.evaluation.summary import confusion_cells
from fedcore.core.errors import listing
from fedcore.core.values import Json
from fedcore.report.figures import FIGURES, Figure, by_group_figure, figure_in, leading_figures, task_of
from fedcore.report.section import Finding

MAX_GROUPS = 3  # that get a finding of their own. The table marks all the groups that are worse.


def findings(run: Json) -> Iterator[Finding]:
    if test := run["test"]:
        yield from headlines(run)
        yield from _decision(run.get("decision"), test)
        yield from _gaps(run, test)
        yield from _groups(test, "")
        if task_of(run) == "segmentation":
            look_different = (run.get("confounding") or {}).get("looks") == "different"
            yield from outline_findings(test, len(run["sites"]) - len(run["heldOut"]), look_different)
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


def _decision(decision: Json | None, test: Json) -> Iterator[Finding]:
    for name, target in ((decision or {}).get("target") or {}).items():
        goal = f"set on validation data for a {name} of {100 * target:g}%"
        if task_of(test) == "multilabel":
            rated = {label: own for label, own in test["byClass"].items() if own[name] is not None}
            short = [f"{label} ({own[name]:.0%})" for label, own in rated.items() if own["intervals"][name][1] < target]
            outcome = f"it falls short for {listing(short)}" if short else "no label clearly falls short of that"
            sentence = f"Each label's threshold was {goal}. On the test data {outcome}.{_price(name, test)}"
            yield Finding(sentence, "decision", bool(short))
        elif test[name] is not None:
            is_missed = test["intervals"][name][1] < target
            outcome = f"On the test data it {'falls to' if is_missed else 'is'} {test[name]:.1%}."
            yield Finding(f"The threshold was {goal}. {outcome}", "decision", is_missed)
    if decision and (sets := test["predictionSets"]):
        made, held = f"made for {100 * decision['coverage']:g}% coverage", f"{sets['coverage']:.1%} of test cases"
        held += f" ({FIGURES['coverage'].interval(sets)})"
        if half := decision.get("halfWidth"):
            sentence = f"The prediction intervals of ±{half:,.4g}, {made}, hold the true value in {held}."
        else:
            single = f"{sets['single']:.0%} of them name exactly one class"
            sentence = f"The prediction sets, {made}, hold the true class in {held}, and {single}."
        yield Finding(sentence, "decision", sets["intervals"]["coverage"][1] < decision["coverage"])


def _price(target: str, test: Json) -> str:
    """A sentence on what the labels' thresholds cost in specificity, or in sensitivity if that was not the target."""
    other = "specificity" if target == "sensitivity" else "sensitivity"
    if not (rates := {label: own[other] for label, own in test["byClass"].items() if own[other] is not None}):
        return ""
    lowest, highest = min(rates, key=rates.__getitem__), max(rates, key=rates.__getitem__)
    return f" The {other} then runs from {rates[lowest]:.0%} for {lowest} to {rates[highest]:.0%} for {highest}."


def _gaps(run: Json, test: Json) -> Iterator[Finding]:
    main = leading_figures(run)[0]
    if (external := run["external"]) and external[main.key] is not None:
        is_concern = is_clearly_worse(external, main, test)
        verb = "is" if not is_concern else "rises to" if main.is_error else "falls to"
        sentence = f"At the sites that took no part in training, {main.name} {verb} {main.of(external)}."
        yield Finding(sentence, "external", is_concern)
    if task_of(run) in ("multiclass", "ordinal") and not collapse(test, run["classes"], ""):
        yield from _weakest_class(run, test)
    if weak := {site: own for site, own in (test["bySite"] or {}).items() if is_clearly_worse(own, main, test)}:
        site = (max if main.is_error else min)(weak, key=lambda site: weak[site][main.key])
        among = "Of the sites that have figures, the" if test.get("whyNull", {}).get("bySite") else "The"
        score = main.of(weak[site])
        there = f"it gets {score} right" if main.key == "accuracy" else f"its {main.name} is {score}"
        yield Finding(f"{among} model does worst at {site}, where {there}.", "test", True, sites=[site])


def _weakest_class(run: Json, test: Json) -> Iterator[Finding]:
    rate, by_class = FIGURES["sensitivity"], test["byClass"].items()
    if weak := {name: own[rate.key] for name, own in by_class if is_clearly_worse(own, rate, test, "accuracy")}:
        worst = run["classes"].index(name := min(weak, key=weak.__getitem__))
        taken_for = {column: count for true, column, count in confusion_cells(test) if true == worst != column}
        other = run["classes"][max(taken_for, key=taken_for.__getitem__)]
        takes = "takes" if len(taken_for) == 1 else "most often takes"
        share, rest = (f"only {weak[name]:.0%}", "the rest") if weak[name] else ("none", "it")
        sentence = f"The model finds {share} of class {name}, and {takes} {rest} for {other}."
        yield Finding(sentence, "by-class", True)


def _groups(metrics: Json, where: str) -> Iterator[Finding]:
    worse = []
    for column, groups in (metrics.get("byGroup") or {}).items():
        for group, own in groups.items():
            for key, gap in own["worse"].items():
                figure = figure_in(metrics, key)
                compared = f"{figure.name} is {figure.of(own)}, against {gap['others']:{figure.style}}"
                worse.append((gap["p"], f"Where {column} is {group}{where}, {compared}"))
    for _, sentence in sorted(worse)[:MAX_GROUPS]:
        yield Finding(f"{sentence} in the other groups. Chance is unlikely to explain that.", "groups", True)
    if metrics.get("byGroup") and not worse:
        yield _without_a_worse_group(metrics, where)


def _without_a_worse_group(metrics: Json, where: str) -> Finding:
    """The finding that no group is worse. It names the worst figure that a group's interval still allows."""
    figure = by_group_figure(metrics)
    bounds = []
    for column, groups in metrics["byGroup"].items():
        shown = {group: own["intervals"][figure.key] for group, own in groups.items() if figure.key in own["intervals"]}
        bounds += [(ends[figure.is_error], column, group) for group, ends in shown.items() if len(shown) > 1]
    if not bounds:
        sentence = f"Groups of patients could not be compared{where}, as no column has two with enough patients."
        return Finding(sentence, "groups", kind="groups-untested")
    bound, column, group = (max if figure.is_error else min)(bounds)
    sentence = (
        f"No group of patients was shown to fare worse than the others{where}. The test does not rule out that "
        f"{figure.name} is {bound:{figure.style}} where {column} is {group}."
    )
    return Finding(sentence, "groups", kind="groups-not-found")
