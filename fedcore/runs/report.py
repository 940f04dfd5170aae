"""Writes the files that follow from a run's summary: the page, its tables and the TensorBoard events."""

import re
from pathlib import Path

from fedcore.analyses.census import section as census
from fedcore.analyses.external import PlugIn
from fedcore.analyses.shortcuts.summary import candidates_in
from fedcore.core.files import read_checked_json, write_private, write_whole
from fedcore.core.text import data_url
from fedcore.core.values import Json
from fedcore.pipeline import privacy_section
from fedcore.pipeline.conduct import BUILT_IN
from fedcore.report.section import Finding, csv_files, ordered_findings
from fedcore.runs import layout
from fedcore.runs.integrity import Digests, missing, run_digest
from fedcore.runs.summary import REPRODUCTION

SECTIONS = [section for kind in BUILT_IN for section in kind.report_sections]
SECTIONS += [*PlugIn.report_sections, census.SECTION, privacy_section.SECTION, REPRODUCTION]
PICTURE_FOLDERS = "|".join([layout.GALLERIES, layout.HEATMAPS, layout.EDITS, layout.OVERLAYS])
PICTURE_FILE = re.compile(rf"({layout.PRIVATE}/)?({PICTURE_FOLDERS})/\d+-\d+\.jpg")


class Pictures:
    """The pictures that a run's summary names: linked, so that a page is safe to pass on, or embedded.

    A page without a script cannot see whether a linked picture is there. So it hides them all, and a style sheet that
    lies with the pictures shows them. A copy of the page finds no such sheet, and has no broken images.
    """

    def __init__(self, folder: Path, summary: Json, embed: bool) -> None:
        self._folder, self._digests, self.embed = folder, Digests(folder, summary), embed
        self._style = layout.private_part(folder, summary) / layout.PICTURES_STYLE
        self.page_class = f"run-{run_digest(summary)[:16]}"  # so that another run's sheet shows nothing
        probes = (summary["monitor"] or {}).get("probes", [])
        groups = [probes, *(one["heatmaps"] for one in probes), *(one["gallery"] for one in summary["concepts"])]
        groups += [one["pictures"] + one["gallery"] for one in candidates_in(summary)]
        groups.append(summary.get("overlays", []))
        self._named = {one["file"] for group in groups for one in group if PICTURE_FILE.fullmatch(one["file"])}
        self._present = set(filter(self._is_present, self._named))

    @property
    def lost(self) -> set[str]:
        return self._named - self._present

    @property
    def style_link(self) -> str | None:
        """The address of the style sheet, for a page that links to pictures."""
        return self._style.relative_to(self._folder).as_posix() if self._named and not self.embed else None

    def with_urls(self, pictures: list[Json]) -> list[Json]:
        """Adds each picture's `url`. A copy of the run with no pictures keeps its links, to work beside `private/`."""
        shown = self._present if self._present or self.embed else self._named
        return [{**picture, "url": self._url(picture["file"])} for picture in pictures if picture["file"] in shown]

    def check_present(self) -> None:
        if self._named and not self._present:
            raise missing(self._folder, (self._folder / min(self._named)).parent)

    def write_style(self) -> None:
        if self._present:
            rule = f".{self.page_class} {{ --pictures: block; --no-pictures: none; }}\n"
            _write_if_changed(self._style, rule.encode())
        elif self._named:
            self._style.unlink(missing_ok=True)

    def _is_present(self, file: str) -> bool:
        """Whether the file lies within the folder. Someone else's summary must not pull other files into a page."""
        return (path := self._folder / file).is_file() and path.resolve().is_relative_to(self._folder.resolve())

    def _url(self, file: str) -> str:
        if file in self._present:
            self._digests.check(self._folder / file)
        return data_url("image/jpeg", (self._folder / file).read_bytes()) if self.embed else file


def findings_of(summary: Json) -> list[Finding]:
    """The sentences that the report opens with. Those that call for action come first."""
    return ordered_findings(SECTIONS, summary)


def write_report(
    summary: Json, folder: Path, experiment: str | None, *, with_pictures: bool = False, keep_events: bool = False
) -> Path:
    """Returns the page's path. `keep_events` appends to the event file, so that a running TensorBoard follows on."""
    from fedcore.runs.tensorboard import add_events, replace_events, scalars_of

    scalars = list(scalars_of(summary))
    if with_pictures:
        return _write_page_with_pictures(summary, folder, experiment)
    write_page_and_tables(summary, folder, experiment)
    if keep_events:
        add_events(scalars, 0, folder / layout.EVENTS)
    else:
        replace_events(scalars, folder / layout.EVENTS)
    return folder / layout.REPORT


def write_page_and_tables(summary: Json, folder: Path, experiment: str | None) -> None:
    """Writes a page that only links to its pictures, and so is safe to pass on, and the CSV files."""
    from fedcore.report.page import render

    tables, pictures = csv_files(SECTIONS, summary), Pictures(folder, summary, embed=False)
    page = render(SECTIONS, summary, pictures, tables, experiment)
    if layout.has_old_layout(summary) and pictures.lost:
        _keep_old_page(folder)
    pictures.write_style()
    _write_if_changed(folder / layout.REPORT, page.encode(errors="replace"))
    for name, content in tables.items():
        _write_if_changed(folder / layout.TABLES / f"{name}.csv", content)


def _write_page_with_pictures(summary: Json, folder: Path, experiment: str | None) -> Path:
    from fedcore.report.page import render

    (pictures := Pictures(folder, summary, embed=True)).check_present()
    if not layout.has_old_layout(summary) and (path := folder / layout.PRIVATE / layout.FINGERPRINTS).exists():
        fingerprints = read_checked_json(Digests(folder, summary).check(path))["data"]
        summary = summary | {"reproduction": summary["reproduction"] | {"data": fingerprints}}
    page = render(SECTIONS, summary, pictures, csv_files(SECTIONS, summary), experiment)
    write_private(path := layout.make_private_folder(folder) / layout.REPORT_WITH_PICTURES, page)
    return path


def _keep_old_page(folder: Path) -> None:
    """Saves a page of fedcore 0.1.0, which embeds its pictures and may be the last copy of some."""
    if (page := folder / layout.REPORT).is_file() and b"data:image/jpeg" in (content := page.read_bytes()):
        write_private(layout.make_private_folder(folder) / "report-0.1.0.html", content)


def _write_if_changed(path: Path, content: bytes) -> None:
    if not (path.is_file() and path.read_bytes() == content):
        write_whole(path, content)
