"""Applies a reviewer's decisions to a dataset: each example's right class, or that it is left out.

An example is named by its content's digest, so a decision outlasts the renaming of files. Decisions are applied after
the splits are made, so that no other example moves and the next run compares with the last.
"""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from fedcore.core.errors import DataError, suggestion
from fedcore.data.class_names import class_key, class_name, spelt_as
from fedcore.data.inventory import Inventory
from fedcore.data.readers.tables import open_table
from fedcore.spec.dataset import DatasetSpec

DIGEST, DECISION, SUGGESTED, LEAVE_OUT = "sha256", "decision", "suggested", "leave out"
LEFT_OUT, OF_ANOTHER_CLASS = "a review has left it out", "a review has given it a class that is not in spec.classes"


class Decision(NamedTuple):
    text: str  # a class, or LEAVE_OUT
    place: str  # the table and the line
    suggested: str  # a class of the run that made the list, which this dataset may lack so far


def decisions_in(paths: Iterable[Path]) -> dict[str, Decision]:
    """The decisions in these tables, by the example's digest. Of several on one example, the last holds."""
    return dict(pair for path in paths for pair in _decisions(path))


def apply_corrections(
    inventory: Inventory, spec: DatasetSpec, classes: Collection[str], only: Collection[str] | None
) -> tuple[list[str], list[str]]:
    """Relabels or skips the reviewed examples. Returns the digests of those that stay, and any warnings.

    `classes` are all of the dataset's, and `only` those that the run uses, if it chooses some.
    """
    if not (decisions := decisions_in(spec.corrections)):
        return [], []
    if inventory.task != "multiclass":
        raise DataError(
            f'"corrections" is for examples that have one class each, which {spec.path} has not. Remove it.'
        )
    names = [*(one.suggested for one in decisions.values()), *(only or ()), *sorted(classes)]
    known = {class_key(name): name for name in names if name not in ("", LEAVE_OUT)}
    used = {class_key(name): name for name in (known.values() if only is None else spelt_as(known.values(), only))}
    reviewed, held_out = list[str](), 0
    for number, digest, split in list(inventory.ask("SELECT id, digest, split FROM usable")):
        if (decision := decisions.get(digest)) is None:
            continue
        if (key := class_key(decision.text)) in used:
            inventory.run("UPDATE entries SET label = ? WHERE rowid = ?", used[key], number)
            reviewed.append(digest)
        elif key == class_key(LEAVE_OUT) or key in known:
            inventory.record_fault(number, OF_ANOTHER_CLASS if key in known else LEFT_OUT)
            held_out += split != "train" and key not in known
        else:
            raise DataError(
                f'{decision.place}: "{decision.text:.60}" is neither a class of the data nor "{LEAVE_OUT}". '
                f"{suggestion(decision.text, [*known.values(), LEAVE_OUT])}"
            )
    inventory.list_memberships()
    flattered = (
        f"A review has left out {held_out:,} of the validation and test examples. If those were only hard, and not "
        "unusable, the model's figures are flattered."
    )
    return sorted(reviewed), [flattered] if held_out else []


def _decisions(path: Path) -> Iterator[tuple[str, Decision]]:
    table = open_table(path)
    if not table.find_header(lambda cells: {DIGEST, DECISION} <= {cell.strip().casefold() for cell in cells}):
        raise DataError(
            f"{path} {table.described()}. Corrections need the columns {DIGEST} and {DECISION} of a review."
        )
    places = {name.casefold(): at for at, name in enumerate(table.names)}
    for line, cells, fault in table.rows(places):
        # An apostrophe keeps a spreadsheet from running a class's name.
        text, suggested = (class_name(cells.get(column, "")).removeprefix("'") for column in (DECISION, SUGGESTED))
        if fault or (text and len(cells[DIGEST].strip()) != 64):
            raise DataError(f"{path}, line {line}: {fault or f'its {DIGEST} is not the one that the review gave'}.")
        if text:
            yield cells[DIGEST].strip().lower(), Decision(text, f"{path}, line {line}", suggested)
