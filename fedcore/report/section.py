"""`ReportSection`: what an analysis adds to the report, and how its findings and tables are gathered.

A section is made from summary.json alone, so a report can be rebuilt from a run folder at any time.
"""

import csv
import io
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from fedcore.core.values import Json

PRIVATE = "private"
GALLERIES, HEATMAPS, EDITS, OVERLAYS = "galleries", "heatmaps", "edits", "overlays"  # its folders of pictures
FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r']")  # noqa: RUF001
TO_CHECK = "To check"
NEGATIVE = {"-untested": "Not tested", "-not-found": "Not found"}  # how such a finding's kind ends, and its flag
Rows = Iterable[Sequence[object]]  # the first is the header


class Finding(NamedTuple):
    """A plain sentence for the top of the report."""

    sentence: str
    evidence: str  # its anchor in the page
    is_concern: bool = False
    gallery: str | None = None  # the pictures that go with it, as a key of the template variable `galleries` or `edits`
    kind: str | None = None  # its name in summary.json, if that is not its anchor without any number
    sites: Sequence[str] = ()  # the sites that it is about

    @property
    def flag(self) -> str | None:
        """The label before the sentence: "To check", "Not tested" or "Not found". A plain result has none."""
        ends = (flag for end, flag in NEGATIVE.items() if (self.kind or "").endswith(end))
        return TO_CHECK if self.is_concern else next(ends, None)

    def as_written(self) -> Json:
        kind = self.kind or re.sub(r"-\d+$", "", self.evidence)
        return {"kind": kind, "toCheck": self.is_concern, "text": self.sentence, "sites": list(self.sites)}


class PictureSource(Protocol):
    """Gives the pictures that a summary names their URLs, which either link to the files or embed them."""

    embed: bool

    def with_urls(self, pictures: list[Json]) -> list[Json]: ...


@dataclass(frozen=True)
class ReportSection:
    """A part of the report. Each function takes the run's summary, and gives nothing if the run lacks this part."""

    template: str  # a path within the package fedcore
    position: int  # in the page, lowest first
    findings_position: int = 0  # among the findings, lowest first
    findings: Callable[[Json], Iterable[Finding]] = lambda run: ()
    tables: Callable[[Json], Iterable[tuple[str, Rows]]] = lambda run: ()  # each with the name of its CSV file
    charts: Callable[[Json], Json] = lambda run: {}  # the template finds them in `charts`
    variables: Callable[[Json, PictureSource], Json] = lambda run, pictures: {}  # all templates can read them
    links: Callable[[Json], dict[str, str]] = lambda run: {}  # titles for the navigation bar, by anchor


def ordered_findings(sections: Iterable[ReportSection], run: Json) -> list[Finding]:
    """The findings of all sections: those that call for action, the results, and then what was not tested or found."""
    ordered, flags = sorted(sections, key=lambda one: one.findings_position), [TO_CHECK, None, *NEGATIVE.values()]
    return sorted((one for section in ordered for one in section.findings(run)), key=lambda one: flags.index(one.flag))


def csv_files(sections: Iterable[ReportSection], run: Json) -> dict[str, bytes]:
    """The tables that have rows, by name, as CSV at full precision."""
    tables = {name: list(rows) for section in sections for name, rows in section.tables(run)}
    return {name: as_csv(rows) for name, rows in tables.items() if len(rows) > 1}


def rows_from(columns: list[str], records: Iterable[Json]) -> Rows:
    """A header and a row for each record. A missing key gives an empty cell."""
    return [columns, *([record.get(column) for column in columns] for record in records)]


def as_csv(rows: Rows) -> bytes:
    """Encodes the rows with a byte order mark, which makes Excel read UTF-8."""
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerows(map(_as_text, row) for row in rows)
    return text.getvalue().encode("utf-8-sig", errors="replace")


def _as_text(cell: object) -> object:
    """Guards against CSV injection: a spreadsheet would run a name such as =1+1, but not after an apostrophe."""
    if isinstance(cell, bool):
        return "yes" if cell else "no"
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell
