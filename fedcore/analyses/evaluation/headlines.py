"""The sentences that say how good the model is on the test data, for each task."""

from collections import Counter
from collections.abc import Iterator

from fedcore.analyses.evaluation.summary import confusion_cells
from fedcore.core.errors import listing
from fedcore.core.values import Json
from fedcore.report.figures import FIGURES, examples_in, figure_in, task_of
from fedcore.report.section import Finding

NOTABLE_BIAS = 0.25  # of the mean absolute error
POOR_DICE = 0.5
NOTABLE_SHARE = 0.1  # of the patients, in whom a structure is missed or falsely marked
COLLAPSED = 0.95  # the share of the examples that get one answer
LIKE_CHANCE = " That is not clearly better than chance."
ROUNDING = 1e-6  # a model that always gives one answer has a kappa of 0, to within this


def headlines(run: Json) -> Iterator[Finding]:
    of_task = {
        "multiclass": _of_classes,
        "ordinal": _of_grades,
        "multilabel": _of_labels,
        "regression": _of_values,
        "segmentation": _of_masks,
    }
    return of_task[task_of(run)](run, run["test"], examples_in(run))


def collapse(test: Json, classes: list[str], examples: str) -> str | None:
    """The warning for a model that predicts one class for nearly all examples, whatever their own. Otherwise None."""
    cells, called = confusion_cells(test), Counter[int]()
    for _, predicted, count in cells:
        called[predicted] += count
    ((answer, times),) = called.most_common(1)
    others = [(predicted, count) for true, predicted, count in cells if true != answer]
    missed, of_others = sum(count for predicted, count in others if predicted == answer), sum(n for _, n in others)
    if not of_others or min(missed / of_others, times / test["images"]) < COLLAPSED:
        return None
    which = "all" if times == test["images"] else f"{times:,} of the"
    return (
        f"The model has collapsed to one answer: it calls {which} {test['images']:,} test {examples} "
        f'"{classes[answer]}". An explanation of it says little about the classes.'
    )


def _of_classes(run: Json, test: Json, examples: str) -> Iterator[Finding]:
    if sentence := collapse(test, run["classes"], examples):
        yield Finding(sentence, "test", True, kind="collapse")
    yield _accuracy(test, examples)
    yield from _two_classes(test, examples)


def _of_grades(run: Json, test: Json, examples: str) -> Iterator[Finding]:
    if test["kappa"] is not None:
        agreement = f"The model's grades agree with the true ones with a quadratic kappa of {_shown(test, 'kappa')}"
        off = f"and are off by {figure_in(test, 'mae').of(test)} of a grade on average."
        is_chance = test["intervals"].get("kappa", [test["kappa"]])[0] <= ROUNDING
        yield Finding(f"{agreement}, {off}" + LIKE_CHANCE * is_chance, "test", is_chance)
    yield from _of_classes(run, test, examples)


def _of_labels(run: Json, test: Json, examples: str) -> Iterator[Finding]:
    rated = {name: own for name, own in test["byClass"].items() if own["auroc"] is not None}
    if test["auroc"] is not None:
        is_chance = test["intervals"]["auroc"][0] <= 0.5
        area = f"the model's mean AUROC is {_shown(test, 'auroc')}"
        sentence = f"Over {len(rated)} labels, {area} on {_tested(test, examples)}."
        yield Finding(sentence + LIKE_CHANCE * is_chance, "test", is_chance)
    if unproved := [name for name, own in rated.items() if own["intervals"]["auroc"][0] <= 0.5]:
        sentence = f"The test does not show that the model is better than chance at {listing(unproved)}."
        yield Finding(sentence, "by-class", True)
    missed = {name: own["sensitivity"] for name, own in rated.items() if own["intervals"]["sensitivity"][1] < 0.5}
    if missed:
        shares = listing(f"{name} ({missed[name]:.0%})" for name in sorted(missed, key=missed.__getitem__))
        sentence = f"The model finds under half of the cases of {shares}."
        if not (run["decision"] or {}).get("thresholds"):
            sentence += " It calls a label from a probability of 0.5 on, which evaluation.operatingPoint changes."
        yield Finding(sentence, "by-class", True)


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


def _of_masks(run: Json, test: Json, examples: str) -> Iterator[Finding]:
    if test["dice"] is not None:
        sentence = f"The model's masks have a Dice of {_shown(test, 'dice')} on {_tested(test, examples)}."
        if test["assd"] is not None:
            distance = f"{figure_in(test, 'assd').of(test)} {test['distanceUnit']}"
            sentence += f" Where it finds a structure, its outline is {distance} from the true one on average."
        is_poor = test["dice"] < POOR_DICE
        yield Finding(sentence + " That is too little overlap to rely on." * is_poor, "test", is_poor)
    for key, words in (
        ("missed", "misses {} altogether in {:.0%} of the patients who have it"),
        ("falseAlarms", "marks {} in {:.0%} of the patients who do not have it"),
    ):
        often = {name: own[key] for name, own in test["byStructure"].items() if (own[key] or 0) >= NOTABLE_SHARE}
        if often:
            name = max(often, key=often.__getitem__)
            yield Finding(f"The model {words.format(f'structure {name}', often[name])}.", "by-structure", True)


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


def _tested(test: Json, examples: str) -> str:
    patients = f" of {test['patients']:,} patients" if test["patients"] < test["images"] else ""
    return f"{test['images']:,} test {examples.removesuffix('s') if test['images'] == 1 else examples}{patients}"


def _shown(metrics: Json, key: str) -> str:
    figure = figure_in(metrics, key)
    return figure.of(metrics) + (f" (95% interval: {ends})" if (ends := figure.interval(metrics)) else "")


def _interval(metrics: Json, key: str) -> str:
    return FIGURES[key].interval(metrics)
