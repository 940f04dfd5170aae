"""Finds each example's patient: from a column, a DICOM file, the user's pattern, or the way the files are named.

A wrong guess that joins two people only makes the splits a little coarser. One that divides a person between splits
leaks into the test. So equal names in different classes are one patient, and a rule is used whenever the paths fit it.
"""

import hashlib
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from pathlib import PurePosixPath
from typing import NamedTuple

from fedcore.core.errors import DataError
from fedcore.data.class_names import class_name
from fedcore.data.inventory import Inventory
from fedcore.data.manifest import Listing
from fedcore.spec.dataset import NONE, DatasetSpec

NAMED = re.compile(
    r"(?<![a-z])(?:patient|pat|pid|subject|subj|sub|person|participant|case|lesion)[ _-]?(?:id)?[ _-]?0*(\d+)"
)
SIDED = re.compile(r"(.*\d)[ _-]?(?:left|right|l|r|od|os)(?:[ _-].*)?")
NUMBERED = re.compile(
    r"(?!n\d{8}_)"  # ImageNet's names, such as n02103406_936, start with a class
    r"(.*\d.*?)(?:[ _-]|[ _-]?\(|[ _-](?:take|frame|slice|view|img|patch|tile)[ _-]?)\d+\)?"
)
WHOLE_NUMBER = re.compile(r"(0|[1-9]\d{0,30})[.,]0{1,2}|[1-9]([.,]\d{1,15})?E\+\d\d", re.IGNORECASE)
# A rule that matches no telling word, such as "patient" or "left", must find many small groups. A few large ones are
# more likely to be classes or sources.
MIN_GROUPS, MIN_GROUPS_PER_CLASS, MIN_SHARE_IN_GROUPS = 20, 3, 0.1
MAX_TIMES_MEDIAN, MAX_SHARE_OF_A_CLASS = 10, 0.1  # a group that exceeds both limits is not a patient


class Rule(NamedTuple):
    """One way to read a patient's name from a path."""

    name_in: Callable[[PurePosixPath], str | None]
    rests_on_a_word: bool


def _matched(pattern: re.Pattern[str]) -> Callable[[PurePosixPath], str | None]:
    return lambda path: found[1] if (found := pattern.fullmatch(path.stem[:200])) else None


def _folder_at(depth: int) -> Callable[[PurePosixPath], str | None]:
    return lambda path: path.parts[depth] if depth < len(path.parts) - 1 else None


def _rules(depth: int) -> list[Rule]:
    """The rules for paths of up to `depth` folders, in the order in which they are tried."""
    return [
        Rule(lambda path: found[1] if (found := NAMED.search(str(path))) else None, True),  # ill/patient_12/3.png
        *(Rule(_folder_at(level), False) for level in range(depth)),  # ill/a81f/3.png
        Rule(_matched(SIDED), True),  # 12_left.jpg
        Rule(_matched(NUMBERED), False),  # 00000012_003.png
    ]


def infer_patients(inventory: Inventory) -> None:
    """Gives the examples that have no likely patient the one that their paths suggest. It opens no file."""
    inventory.define("depth", lambda file: file.count("/"))
    ((depth,),) = inventory.ask("SELECT coalesce(max(depth(file)), 0) FROM usable")
    for number, rule in enumerate(_rules(depth)):
        inventory.define("name_in", lambda file, rule=rule: rule.name_in(PurePosixPath(file.casefold())))
        inventory.run(
            "CREATE TABLE names AS SELECT name_in(file) AS name, count(*) AS size "
            "FROM usable WHERE likely_patient IS NULL GROUP BY 1 HAVING name NOT NULL"
        )
        if largest := _largest_patient(inventory, rule):
            inventory.run(
                "UPDATE entries SET likely_patient = ? || name_in(file) "
                "WHERE likely_patient IS NULL AND name_in(file) IN (SELECT name FROM names WHERE size <= ?)",
                f"{number}:",
                largest,
            )
        inventory.run("DROP TABLE names")


