"""A page about single inputs, for whoever disputes the model's answer. It is one file with no script."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from fedcore.data.images import jpeg, within
from fedcore.files import write_private
from fedcore.handing_back import HOME, picture_path
from fedcore.models.inputs import Input
from fedcore.report.answers import Explanation
from fedcore.report.folder import read_experiment, read_home, read_summary
from fedcore.report.page import templates
from fedcore.report.pictures import data_url, with_urls

SIDE, EXAMPLES = 1024, 6


def write_case(folder: Path, cases: Iterable[tuple[Input, Explanation]], page: Path) -> None:
    shown = [
        {
            "found": found,
            "text": given.content if isinstance(given.content, str) else None,
            "image": None
            if isinstance(given.content, str)
            else _url(Image.fromarray(within(np.asarray(given.content), SIDE))),
            "heatmap": found.heatmap and _url(found.heatmap.picture),
        }
        for given, found in cases
    ]
    name = read_experiment(folder).metadata.name
    write_private(
        page, templates().get_template("case.html.jinja").render(name=name, cases=shown, examples=_examples(folder))
    )


def _examples(folder: Path) -> dict[str, list[str]]:
    """Each concept's pictures. At a site, its own."""
    if not (folder / HOME).exists():
        galleries = {concept["id"]: concept["gallery"][:EXAMPLES] for concept in read_summary(folder)["concepts"]}
        return {concept: [one["url"] for one in with_urls(gallery, folder)] for concept, gallery in galleries.items()}
    examples: dict[str, list[str]] = {}
    for picture in read_home(folder).pictures:
        if picture.concept and len(own := examples.setdefault(picture.concept, [])) < EXAMPLES:
            own.append(data_url("image/jpeg", picture_path(folder, picture.number).read_bytes()))
    return examples


def _url(image: Image.Image) -> str:
    return data_url("image/jpeg", jpeg(image, quality=92))
