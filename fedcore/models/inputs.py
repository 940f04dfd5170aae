"""Reads the inputs for a finished run's model: image files and folders, or texts, text files and tables."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from fedcore.core.errors import InputError
from fedcore.core.text import text_in
from fedcore.data.readers import tables
from fedcore.data.readers.decoding import Frames, SeveralFramesError, UnreadableImageError
from fedcore.data.readers.folders import files_below
from fedcore.data.readers.headers import find_texts
from fedcore.data.readers.images import read_image
from fedcore.data.readers.label_tables import text_digest, tidied
from fedcore.data.readers.volumes import with_series_as_folders
from fedcore.data.resampling import Content, kind_of
from fedcore.models.classifier import ModelConfig

Refuse = Callable[[str, str], None]  # told which input cannot be used, and why


class Input(NamedTuple):
    name: str
    digest: str
    content: Content | str  # an image's pixels on the model's intensity scale, a raster, or a text


def read_inputs(
    config: ModelConfig, given: Iterable[str], refuse: Refuse, frames: Frames | None = None
) -> Iterator[Input]:
    """Yields the readable inputs. A missing path raises at once, and an unreadable input is passed to `refuse`."""
    if config.reads_texts:
        return iter([found for one in given for found in _texts(one, refuse)])
    files = [file for one in given for file in _files(Path(one), "image files")]
    return _images(with_series_as_folders(files) if config.reads_volumes else files, frames, config, refuse)


def _files(path: Path, what: str) -> list[Path]:
    """The file at `path`, or all the files below that folder."""
    if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises for a name that is too long)
        raise InputError(f"{path} does not exist. Give {what}, or folders of them.")
    if not (found := sorted(files_below(path)) if path.is_dir() else [path]):
        raise InputError(f"{path} holds no files. Give {what}, or folders of them.")
    return found


def _images(files: Iterable[Path], frames: Frames | None, config: ModelConfig, refuse: Refuse) -> Iterator[Input]:
    for path in files:
        try:
            picture = read_image(path, frames, config.imaging.scale)
            if (found := kind_of(picture.content)) != config.reads:
                raise UnreadableImageError(f"the model reads {config.reads}, and not {found}")
            yield Input(str(path), picture.digest, picture.content)
        except SeveralFramesError as error:
            refuse(str(path), f'{error.found}; to use one of them, give --frames middle, or frames="middle" in Python')
        except UnreadableImageError as error:
            refuse(str(path), str(error))


def _texts(given: str, refuse: Refuse) -> Iterator[Input]:
    """Reads a text or a file of texts. A word with a file's suffix is a path, so a misspelt one is not classified."""
    looks_like_a_file = len(given.split()) == 1 and given.lower().endswith((".txt", *tables.SUFFIXES))
    if not (looks_like_a_file or os.path.exists(given)):  # noqa: PTH110
        yield from _text(given, given.encode(errors="replace").decode(), refuse)
        return
    for path in _files(Path(given), "texts, text files or tables"):
        try:
            if path.suffix.lower() not in tables.SUFFIXES:
                yield from _text(str(path), text_in(path), refuse)
                continue
            place = find_texts(table := tables.open_table(path))
            table.encoding.warn()
            for line, cells, fault in table.rows({"text": place}, "text"):
                yield from _text(f"{path}:{line}", cells["text"], refuse, fault)
        except InputError as error:
            refuse(str(path), str(error).removeprefix(f"{path}").strip(" ,."))


def _text(name: str, text: str, refuse: Refuse, fault: str | None = None) -> Iterator[Input]:
    if fault or not text.strip():
        refuse(name or '""', fault or "it is empty")
    else:
        yield Input(name, text_digest(tidied(text)), tidied(text))
