"""A dataset's entries in a temporary database, so that checking any number of files takes the same memory."""

import json
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fedcore.data.manifest import Entry, Example, Listing, Skipped, uniform
from fedcore.data.raster import Geometry
from fedcore.data.readers.arrays import row_digest
from fedcore.data.readers.images import Picture
from fedcore.data.resampling import kind_of
from fedcore.data.targets import labels_in, renamed_label

# Beside an Entry's fields: `look` is the digest of the pixels, `family` is shared by copies and near-copies, and `unit`
# by all that must lie in one split. `modality` says in words what a model must read to take it.
SCHEMA = f"""
CREATE TABLE entries (
    {", ".join(Entry._fields)}, look, series, is_deep, family, unit, split, mask_digest, geometry, modality
);
CREATE TABLE signatures (id INTEGER PRIMARY KEY, signature);
CREATE TABLE memberships (label, class);
CREATE INDEX by_label ON memberships (label);
CREATE VIEW usable AS SELECT rowid AS id, * FROM entries WHERE fault IS NULL AND given IS NOT NULL;
CREATE VIEW members AS SELECT * FROM usable JOIN memberships USING (label);
CREATE VIEW concepts AS SELECT * FROM entries WHERE fault IS NULL AND given IS NULL;
"""
BATCH = 1000


