"""Users' text on its way in and out: which encoding a file has, and what is safe to print."""

import base64
import codecs
import re
from pathlib import Path
from typing import NamedTuple

from fedcore.core.errors import DataError

MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
WINDOWS = "cp1252"
# Western words have few accents in a row. Cyrillic, Greek, Chinese and damaged UTF-8 look otherwise in that encoding.
NOT_WESTERN = re.compile(rb"[\xc0-\xff]{4}|[\x80-\xff]{5}|[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]")


class Encoding(NamedTuple):
    name: str
    doubt: str | None = None  # if it was assumed: a word by which to check that


def encoding_of(path: Path, content: bytes, stated: str | None = None, advice: str = "") -> Encoding:
    """UTF-8, or what a mark at the start says, or else what Excel writes in the West."""
    marked = next((name for mark, name in MARKS.items() if content.startswith(mark)), None)
    if not (marked or stated) and content[:4].count(0) == 2:  # UTF-16 without its mark would pass for UTF-8
        marked = "utf-16-le" if content[0] else "utf-16-be"
    name = marked or (stated if stated and not content.startswith(codecs.BOM_UTF8) else "utf-8-sig")
    try:
        content.decode(name)
    except UnicodeDecodeError as error:
        at = content.count(b"\n", 0, error.start) + 1
        before, after = content[max(0, error.start - 12) : error.start], content[error.start : error.start + 12]
        if marked or stated or NOT_WESTERN.search(content) or "\ufffd" in content.decode(WINDOWS, "replace"):
            known = marked or stated or "UTF-8"
            raise DataError(f"{path}, line {at}: it is not {known}. Save the file as UTF-8{advice}.") from None
        sample = before.rpartition(b"\n")[2] + after.splitlines()[0]
        return Encoding(WINDOWS, f'line {at} then has "{sample.decode(WINDOWS)}"')
    return Encoding(name)


def text_in(path: Path) -> str:
    content = path.read_bytes()
    return content.decode(encoding_of(path, content).name)


def plain(text: str) -> str:
    """Users' text with its control characters spelt out, so that a file's name cannot steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
