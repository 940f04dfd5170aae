"""Puts each example into training, validation or test, so that no patient and no copy lies on two sides.

A unit is all that must stay together: a patient's examples, their copies, and those copies' patients. Its split
follows from a hash of its name, so that new files move no old ones. Where chance leaves a site's class short in a
split, a few units are moved there.
"""

from collections import Counter
from collections.abc import Collection

from fedcore.data.copies import UnionFind
from fedcore.data.inventory import Inventory
from fedcore.data.manifest import LEAK_REASONS, SPLITS, Split, uniform

SHARES: dict[Split, float] = {"train": 0.70, "val": 0.15, "test": 0.15}
# The share of each class's units that stratifying gives each split. A rare class fills the splits in this order.
MIN_SHARES: dict[Split, float] = {"train": 0.5, "test": 0.1, "val": 0.1}
DISTANCE_FROM_TRAINING = "CASE split WHEN 'train' THEN 0 WHEN 'val' THEN 1 ELSE 2 END"


def split_of(unit: str, given: Split = "train", present: Collection[Split] = ()) -> Split:
    """A unit's split: the one that it came with, or by its hash one that is not `present` in the data."""
    if given != "train":
        return given
    draw = uniform(unit, "split")
    if draw < SHARES["test"] and "test" not in present:
        return "test"
    if draw >= 1 - SHARES["val"] and "val" not in present:
        return "val"
    return "train"


def assign_splits(inventory: Inventory, present: Collection[Split]) -> None:
    """Gives each example its split.

    Where the data's own splits divide a unit, only its examples that are furthest from training are kept.
    """
    _join_units(inventory)
    inventory.define("split_of", lambda unit, given: split_of(unit, given, present))
    inventory.run("UPDATE entries SET split = split_of(unit, given) WHERE unit NOT NULL")
    inventory.run("CREATE INDEX by_unit ON entries (unit, split, family)")
    inventory.run("CREATE TABLE homes (unit PRIMARY KEY, home, furthest)")
    inventory.run(f"INSERT INTO homes SELECT unit, split, max({DISTANCE_FROM_TRAINING}) FROM usable GROUP BY unit")
    has_a_copy = "SELECT 1 FROM entries AS e WHERE e.unit = homes.unit AND e.split = home AND e.family = entries.family"
    inventory.run(
        f"""UPDATE entries SET fault = CASE WHEN EXISTS ({has_a_copy})
            THEN ? || ' is also in ' || home || ', and copies must be in one split'
            ELSE ? || ' is also in ' || home || ', and one patient must be in one split' END
        FROM homes WHERE homes.unit = entries.unit AND split != home""",
        *reversed(LEAK_REASONS),
    )


def stratify(inventory: Inventory, present: Collection[Split]) -> None:
    """Moves units until each class at each site has its minimum share of every split, as far as it can.

    Validation and test splits that the data came with are left as they are.
    """
    carved = [split for split in MIN_SHARES if split == "train" or split not in present]
    inventory.run(
        "CREATE TABLE strata AS SELECT DISTINCT coalesce(site, '') || '/' || class AS stratum, unit FROM members "
        "WHERE unit NOT IN (SELECT unit FROM usable WHERE given != 'train')"
    )
    inventory.run("CREATE INDEX by_stratum ON strata (stratum)")
    inventory.run("CREATE INDEX of_unit ON strata (unit)")
    inventory.define("draw", lambda unit: uniform(unit, "stratify"))
    counts: dict[str, Counter[Split]] = {}
    for stratum, split, count in inventory.ask(
        "SELECT stratum, home, count(*) FROM strata JOIN homes USING (unit) GROUP BY 1, 2"
    ):
        counts.setdefault(stratum, Counter())[split] = count
    floors = {stratum: _floors(own.total(), carved) for stratum, own in counts.items()}
    # The rarest strata go first, as they have the fewest units to choose from.
    for stratum in sorted(counts, key=lambda stratum: (counts[stratum].total(), stratum)):
        for split in carved:
            if counts[stratum][split] < floors[stratum][split]:
                _fill(inventory, stratum, split, counts, floors)


def _floors(units: int, carved: list[Split]) -> Counter[Split]:
    return Counter({split: max(1, int(MIN_SHARES[split] * units)) for split in carved[:units]})


def _fill(
    inventory: Inventory,
    stratum: str,
    split: Split,
    counts: dict[str, Counter[Split]],
    floors: dict[str, Counter[Split]],
) -> None:
    """Moves units into the split. A unit may have several classes, and stays if one of them cannot spare it."""
    query = "SELECT unit, home FROM strata JOIN homes USING (unit) WHERE stratum = ? AND home != ? ORDER BY draw(unit)"
    for unit, home in list(inventory.ask(query, stratum, split)):
        own = [name for (name,) in inventory.ask("SELECT stratum FROM strata WHERE unit = ?", unit)]
        if all(counts[name][home] > floors[name][home] for name in own):
            inventory.run("UPDATE homes SET home = ? WHERE unit = ?", split, unit)
            inventory.run("UPDATE entries SET split = ? WHERE unit = ?", split, unit)
            for name in own:
                counts[name].update({home: -1, split: 1})
        if counts[stratum][split] >= floors[stratum][split]:
            return


def _join_units(inventory: Inventory) -> None:
    """Gives each example its `unit`. Patients who share a copy of an image become one unit."""
    inventory.run("UPDATE entries SET unit = coalesce(patient, digest) WHERE rowid IN (SELECT id FROM usable)")
    unions: UnionFind[str] = UnionFind()
    first = "min(unit) OVER (PARTITION BY family) AS first"
    for unit, other in inventory.ask(
        f"SELECT * FROM (SELECT unit, {first} FROM usable WHERE family NOT NULL) WHERE unit != first"
    ):
        unions.join(unit, other)
    inventory.define("unit_of", unions.name_of)
    inventory.run("UPDATE entries SET unit = unit_of(unit) WHERE unit NOT NULL")


def given_splits(inventory: Inventory) -> set[Split]:
    """The splits that the data's entries came with."""
    return {split for split in SPLITS if inventory.count(f"(SELECT 1 FROM usable WHERE given = '{split}' LIMIT 1)")}
