"""The run folder's thumbnails as parts of a page: linked, so that the page is safe to pass on, or embedded.

A page without a script cannot see whether a linked picture is there. So it hides them all, and a style sheet that lies
with the pictures shows them. A copy of the page finds no such sheet, and has no broken images.
"""

import re
from pathlib import Path

from fedcore.core.text import data_url
from fedcore.core.values import Json
from fedcore.runs import layout
from fedcore.runs.integrity import Digests, missing, run_digest

PICTURE_FILE = re.compile(rf"({layout.PRIVATE}/)?({layout.GALLERIES}|{layout.HEATMAPS})/\d+-\d+\.jpg")


class Pictures:
    """The pictures that a run's summary names."""

    def __init__(self, folder: Path, summary: Json, embed: bool) -> None:
        self._folder, self._digests, self.embed = folder, Digests(folder, summary), embed
        self._style = layout.private_part(folder, summary) / layout.PICTURES_STYLE
        self.page_class = f"run-{run_digest(summary)[:16]}"  # so that another run's sheet shows nothing
        probes = (summary["monitor"] or {}).get("probes", [])
        groups = [probes, *(one["heatmaps"] for one in probes), *(one["gallery"] for one in summary["concepts"])]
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
            layout.write_if_changed(self._style, rule.encode())
        elif self._named:
            self._style.unlink(missing_ok=True)

    def _is_present(self, file: str) -> bool:
        """Whether the file lies within the folder. Someone else's summary must not pull other files into a page."""
        return (path := self._folder / file).is_file() and path.resolve().is_relative_to(self._folder.resolve())

    def _url(self, file: str) -> str:
        if file in self._present:
            self._digests.check(self._folder / file)
        return data_url("image/jpeg", (self._folder / file).read_bytes()) if self.embed else file
