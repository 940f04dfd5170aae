"""A page that explains single predictions, for whoever disputes one. It is one file with no script."""

from collections.abc import Iterable
from pathlib import Path

from PIL import Image

from fedcore.analyses.site_results import picture_path
from fedcore.core.files import write_private
from fedcore.core.text import data_url
from fedcore.data.raster import Raster
from fedcore.data.readers.images import jpeg, within
from fedcore.models.inputs import Input
from fedcore.report.page import templates
from fedcore.runs.folder import checked_at_site, is_site_copy, read_experiment, read_site_copy, read_summary
from fedcore.runs.inference import Explanation
from fedcore.runs.recording import is_recording
from fedcore.runs.report import Pictures

SIDE, EXAMPLES = 1024, 6


def write_case(folder: Path, cases: Iterable[tuple[Input, Explanation]], page: Path) -> None:
    template, name = templates().get_template("case.html.jinja"), read_experiment(folder).metadata.name
    write_private(page, template.render(name=name, **template_variables(folder, cases)))


def template_variables(folder: Path, cases: Iterable[tuple[Input, Explanation]]) -> dict[str, object]:
    """The variables of the template cases.html.jinja."""
    return {"cases": [_case(given, found) for given, found in cases], "examples": _examples(folder)}


def _case(given: Input, found: Explanation) -> dict[str, object]:
    case = {
        "found": found,
        "heatmap": found.heatmap and _url(found.heatmap.picture),
        "overlay": found.overlay and _url(found.overlay),
    }
    if isinstance(given.content, str):
        return {**case, "text": given.content, "image": None}
    pixels = given.content.as_rgb() if isinstance(given.content, Raster) else given.content
    return {**case, "text": None, "image": _url(Image.fromarray(within(pixels, SIDE)))}


def _examples(folder: Path) -> dict[str, list[str]]:
    """The URLs of each concept's typical pictures. At a site, they are the site's own."""
    if is_recording(folder):
        return {}
    if not is_site_copy(folder):
        pictures = Pictures(folder, summary := read_summary(folder, so_far=True), embed=True)
        galleries = {one["id"]: pictures.with_urls(one["gallery"][:EXAMPLES]) for one in summary["concepts"]}
        return {concept: [one["url"] for one in gallery] for concept, gallery in galleries.items()}
    examples: dict[str, list[str]] = {}
    for picture in (home := read_site_copy(folder)).pictures:
        if picture.concept and len(own := examples.setdefault(picture.concept, [])) < EXAMPLES:
            path = checked_at_site(folder, home, picture_path(folder, picture.number))
            own.append(data_url("image/jpeg", path.read_bytes()))
    return examples


def _url(image: Image.Image) -> str:
    return data_url("image/jpeg", jpeg(image, quality=92))
