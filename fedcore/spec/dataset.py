"""The dataset file, which says how a site's files are read. It stays at the site."""

import codecs
import re
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator, model_validator

from fedcore.spec.sections import Section

NO_PATIENTS = "none"


class Columns(Section):
    file: str | None = None
    """The column of a table that holds each image's path."""
    text: str | None = None
    """The column that holds each text."""
    label: str | None = None
    """The column that holds the class."""
    split: str | None = None
    """The column that says `train`, `val` or `test`."""
    patient: str | None = None
    """The column that holds the patient's id."""


class DatasetSpec(Section):
    path: Path
    """The folder, table or `.npz` file. In a dataset file, it is relative to that file."""
    classes: dict[str, str] = Field(default_factory=dict)
    """Your names for classes, each with the name that the sites share, as in `{catarakt: cataract}`."""
    patients: str | None = None
    """A regular expression that finds the patient in a file's path, with its first group. `none` ignores patients."""
    columns: Columns = Columns()
    images: Path | None = None
    """Where a table's paths start from, relative to the table. By default, the table's own folder."""
    encoding: str | None = None
    """A table's text encoding, such as `cp1251` or `shift_jis`."""

    @model_validator(mode="before")
    @classmethod
    def _may_be_a_path_alone(cls, given: Any) -> Any:
        return {"path": given} if isinstance(given, str | Path) else given

    @field_validator("patients")
    @classmethod
    def _is_a_pattern(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(
                f"is no regular expression ({error}). For 12_left.jpg, write '(\\d+)_(left|right)'."
            ) from None
        return pattern

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(codecs.lookup(name or "utf-8").name)
        except LookupError:
            raise ValueError(f'cannot be "{name}". Give a name that Python knows, such as cp1251.') from None
        return name
