"""Normalises class names, merges spellings of one class, and detects likely typos."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher
from functools import lru_cache

MIN_SIMILARITY = 0.8


def class_name(text: str) -> str:
    """Normalises a label's Unicode form and spacing. macOS and Linux encode "é" differently, and sites must agree."""
    composed = unicodedata.normalize("NFC", text.encode(errors="surrogateescape").decode(errors="replace"))
    return " ".join(composed.split()).strip("\u200b\ufeff")


@lru_cache(maxsize=2**14)
def class_key(name: str) -> str:
    """A key that ignores case, spacing and Unicode form. A single letter keeps its case, as in EMNIST."""
    plain = "".join(char for char in unicodedata.normalize("NFKC", name) if unicodedata.category(char) != "Cf")
    words = " ".join(plain.replace("_", " ").split())
    key = re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"^(-?\d+)[.,]0+$", r"\1", words))  # "1 10" is not "11 0"
    return key.casefold() if len(key) > 1 else key or name


def spellings(used: Mapping[str, int], preferred: Iterable[str] = ()) -> dict[str, str]:
    """Maps each name to its class's spelling: a preferred one, or else the most used, whatever the order of `used`."""
    best = {class_key(name): name for name in (*sorted(used, key=lambda name: (used[name], name)), *preferred)}
    return {name: best[class_key(name)] for name in used}


def spelt_as(names: Iterable[str], classes: Iterable[str]) -> dict[str, str]:
    """Each of `names` that is among `classes`, with its spelling there."""
    exact = set(classes)
    by_key = {class_key(name): name for name in sorted(exact)}
    return {name: name if name in exact else by_key[key] for name in names if (key := class_key(name)) in by_key}


def renamed(used: Mapping[str, int], mapping: Mapping[str, str]) -> dict[str, str]:
    """Maps each of a site's labels to its class, after applying the site's own `mapping`."""
    exact = {class_name(own): class_name(shared) for own, shared in mapping.items()}
    loose = {class_key(own): shared for own, shared in exact.items() if own not in used}
    mapped = {label: exact.get(label) or loose.get(class_key(label), label) for label in used}
    counts = Counter[str]()
    for label, name in mapped.items():
        counts[name] += used[label]
    spelt = spellings(counts, exact.values())
    return {label: spelt[name] for label, name in mapped.items()}


def are_alike(one: str, other: str) -> bool:
    """Whether one name may be a typo of the other, as "cats" is of "cat" and "grade 2" is not of "grade 1"."""
    (letters, numbers), (other_letters, other_numbers) = _parts(one), _parts(other)
    if numbers != other_numbers or not (letters or numbers):
        return False
    matcher = SequenceMatcher(None, letters, other_letters)
    return (
        matcher.real_quick_ratio() >= MIN_SIMILARITY
        and matcher.quick_ratio() >= MIN_SIMILARITY
        and matcher.ratio() >= MIN_SIMILARITY
    )


@lru_cache(maxsize=2**14)
def _parts(name: str) -> tuple[str, tuple[str, ...]]:
    letters = "".join(filter(str.isalpha, unicodedata.normalize("NFKD", name).casefold()))
    return letters, tuple(number.lstrip("0") for number in re.findall(r"^-(?=\d)|\d+", name))
