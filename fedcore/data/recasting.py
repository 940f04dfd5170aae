"""Reads a dataset's labels as the Experiment's task needs them, where that is not how they were written."""

from pathlib import Path

from fedcore.core.errors import DataError
from fedcore.data.inventory import Inventory
from fedcore.data.manifest import Listing
from fedcore.data.targets import number_in
from fedcore.spec.dataset import ProblemName

VALUE = "value"  # the name of a number that was written as a class
HOLDS = {"multilabel": "gives its examples any number of labels", "regression": "has a number to predict"}


def recast(inventory: Inventory, found: Listing, path: Path, task: ProblemName | None) -> None:
    """Classes that are named by numbers can be a value, and a value can be classes. One class is also one label."""
    wanted = "multiclass" if task == "ordinal" else task
    if wanted is None or wanted == inventory.task:
        return
    if (inventory.task, wanted) == ("multiclass", "regression"):
        _classes_as_values(inventory, path)
        found.classes.clear()
    elif (inventory.task, wanted) == ("regression", "multiclass"):
        inventory.define("name_of", lambda value: f"{value:.12g}")
        inventory.run("UPDATE entries SET label = name_of(value), value = NULL WHERE value NOT NULL")
    elif inventory.task != "multiclass":
        raise DataError(
            f"{path} {HOLDS[inventory.task]}, and spec.task is {task}. Remove spec.task, or name another column under "
            '"columns" in a dataset file.'
        )
    inventory.task = wanted
    inventory.list_memberships()


def _classes_as_values(inventory: Inventory, path: Path) -> None:
    if words := [name for name in inventory.classes() if number_in(name) is None]:
        raise DataError(
            f'spec.task is regression, and {path} has the label "{words[0]}", which is no number. Name a column of '
            "numbers in a dataset file, as in columns: {value: NAME}. For ordered classes, write task: ordinal."
        )
    inventory.define("number_in", number_in)
    inventory.run(
        "UPDATE entries SET value = number_in(label), label = ? WHERE rowid IN (SELECT id FROM usable)", VALUE
    )
