"""A site's own list of the examples to read again, with their pictures. It never leaves the site."""

from pathlib import Path
from typing import Literal, Self

import numpy as np
from PIL import Image, ImageOps

from fedcore.bus.codec import pack, unpack
from fedcore.bus.subjects import token
from fedcore.core.errors import InputError
from fedcore.core.files import read_checked, write_checked, write_private
from fedcore.core.text import data_url
from fedcore.core.values import Value
from fedcore.data.corrections import DECISION, DIGEST, SUGGESTED, decisions_in
from fedcore.data.manifest import Split
from fedcore.data.readers.images import jpeg
from fedcore.report.section import as_csv

MAX_PICTURES, SIDE = 500, 224


class Doubt(Value):
    file: str
    label: str
    suggested: str
    score: float  # the suggested class's probability less the label's
    split: Split
    digest: str
    picture: bytes | None


class Review(Value):
    format: Literal[1] = 1
    classes: list[str]
    examples: int
    doubts: list[Doubt]  # the most doubtful first

    @classmethod
    def load(cls, records: Path, run: str) -> Self | None:
        content = read_checked(_path(records, run))
        return None if content is None else unpack(cls, content)

    def save(self, records: Path, run: str) -> None:
        write_checked(_path(records, run), pack(self))

    def write_table(self, path: Path) -> None:
        """Writes the list as a CSV file. With its decisions filled in, it serves as a dataset's `corrections`."""
        if path.exists() and decisions_in([path]):
            raise InputError(f"{path} holds decisions, which would be lost. Move it, or give another --out.")
        header = ["file", "label", SUGGESTED, "score", "split", DIGEST, DECISION]
        rows = ([d.file, d.label, d.suggested, round(d.score, 4), d.split, d.digest, ""] for d in self.doubts)
        write_private(path, as_csv([header, *rows]))

    def write_page(self, path: Path, site: str, table: str, command: str | None = None) -> None:
        """Writes the list with its pictures as an HTML page.

        `command` is the start of the command that records a decision. Without it, the page asks for decisions in the
        `table`.
        """
        from fedcore.report.page import templates

        shown = [(one, data_url("image/jpeg", one.picture)) for one in self.doubts if one.picture]
        template = templates().get_template("analyses/label_errors/review.html.jinja")
        write_private(path, template.render(site=site, review=self, shown=shown, table=table, command=command))


def picture_of(pixels: np.ndarray) -> bytes:
    return jpeg(ImageOps.contain(Image.fromarray(pixels), (SIDE, SIDE)))


def _path(records: Path, run: str) -> Path:
    return records / f"review.{token(run)}"