class Inventory:
    """The entries, in SQLite. A text that may hold a file's name is kept as bytes, as a name need not be Unicode."""

    def __init__(self, listing: Listing) -> None:
        self._database = database = sqlite3.connect("", isolation_level="DEFERRED")
        database.executescript(SCHEMA)
        insert = f"INSERT INTO entries ({', '.join(Entry._fields)}) VALUES ({', '.join('?' * len(Entry._fields))})"
        database.executemany(insert, map(_as_stored, listing.entries))
        self.task = listing.task
        self.list_memberships()

    def close(self) -> None:
        self._database.close()

    def ask(self, query: str, *values: object) -> Iterator[tuple[Any, ...]]:
        """The rows of a query, with stored bytes turned back into text."""
        for row in self._database.execute(query, values):
            yield tuple(_text(cell) if isinstance(cell, bytes) else cell for cell in row)

    def run(self, statement: str, *values: object) -> sqlite3.Cursor:
        """Runs a statement. Unlike `ask`, it gives bytes as they are."""
        return self._database.execute(statement, values)

    def define(self, name: str, function: Callable[..., str | float | None]) -> None:
        """Makes a function of texts callable in queries."""

        def of_stored(*cells: object) -> bytes | str | float | None:
            result = function(*(_text(cell) if isinstance(cell, bytes) else cell for cell in cells))
            return result.encode(errors="backslashreplace").decode() if isinstance(result, str) else result

        self._database.create_function(name, -1, of_stored)

    def count(self, rows: str) -> int:
        return next(self.ask(f"SELECT count(*) FROM {rows}"))[0]

    def classes(self) -> dict[str, int]:
        return dict(self.ask("SELECT class, count(*) FROM members GROUP BY class"))

    def classes_by_site(self) -> dict[str | None, dict[str, int]]:
        """The number of examples by site and class. Without a column of sites, all are at the site None."""
        found: dict[str | None, dict[str, int]] = {}
        for site, name, count in self.ask("SELECT site, class, count(*) FROM members GROUP BY site, class"):
            found.setdefault(site, {})[name] = count
        return found

    def concepts(self) -> dict[str, int]:
        return dict(self.ask("SELECT label, count(*) FROM concepts GROUP BY label"))

    def sites(self) -> dict[str, int]:
        return dict(self.ask("SELECT site, count(*) FROM usable WHERE site NOT NULL GROUP BY site"))

    def patients(self) -> int:
        return self.count("(SELECT DISTINCT patient FROM usable WHERE patient NOT NULL)")

    def usual_side(self) -> int:
        """The median of the images' shorter sides."""
        (side,) = next(self.ask("SELECT side FROM usable ORDER BY side LIMIT 1 OFFSET ?", self.count("usable") // 2))
        return side or 0

    def relabel(self, names: Mapping[str, str]) -> None:
        """Renames the classes, and drops those without a new name. An example of several labels stays, with fewer."""
        self.define("renamed", lambda label: renamed_label(label, names, self.task))
        self.run("UPDATE entries SET label = renamed(label) WHERE rowid IN (SELECT id FROM usable)")
        self.run("DELETE FROM entries WHERE label IS NULL")
        self.list_memberships()

    def keep_sample(self, size: int) -> None:
        """Keeps a sample that takes the sites' classes in turn. It is drawn by name, so no other file is opened."""
        self.define("draw", lambda file, row: uniform(repr((file, row)), "sample"))
        turn = "row_number() OVER (PARTITION BY site, label ORDER BY draw(file, row))"
        rest = f"SELECT id FROM (SELECT *, {turn} AS turn FROM usable) ORDER BY turn, label, site LIMIT -1 OFFSET ?"
        self.run(f"DELETE FROM entries WHERE rowid IN ({rest})", size)

    def unread(self) -> Iterator[tuple[int, str, int | None, str | None]]:
        """The row id, file, row and mask of each entry that has not been read."""
        query = (
            "SELECT rowid, file, row, mask FROM entries WHERE digest IS NULL AND fault IS NULL AND rowid > ? LIMIT ?"
        )
        last = 0
        while batch := list(self.ask(query, last, BATCH)):
            yield from batch
            last = batch[-1][0]

    def record_read(self, number: int, picture: Picture) -> None:
        """Stores what reading an entry's file has found.

        A deep image's `look` is its file's digest, since two different ones can be stretched to the same pixels.
        """
        digest, pixels, patient, series, is_deep, raster = picture
        look = row_digest(raster.upright().values) if raster else digest if is_deep else row_digest(pixels)
        fields = "digest = ?, look = ?, side = ?, patient = coalesce(patient, ?), series = ?, is_deep = ?"
        values = digest, look, min(pixels.shape[:2]), as_bytes(patient), as_bytes(series), is_deep
        kind = kind_of(picture.content), raster and json.dumps(raster.geometry)
        self.run(f"UPDATE entries SET {fields}, modality = ?, geometry = ? WHERE rowid = ?", *values, *kind, number)

    def keep_one_modality(self) -> None:
        """Skips volumes among images, and the like. The most common kind stays."""
        fault = "'it is among ' || ?1 || ', and one model cannot read those and ' || modality"
        self.run(f"UPDATE entries SET fault = {fault} WHERE fault IS NULL AND modality != ?1", self.modality())

    def modality(self) -> str:
        """The most common kind of input in words, such as "images" or "volumes"."""
        commonest = "SELECT modality FROM usable WHERE modality NOT NULL GROUP BY 1 ORDER BY count(*) DESC, 1 LIMIT 1"
        return next(self.ask(commonest), ["images"])[0]

    def record_fault(self, number: int, fault: str) -> None:
        """Marks an entry as skipped, with the reason."""
        self.run("UPDATE entries SET fault = ? WHERE rowid = ?", as_bytes(fault), number)

    def examples(self) -> Iterator[Example]:
        patient = "coalesce(nullif(unit, digest), patient)"
        query = f"SELECT file, row, label, digest, split, origin, {patient}, groups, site, mask, value, mask_digest"
        order = "ORDER BY digest, label, split, file, id"
        for *start, groups, site, mask, value, of_mask, geometry in self.ask(f"{query}, geometry FROM usable {order}"):
            groups = tuple(map(tuple, json.loads(groups or "[]")))
            yield Example._make([*start, groups, site, mask, value, of_mask, geometry and _geometry(geometry)])

    def concept_examples(self) -> Iterator[Example]:
        query = "SELECT file, row, label, digest, 'train', 0, patient FROM concepts"
        return (Example(*row) for row in self.ask(f"{query} ORDER BY digest, label, file"))

    def skipped(self) -> Iterator[Skipped]:
        query = "SELECT coalesce(place, file), fault FROM entries WHERE fault NOT NULL"
        return (Skipped(*row) for row in self.ask(f"{query} ORDER BY CASE WHEN place IS NULL THEN file ELSE rowid END"))

    def list_memberships(self) -> None:
        """Notes the classes of each label, for the view `members`. Call it after any change of the labels."""
        self.run("DELETE FROM memberships")
        labels = self.ask("SELECT DISTINCT label FROM usable")
        pairs = ((label, name) for (label,) in labels for name in labels_in(label, self.task))
        self._database.executemany("INSERT INTO memberships VALUES (?, ?)", pairs)


def _as_stored(entry: Entry) -> tuple[object, ...]:
    raw = ("file", "fault", "patient", "place", "mask")
    cells = entry._asdict() | {name: as_bytes(getattr(entry, name)) for name in raw}
    return tuple((cells | {"groups": json.dumps(entry.groups) if entry.groups else None}).values())


def _geometry(stored: str) -> Geometry:
    shape, spacing, channels = json.loads(stored)
    return Geometry(tuple(shape), tuple(spacing), channels)


def as_bytes(text: str | None) -> bytes | None:
    """A text as the inventory stores it. SQLite refuses a file name that is not valid Unicode."""
    return None if text is None else text.encode(errors="surrogatepass")


def _text(raw: bytes) -> str:
    return raw.decode(errors="surrogatepass")
