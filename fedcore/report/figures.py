"""How each figure is named and written, and which ones lead for each task. Pages and the terminal share them."""

from typing import NamedTuple

from fedcore.core.values import Json


class Figure(NamedTuple):
    """A metric's name and number format. Its methods give the metric's value or interval as text."""

    key: str  # in summary.json
    name: str  # within a sentence
    style: str = ".3f"
    is_error: bool = False  # is lower better?

    @property
    def title(self) -> str:
        return self.name[0].upper() + self.name[1:]

    def of(self, metrics: Json) -> str:
        return "–" if metrics.get(self.key) is None else format(metrics[self.key], self.style)

    def interval(self, metrics: Json) -> str:
        return " to ".join(format(end, self.style) for end in metrics.get("intervals", {}).get(self.key, ()))

    def with_interval(self, metrics: Json) -> str:
        return f"{self.of(metrics)} ({ends})" if (ends := self.interval(metrics)) else self.of(metrics)


FIGURES = {
    figure.key: figure
    for figure in [
        Figure("accuracy", "accuracy", ".1%"),
        Figure("macroF1", "macro-F1"),
        Figure("weightedF1", "weighted F1"),
        Figure("sensitivity", "sensitivity", ".1%"),
        Figure("specificity", "specificity", ".1%"),
        Figure("ppv", "PPV", ".1%"),
        Figure("npv", "NPV", ".1%"),
        Figure("auroc", "AUROC"),
        Figure("averagePrecision", "average precision"),
        Figure("coverage", "coverage", ".1%"),
        Figure("kappa", "quadratic kappa"),
        Figure("mae", "mean absolute error", ",.4g", is_error=True),
        Figure("rmse", "RMSE", ",.4g", is_error=True),
        Figure("bias", "bias", "+,.4g"),
        Figure("r2", "R²"),
        Figure("dice", "Dice"),
        Figure("hd95", "95% Hausdorff distance", ",.2f", is_error=True),
        Figure("assd", "mean surface distance", ",.2f", is_error=True),
        Figure("sizeBias", "size bias", "+.1%"),
        Figure("missed", "share missed", ".1%", is_error=True),
        Figure("falseAlarms", "false alarms", ".1%", is_error=True),
        Figure("loss", "loss", is_error=True),
    ]
}
NAMED_BY_TASK = {  # figures that mean something else in one task
    ("multilabel", "accuracy"): Figure("accuracy", "share with all labels right", ".1%"),
    ("ordinal", "mae"): Figure("mae", "mean error in grades", ".2f", is_error=True),
}
BY_TASK = {  # the first two lead
    "multiclass": ["accuracy", "macroF1", "sensitivity", "specificity", "auroc"],
    "multilabel": ["auroc", "macroF1", "averagePrecision", "sensitivity", "specificity", "accuracy"],
    "ordinal": ["kappa", "accuracy", "mae", "macroF1", "auroc"],
    "regression": ["mae", "rmse", "bias", "r2"],
    "segmentation": ["dice", "hd95", "assd", "sizeBias"],
}
OF_TWO_CLASSES = ["accuracy", "macroF1", "sensitivity", "specificity", "ppv", "npv", "auroc"]


def task_of(written: Json) -> str:
    """The task of a summary or of a set of metrics. Those of fedcore 0.1.0 name none."""
    return written.get("task", "multiclass")


def figure_in(written: Json, key: str) -> Figure:
    return NAMED_BY_TASK.get((task_of(written), key), FIGURES[key])


def figures_in(metrics: Json) -> list[Figure]:
    """The figures that a table by site shows for the task of these metrics."""
    keys = OF_TWO_CLASSES if metrics.get("positive") and task_of(metrics) == "multiclass" else BY_TASK[task_of(metrics)]
    return [figure_in(metrics, key) for key in keys]


def leading_figures(written: Json) -> list[Figure]:
    return [figure_in(written, key) for key in BY_TASK[task_of(written)][:2]]


def validation_figures(val: Json) -> list[Figure]:
    """The first two of a task's figures that a round has. It has an AUROC only if that chooses the best round."""
    return [figure_in(val, key) for key in BY_TASK[task_of(val)] if key in val][:2]


def in_words(metrics: Json) -> str:
    """The leading figures, as in "accuracy 91.0%, macro-F1 0.902"."""
    return ", ".join(named(one, metrics) for one in leading_figures(metrics))


def named(figure: Figure, metrics: Json) -> str:
    """A figure's name and value, as in "accuracy 91.0%"."""
    lack = "undefined" if task_of(metrics) == "segmentation" else "withheld"
    unit = f" {metrics['distanceUnit']}" if figure.key == "hd95" and "distanceUnit" in metrics else ""
    return f"{figure.name} {lack if metrics[figure.key] is None else figure.of(metrics) + unit}"


def examples_in(run: Json) -> str:
    """What a run's examples are called."""
    if len(run["model"].get("inputShape", ())) == 3:
        return "volumes"
    return "images" if run["model"]["imageSize"] else "texts"


def by_group_figure(written: Json) -> Figure:
    """The figure by which groups of patients, and models with and without a site, are compared."""
    return figure_in(written, {"regression": "mae", "segmentation": "dice"}.get(task_of(written), "accuracy"))


def subject_of(run: Json, name: str) -> str:
    """What a model's output is about, as in "class cat"."""
    return {"multilabel": f"label {name}", "regression": f"a higher {name}"}.get(task_of(run), f"class {name}")
