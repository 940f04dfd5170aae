"""Decodes users' text files, and makes their text safe to print."""

import base64
import codecs
import logging
import math
import re
from pathlib import Path
from typing import NamedTuple

from fedcore.core.errors import DataError

WINDOWS = "cp1252"
DOCUMENTED = ["utf_8", "utf_16", WINDOWS]  # by preference. With more, charset_normalizer misreads short tables.
# UTF-16 without a byte-order mark is recognised by the index of its first NUL byte. Decoding it would prove nothing:
# it is often valid UTF-8 too, and the bytes of "café" in Windows-1252 are valid UTF-16.
UNMARKED = {0: ["utf_16_be"], 1: ["utf_16_le"]}
MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class Encoding(NamedTuple):
    name: str
    warning: str | None = None  # set where Windows-1252 was assumed. It quotes a word to check.

    def warn(self) -> None:
        """Prints the warning, for callers that collect none."""
        if self.warning:
            logging.getLogger(__name__).warning(plain(f"Warning: {self.warning} If that is wrong, save it as UTF-8."))


def encoding_of(path: Path, content: bytes, stated: str | None = None, advice: str = "") -> Encoding:
    """Chooses a file's encoding, and raises DataError if the content is not valid in it.

    A byte-order mark comes first, then the `stated` encoding, and then the first of UTF-8, UTF-16 and Windows-1252
    that fits.
    """
    stated = None if content.startswith(MARKS) else stated
    name = stated or _detected(content)
    try:
        text = content.decode(name)
    except UnicodeDecodeError as error:
        line, expected = content.count(b"\n", 0, error.start) + 1, stated or "UTF-8, UTF-16 or Windows-1252"
        raise DataError(f"{path}, line {line}: it is not {expected}. Save the file as UTF-8{advice}.") from None
    if stated or name != WINDOWS or not (found := re.search(r"[^\r\n]{0,12}?[^\0-\x7f][^\r\n]{0,11}", text)):
        return Encoding(name)
    line = text.count("\n", 0, found.start()) + 1
    return Encoding(name, f'{path.name} is not UTF-8, and was read as Windows-1252: line {line} then has "{found[0]}".')


def text_in(path: Path, content: bytes | None = None) -> str:
    """A file's text. A caller that has already read the file passes its `content`."""
    content = path.read_bytes() if content is None else content
    (encoding := encoding_of(path, content)).warn()
    return content.decode(encoding.name)


def _detected(content: bytes) -> str:
    """Returns the first documented encoding that fits. If none does, it returns UTF-8, whose error names a line.

    The library's scores are not used: they refuse short valid tables, and take "niño 犬;€5" in UTF-8 for Windows-1252.
    """
    from charset_normalizer import from_bytes

    candidates = DOCUMENTED[:-1] if content.startswith(MARKS) else UNMARKED.get(content.find(0), DOCUMENTED)
    matches = from_bytes(content, cp_isolation=candidates, threshold=math.inf, preemptive_behaviour=False)
    name = min((match.encoding for match in matches), key=candidates.index, default="utf_8")
    return "utf-8-sig" if name == "utf_8" else name


def plain(text: str) -> str:
    """Escapes control characters, so that a file's name cannot inject terminal escape sequences."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
