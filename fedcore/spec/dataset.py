"""The dataset file, which says how a site's files are read. It stays at the site."""

import codecs
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from fedcore.core import own_code
from fedcore.spec.sections import ConflictError, Section

NONE = "none"
ProblemName = Literal["multiclass", "multilabel", "ordinal", "regression", "segmentation"]
ONE_OR_MORE = BeforeValidator(lambda given: [given] if isinstance(given, str) else given)
Names = Annotated[tuple[str, ...], ONE_OR_MORE]


class Columns(Section):
    file: str | None = None
    """The column of a table that holds each image's path."""
    text: str | None = None
    """The column that holds each text."""
    label: str | None = None
    """The column that holds the class."""
    labels: Names = ()
    """In place of `label`: a column of 1s and 0s for each label. With one 1 in every row, they are the classes."""
    value: str | None = None
    """In place of `label`: the column that holds a number to predict."""
    split: str | None = None
    """The column that says `train`, `val` or `test`. `none` ignores such a column."""
    patient: str | None = None
    """The column that holds the patient's id."""
    site: str | None = None
    """The column that names each example's site. `fedcore run --data` then needs no `--sites`."""
    mask: str | None = None
    """The column that holds the path of each image's mask. With no label named, the task is to predict it."""
    groups: Names = ()
    """Columns such as sex and age, for figures by group. Each example's values stay at the site."""

    @model_validator(mode="after")
    def _names_one_target(self) -> Self:
        if len(given := [name for name in ("label", "labels", "value") if getattr(self, name)]) > 1:
            raise ConflictError(given[1], f'cannot stand beside "{given[0]}". Remove one.')
        if len(self.labels) == 1:
            raise ConflictError("labels", f"needs two columns or more. For one, write label: {self.labels[0]}.")
        return self


class DatasetSpec(Section):
    path: Path
    """The folder, table, `.npz` file or [`FILE.py:NAME`](../how-to/bring-your-own-code.md#a-dataset). In a dataset
    file, it is relative to that file."""
    classes: dict[str, str] = Field(default_factory=dict)
    """Your names for classes, each with the name that the sites share, as in `{catarakt: cataract}`."""
    patients: str | None = None
    """A regular expression that finds the patient in a file's path, with its first group. `none` ignores patients."""
    columns: Columns = Columns()
    where: dict[str, Annotated[Names, Field(min_length=1)]] = Field(default_factory=dict)
    """The rows to use, by their columns' values, as in `{view: [PA, AP]}`."""
    splits: dict[str, Literal["train", "val", "test"]] = Field(default_factory=dict)
    """What the values in the column of splits mean, as in `{0: train, 1: test}`."""
    layout: Literal["folders"] | None = None
    """`folders` takes the folders for the classes, though a table lies beside them."""
    images: Path | None = None
    """Where a table's paths start from, relative to the table. By default, the table's own folder."""
    encoding: str | None = None
    """A table's text encoding, such as `cp1251` or `shift_jis`."""
    sheet: str | None = None
    """The sheet of a workbook, where several hold a table."""
    frames: Literal["first", "middle"] | None = None
    """The frame to read of [a volume or a film](image-formats.md#volumes-and-films)."""
    slices: Literal["stacked", "separate"] | None = None
    """For DICOM series in class folders: `stacked` takes each folder of slices for a volume, and `separate` each slice
    for an example."""
    corrections: Annotated[tuple[Path, ...], ONE_OR_MORE] = ()
    """Tables of [decisions on wrong labels](../how-to/review-labels.md), relative to the dataset file."""

    def below(self, folder: Path) -> Self:
        """With its relative paths taken from that folder."""
        path, *corrections = (folder / path.expanduser() for path in (self.path, *self.corrections))
        return self.model_copy(update={"path": path, "corrections": tuple(corrections)})

    def allow_its_code(self) -> None:
        """Lets a torch Dataset's file run. Call it for a path that the user has given, and never for a stored one."""
        if reference := own_code.reference_in(str(self.path)):
            own_code.allow([Path(reference.file)])

    @property
    def for_tables(self) -> list[str]:
        """The fields that are set, of those that apply only to a table."""
        given = self.model_dump(exclude_defaults=True)
        return [name for name in ("columns", "where", "splits", "images", "encoding", "sheet") if name in given]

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
