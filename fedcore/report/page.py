"""Renders report.html from its sections. The page works offline and runs no script."""

from collections.abc import Sequence
from itertools import zip_longest

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from fedcore.core.text import data_url
from fedcore.core.values import Json
from fedcore.report.charts import BLUE, ORANGE
from fedcore.report.figures import examples_in, figure_in, figures_in, leading_figures, task_of
from fedcore.report.overlay import COLOURS
from fedcore.report.section import PictureSource, ReportSection, ordered_findings

MAX_BYTES = 14_500_000  # so that it can be mailed


def templates() -> Environment:
    """Finds the shell's templates by name, and a section's by its path within the package."""
    loader = ChoiceLoader([PackageLoader("fedcore.report"), PackageLoader("fedcore", ".")])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["figure"] = lambda number, style: "–" if number is None else format(number, style)
    environment.filters["bold"] = Markup("<b>{}</b>").format
    environment.filters["diverging"] = lambda share: "" if share is None else _shade(2 * share - 1)
    environment.filters["shade"] = _shade
    environment.globals |= {one.__name__: one for one in (examples_in, figure_in, figures_in, leading_figures, task_of)}
    environment.globals["mask_colours"] = COLOURS
    return environment


def render(
    sections: Sequence[ReportSection],
    summary: Json,
    pictures: PictureSource,
    tables: dict[str, bytes],
    experiment: str | None,
) -> str:
    """The page. If embedded pictures make it too large, the lists in the variable `galleries` are shortened."""
    run, sections = {"soFar": None} | summary, sorted(sections, key=lambda section: section.position)
    variables: Json = {
        "run": run,
        "experiment": experiment,
        "picture_files": pictures,
        "sections": sections,
        "findings": ordered_findings(sections, run),
        "links": [link for section in sections for link in section.links(run).items()],
        "charts": {name: drawn for section in sections for name, drawn in section.charts(run).items()},
        "downloads": {name: data_url("text/csv", content) for name, content in tables.items()},
        "galleries": {},
        "edits": {},
    }
    for section in sections:
        variables |= section.variables(run, pictures)
    template = templates().get_template("report.html.jinja")
    page = template.render(variables, is_thinned=False)
    if not pictures.embed or (excess := len(page.encode()) - MAX_BYTES) <= 0:
        return page
    _thin_out(list(variables["galleries"].values()), excess + 1000)
    return template.render(variables, is_thinned=True)


def _thin_out(galleries: list[list[Json]], excess: int) -> None:
    """Drops `excess` characters' worth of pictures: the least typical first, and of the last galleries first."""
    for rank in reversed(list(zip_longest(*galleries))):
        for gallery, picture in reversed(list(zip(galleries, rank, strict=True))):
            if picture and excess > 0:
                excess -= len(gallery.pop()["url"])


def _shade(value: float) -> str:
    """A cell's background: blue towards 1 and orange towards −1, and never too dark for the text on it."""
    return f"background: {ORANGE if value < 0 else BLUE}{round(120 * min(1, abs(value))):02x}"
