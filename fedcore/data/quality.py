"""Data-quality checks: leakage across splits, conflicting labels and class imbalance."""

from collections.abc import Iterator
from itertools import groupby, islice
from typing import NamedTuple

from fedcore.core.errors import listing
from fedcore.data.class_names import are_alike
from fedcore.data.inventory import Inventory

IMBALANCE_RATIO = 5  # the ratio of the largest class to the smallest from which classes count as imbalanced
MAX_COPIES = 100  # the most copies that are listed for one example
MAX_PATIENT_SHARE = 0.25  # a patient with a larger share of all examples gets a warning


class Copy(NamedTuple):
    file: str
    label: str
    split: str


def duplicates(inventory: Inventory) -> Iterator[list[Copy]]:
    """Copies and near-copies that lie in several of the data's own splits. Only the furthest from training are used."""
    return _copies(inventory, "family", "split")


def conflicts(inventory: Inventory) -> Iterator[list[Copy]]:
    """Examples with the same pixels or text, and more than one label."""
    return _copies(inventory, "coalesce(look, digest)", "label")


def imbalance(counts: dict[str, int]) -> float:
    """The size of the largest class over that of the smallest."""
    return max(counts.values(), default=1) / min(counts.values(), default=1)


def warnings(inventory: Inventory) -> Iterator[str]:
    counts = inventory.classes()
    if leaked := inventory.count(f"({_differing('family', 'split')})"):
        yield f"{_examples(leaked)} in more than one split. Only the copies furthest from training are used."
    if conflicting := inventory.count(f"({_differing('coalesce(look, digest)', 'label')})"):
        yield f"{_examples(conflicting)} filed under more than one class. Decide on one, and remove the other copies."
    by_size = sorted(counts, key=lambda name: (counts[name], name))
    for rare in by_size[:100]:
        for common in (
            name for name in by_size if counts[name] >= IMBALANCE_RATIO * counts[rare] and are_alike(name, rare)
        ):
            yield (
                f'Is "{rare}" ({counts[rare]:,}) a slip for "{common}" ({counts[common]:,})? '
                f'If so, correct it, or write it under "classes" in a dataset file.'
            )
    if inventory.task == "multiclass" and imbalance(counts) >= IMBALANCE_RATIO:
        yield (
            f'The classes are uneven: "{by_size[-1]}" has {counts[by_size[-1]]:,} examples, and "{by_size[0]}" '
            f"{counts[by_size[0]]:,}. Accuracy flatters a model on such data, so read macro-F1."
        )
    trained = {name for (name,) in inventory.ask("SELECT DISTINCT class FROM members WHERE split = 'train'")}
    if trained and (untrained := sorted(counts.keys() - trained)):
        yield f"No training example is of the class {listing(untrained)}. Add some, or check the name."
    most = "SELECT count(*) FROM usable WHERE patient NOT NULL GROUP BY patient ORDER BY 1 DESC LIMIT 1"
    total = inventory.count("usable")
    for (examples,) in inventory.ask(most):
        if examples > max(MAX_PATIENT_SHARE * total, 10):
            yield f"One patient has {examples:,} of the {total:,} examples. Does that name stand in for many?"


def _differing(same: str, column: str) -> str:
    return f"SELECT {same} FROM entries WHERE split NOT NULL GROUP BY 1 HAVING count(DISTINCT {column}) > 1"


def _copies(inventory: Inventory, same: str, column: str) -> Iterator[list[Copy]]:
    query = (
        f"SELECT {same}, coalesce(place, file), label, split FROM entries "
        f"WHERE split NOT NULL AND {same} IN ({_differing(same, column)}) ORDER BY 1, 2"
    )
    for _, rows in groupby(inventory.ask(query), key=lambda row: row[0]):
        yield [Copy(*row[1:]) for row in islice(rows, MAX_COPIES)]


def _examples(count: int) -> str:
    return "1 example is" if count == 1 else f"{count:,} examples are"
