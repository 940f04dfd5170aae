"""The run folder's thumbnails as parts of a page."""

import base64
import re
from itertools import zip_longest
from pathlib import Path

from fedcore.values import Json


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def with_urls(pictures: list[Json], folder: Path) -> list[Json]:
    """A folder may come from someone else, so its summary cannot pull any other file into the page."""
    return [
        {**picture, "url": data_url("image/jpeg", path.read_bytes())}
        for picture in pictures
        if re.fullmatch(r"(galleries|heatmaps)/\d+-\d+\.jpg", picture["file"])
        and (path := folder / picture["file"]).is_file()
        and path.resolve().is_relative_to(folder.resolve())
    ]


def thin_out(galleries: list[list[Json]], excess: int) -> None:
    """Drops `excess` characters' worth of pictures: the least typical first, and of the last galleries first."""
    for rank in reversed(list(zip_longest(*galleries))):
        for gallery, picture in reversed(list(zip(galleries, rank, strict=True))):
            if picture and excess > 0:
                excess -= len(gallery.pop()["url"])
