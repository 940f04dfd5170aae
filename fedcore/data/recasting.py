"""Reads a dataset's labels as the Experiment's task needs them, where that is not how they were written."""

from pathlib import Path

from fedcore.core.errors import DataError
from fedcore.data.inventory import Inventory
from fedcore.data.manifest import Listing
from fedcore.data.targets import NO_MASK, VALUE, number_in
from fedcore.spec.dataset import ProblemName

HOLDS = {
    "multilabel": "gives its examples any number of labels",
    "regression": "has a number to predict",
    "segmentation": "has masks and no labels",
}


def recast(inventory: Inventory, found: Listing, path: Path, task: ProblemName | None) -> None:
    """Converts the entries' labels to the kind that the task needs, or raises DataError if it cannot.

    Classes that are named by numbers can become a value, and a value can become classes. A class can serve as an
    example's only label, and a column of masks can become the target.
    """
    wanted = "multiclass" if task == "ordinal" else task
    if wanted is None or wanted == inventory.task:
        return
    if wanted == "segmentation":
        _masks_as_targets(inventory, path)
        found.classes.clear()
    elif (inventory.task, wanted) == ("multiclass", "regression"):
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


def _masks_as_targets(inventory: Inventory, path: Path) -> None:
    if not inventory.count("usable WHERE mask NOT NULL"):
        raise DataError(
            f"spec.task is segmentation, and {path} names no masks. List each image with its mask in a table, and "
            "write columns: {mask: NAME} in a dataset file."
        )
    inventory.run("UPDATE entries SET fault = ? WHERE rowid IN (SELECT id FROM usable WHERE mask IS NULL)", NO_MASK)
    inventory.run("UPDATE entries SET label = '', value = NULL WHERE given NOT NULL")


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
