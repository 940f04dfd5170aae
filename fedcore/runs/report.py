"""Writes the files that follow from a run's summary: the page, its tables and the TensorBoard events."""

from pathlib import Path

from fedcore.analyses.census import section as census
from fedcore.analyses.external import PlugIn
from fedcore.core.files import read_checked_json, write_private
from fedcore.core.values import Json
from fedcore.pipeline import privacy_section
from fedcore.pipeline.conduct import BUILT_IN
from fedcore.report.section import Finding, csv_files, ordered_findings
from fedcore.runs import layout
from fedcore.runs.integrity import Digests
from fedcore.runs.pictures import Pictures
from fedcore.runs.summary import REPRODUCTION

SECTIONS = [section for kind in BUILT_IN for section in kind.report_sections]
SECTIONS += [*PlugIn.report_sections, census.SECTION, privacy_section.SECTION, REPRODUCTION]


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
    layout.write_if_changed(folder / layout.REPORT, page.encode(errors="replace"))
    for name, content in tables.items():
        layout.write_if_changed(folder / layout.TABLES / f"{name}.csv", content)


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
