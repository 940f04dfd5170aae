"""A dataset's entries in a temporary database, so that checking any number of files takes the same memory."""

import sqlite3
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from fedcore.data.manifest import Entry, Example, Listing, Skipped, split_of, uniform

SCHEMA = """
CREATE TABLE entries (file, label, given, fault, row, digest, patient, origin, place, look, side, split);
CREATE VIEW usable AS SELECT rowid AS id, * FROM entries WHERE fault IS NULL AND given IS NOT NULL;
CREATE VIEW concepts AS SELECT * FROM entries WHERE fault IS NULL AND given IS NULL;
CREATE VIEW named AS SELECT *, coalesce(place, file) AS name FROM usable;
"""
HELD_OUT = "CASE split WHEN 'train' THEN 0 WHEN 'val' THEN 1 ELSE 2 END"
BATCH = 1000


class Inventory:
    """The entries, in SQLite. Columns that may hold a file's name are bytes, as a name need not be Unicode."""

    def __init__(self, listing: Listing) -> None:
        self._database = database = sqlite3.connect("", isolation_level="DEFERRED")
        database.executescript(SCHEMA)
        insert = "INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, NULL)"
        database.executemany(insert, map(_as_stored, listing.entries))
        # Before any are left out, so that a sample or a few classes are split as the whole is.
        given = {split for (split,) in self.ask("SELECT DISTINCT given FROM usable")}
        self._present = frozenset(listing.splits | given)

    def close(self) -> None:
        self._database.close()

    def ask(self, query: str, *values: object) -> Iterator[tuple[Any, ...]]:
        for row in self._database.execute(query, values):
            yield tuple(_text(cell) if isinstance(cell, bytes) else cell for cell in row)

    def count(self, rows: str) -> int:
        return next(self.ask(f"SELECT count(*) FROM {rows}"))[0]

    def classes(self) -> dict[str, int]:
        return dict(self.ask("SELECT label, count(*) FROM usable GROUP BY label"))

    def concepts(self) -> dict[str, int]:
        return dict(self.ask("SELECT label, count(*) FROM concepts GROUP BY label"))

    def patients(self) -> int:
        return self.count("(SELECT DISTINCT patient FROM usable WHERE patient NOT NULL)")

    def usual_side(self) -> int:
        """The median of the images' shorter sides."""
        (side,) = next(self.ask("SELECT side FROM usable ORDER BY side LIMIT 1 OFFSET ?", self.count("usable") // 2))
        return side or 0

    def relabel(self, names: Mapping[str, str], kept: Collection[str]) -> None:
        self._database.create_function("renamed", 1, lambda label: names[label] if names[label] in kept else None)
        self._database.execute("UPDATE entries SET label = renamed(label) WHERE rowid IN (SELECT id FROM usable)")
        self._database.execute("DELETE FROM entries WHERE label IS NULL")

    def keep_sample(self, size: int) -> None:
        """Keeps a class-balanced sample. It is drawn by file name, so that no other file has to be opened."""
        self._database.create_function("draw", 2, lambda file, row: uniform(repr((file, row)), "sample"))
        turns = "SELECT id, label, row_number() OVER (PARTITION BY label ORDER BY draw(file, row)) AS turn FROM usable"
        rest = f"SELECT id FROM ({turns}) ORDER BY turn, label LIMIT -1 OFFSET ?"
        self._database.execute(f"DELETE FROM entries WHERE rowid IN ({rest})", [size])

    def unread(self) -> Iterator[tuple[int, str]]:
        """The row id and file of each entry that has not been read."""
        query, last = "SELECT rowid, file FROM entries WHERE digest IS NULL AND fault IS NULL AND rowid > ? LIMIT ?", 0
        while batch := list(self.ask(query, last, BATCH)):
            yield from batch
            last = batch[-1][0]

    def note_read(self, number: int, digest: str, look: str, side: int, patient: str | None) -> None:
        query = "UPDATE entries SET digest = ?, look = ?, side = ?, patient = coalesce(patient, ?) WHERE rowid = ?"
        self._database.execute(query, [digest, look, side, _raw(patient), number])

    def note_fault(self, number: int, fault: str) -> None:
        self._database.execute("UPDATE entries SET fault = ? WHERE rowid = ?", [_raw(fault), number])

    def name_patients(self, patient_of: Callable[[str, str | None], str | None]) -> None:
        """Sets each entry's patient. `patient_of` takes a file, and the patient that a table or the file names."""
        self._database.create_function(
            "patient_of", 2, lambda file, known: patient_of(_text(file), known and _text(known))
        )
        self._database.execute("UPDATE entries SET patient = patient_of(file, patient) WHERE fault IS NULL")

    def forget_patients(self) -> None:
        self._database.execute("UPDATE entries SET patient = NULL")

    def split(self) -> None:
        """Assigns splits. Where given splits divide a patient, only the examples furthest from training are kept."""
        self._database.create_function("split_of", 2, lambda unit, given: split_of(unit, given, self._present))
        self._database.executescript(f"""
            UPDATE entries SET split = split_of(coalesce(patient, digest), given)
            WHERE rowid IN (SELECT id FROM usable);
            CREATE TABLE homes (patient PRIMARY KEY, split, furthest);
            INSERT INTO homes SELECT patient, split, max({HELD_OUT}) FROM usable
            WHERE patient NOT NULL GROUP BY patient;
            UPDATE entries
            SET fault = 'its patient is also in ' || (SELECT split FROM homes WHERE patient = entries.patient)
                || ', and one patient must be in one split'
            WHERE split != (SELECT split FROM homes WHERE patient = entries.patient);
        """)

    def examples(self) -> Iterator[Example]:
        query = "SELECT file, row, label, digest, split, origin, patient FROM usable"
        return (Example(*row) for row in self.ask(f"{query} ORDER BY digest, label, split, file, id"))

    def concept_examples(self) -> Iterator[Example]:
        query = "SELECT file, row, label, digest, 'train', 0, patient FROM concepts"
        return (Example(*row) for row in self.ask(f"{query} ORDER BY digest, label, file"))

    def skipped(self) -> Iterator[Skipped]:
        query = "SELECT coalesce(place, file), fault FROM entries WHERE fault NOT NULL"
        return (Skipped(*row) for row in self.ask(f"{query} ORDER BY CASE WHEN place IS NULL THEN file ELSE rowid END"))


def _as_stored(entry: Entry) -> tuple[object, ...]:
    file, label, given, fault, row, digest, patient, origin, place, side = entry
    return _raw(file), label, given, _raw(fault), row, digest, _raw(patient), origin, _raw(place), digest, side


def _raw(text: str | None) -> bytes | None:
    return None if text is None else text.encode(errors="surrogatepass")


def _text(raw: bytes) -> str:
    return raw.decode(errors="surrogatepass")