def _largest_patient(inventory: Inventory, rule: Rule) -> float:
    """The most examples that a name in the table `names` may have, and still be taken for a patient.

    It is 0 if the names do not look like patients at all.
    """
    ((groups, largest),) = inventory.ask("SELECT count(*), max(size) FROM names")
    if groups < 3 or largest == 1:
        return 0
    if rule.rests_on_a_word:
        return largest
    total, classes = inventory.count("usable"), len(inventory.classes()) or 1
    ((median,),) = inventory.ask("SELECT size FROM names ORDER BY size LIMIT 1 OFFSET ?", groups // 2)
    largest = max(MAX_TIMES_MEDIAN * median, MAX_SHARE_OF_A_CLASS * total / classes)
    ((in_groups,),) = inventory.ask("SELECT total(size) FROM names WHERE size BETWEEN 2 AND ?", largest)
    are_many = groups >= max(MIN_GROUPS, MIN_GROUPS_PER_CLASS * classes)
    unassigned = inventory.count("usable WHERE likely_patient IS NULL")
    return largest if are_many and in_groups >= MIN_SHARE_IN_GROUPS * unassigned else 0


def resolve_patients(inventory: Inventory, found: Listing, spec: DatasetSpec, as_written: bool = False) -> None:
    """Replaces each example's patient by a digest of the name. A known name comes before a likely one.

    `as_written` keeps 81 and 81.0 apart, which is needed to repeat the splits of a run of fedcore 0.1.0.
    """
    if spec.patients == NONE:
        inventory.run("UPDATE entries SET patient = NULL")
        return
    pattern = re.compile(spec.patients) if spec.patients else None

    def patient_of(file: str, known: str | None) -> str | None:
        if pattern:
            known = match[1 if pattern.groups else 0] if (match := pattern.search(file)) else None
        name = class_name(known or "" if as_written else _plain(known or "")).casefold()
        return hashlib.sha256(f"patient:{name}".encode()).hexdigest() if name else None

    inventory.define("patient_of", patient_of)
    inventory.run("UPDATE entries SET patient = patient_of(file, patient) WHERE fault IS NULL")
    ((patients, named, total, file),) = inventory.ask(
        "SELECT count(DISTINCT patient), count(patient), count(*), min(file) FROM usable"
    )
    if pattern and (not patients or patients == 1 < named):
        raise DataError(
            f"{spec.path}: the pattern {pattern.pattern} finds {'the same' if patients else 'no'} patient "
            f'in paths such as {file}. Correct "patients" in the dataset file.'
        )
    if patients == 1 < named:
        found.warnings.append(
            "The examples all name the same patient, as anonymised files often do. That name was ignored."
        )
    elif patients and named < total:
        found.warnings.append(
            f"{total - named:,} of {total:,} examples name no patient. Each is taken for a patient of its own."
        )
    if not patients or patients == 1 < named:
        likely = "patient_of(file, coalesce(likely_patient, series))"
        inventory.run(f"UPDATE entries SET patient = {likely} WHERE fault IS NULL")
        found.notes += _how_inferred(inventory)


def _plain(name: str) -> str:
    """A patient's name with a whole number in one form: pandas writes 81 as 81.0 in a column that has blanks."""
    name = unicodedata.normalize("NFKC", name).strip()
    return f"{Decimal(name.replace(',', '.')):.0f}" if WHOLE_NUMBER.fullmatch(name) else name


def _how_inferred(inventory: Inventory) -> list[str]:
    inferred = "FROM usable WHERE likely_patient NOT LIKE 'column:%'"
    pairs = f"SELECT min(file), max(file) {inferred} AND patient NOT NULL GROUP BY patient, label HAVING count(*) > 1"
    return [
        f"Patients are inferred from the paths: {one} and {other} are taken for one patient's. "
        'If that is wrong, write a pattern or "none" for "patients" in a dataset file.'
        for one, other in inventory.ask(f"{pairs} ORDER BY 1 LIMIT 1")
    ]
