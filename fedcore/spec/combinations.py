"""Which settings apply to which task and to which inputs. The manual's table of them is made from this one."""

from collections.abc import Iterator
from functools import reduce
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from pydantic.alias_generators import to_snake

from fedcore.spec.dataset import ProblemName

if TYPE_CHECKING:
    from fedcore.spec.experiment import Spec

Inputs = Literal["square images", "other inputs", "texts"]  # the others are volumes, or of another shape or channels
ANY_TASK, ANY_INPUTS = get_args(ProblemName), get_args(Inputs)
ONE_CLASS, CLASSES = ("multiclass", "ordinal"), ("multiclass", "ordinal", "multilabel")
NO_MASKS, SQUARE, NO_TEXTS = (*CLASSES, "regression"), ANY_INPUTS[:1], ANY_INPUTS[:2]


class Scope(NamedTuple):
    """The tasks and the inputs to which a setting applies."""

    tasks: tuple[str, ...] = ANY_TASK
    inputs: tuple[str, ...] = ANY_INPUTS


SCOPES = {
    "monitor": Scope(NO_MASKS, NO_TEXTS),
    "shortcuts": Scope(CLASSES, SQUARE),
    "labelErrors": Scope(ONE_CLASS, SQUARE),
    "concepts": Scope(NO_MASKS, SQUARE),
    "provenance": Scope(),
    "train.augmentation": Scope(inputs=NO_TEXTS),
    "train.transform": Scope(inputs=NO_TEXTS),
    "train.lora": Scope(NO_MASKS, ("square images", "texts")),
    "train.classWeights": Scope(CLASSES),
    "train.logitAdjustment": Scope(ONE_CLASS),
    "train.labelSmoothing": Scope((*CLASSES, "segmentation")),
    "evaluation.positive": Scope(ONE_CLASS),
    "evaluation.operatingPoint": Scope(CLASSES),
    "evaluation.recalibrate": Scope(CLASSES),
    "evaluation.predictionSets": Scope((*ONE_CLASS, "regression")),
}


def misfits(spec: "Spec", task: str | None, inputs: Inputs | None) -> Iterator[tuple[str, str]]:
    """The fields that are set and do not apply, each with the reason. A task or inputs of None rule out nothing."""
    for field, scope in SCOPES.items():
        if not reduce(_part, field.split("."), spec):
            continue
        if task and task not in scope.tasks:
            yield field, f"does not apply to the task {task}. Remove it."
        elif inputs and inputs not in scope.inputs:
            yield field, f"is for {_in_words(scope, inputs)}. Remove it."


def table() -> str:
    """`SCOPES` as the Markdown table that the manual shows."""
    columns = [*ANY_TASK, *ANY_INPUTS]
    rows = [["Setting", *columns], ["---"] * (len(columns) + 1)]
    for field, scope in SCOPES.items():
        rows.append([f"`{field}`", *("yes" if one in (*scope.tasks, *scope.inputs) else "–" for one in columns)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _part(section: Any, name: str) -> Any:
    return section and getattr(section, to_snake(name))


def _in_words(scope: Scope, inputs: Inputs) -> str:
    if inputs == "texts":
        return "images, and the model reads texts"
    return (
        f"square images in colour or grey{' and texts' * ('texts' in scope.inputs)}, and the model reads other inputs"
    )
