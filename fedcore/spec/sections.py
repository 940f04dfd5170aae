"""The base class and the field types that the Experiment's sections share."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, GetJsonSchemaHandler
from pydantic.alias_generators import to_camel
from pydantic_core import CoreSchema, core_schema

from fedcore.core.own_code import PACKAGED, REFERENCE


class ConflictError(ValueError):
    """Fields that are valid alone do not fit together. `field` is the one to point at, inside the section."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


@dataclass(frozen=True)
class Matching:
    """Marks a text field that must match a pattern. `complaint` says how to write it."""

    pattern: str  # in the syntax that Python and Go share, as Kubernetes checks it too
    complaint: str

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self._checked, handler(source))

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return handler(schema) | {"pattern": f"^{self.pattern}$"}

    def _checked(self, text: str) -> str:
        if not re.fullmatch(self.pattern, text, re.ASCII):
            raise ValueError(f'cannot be "{text}". {self.complaint}')
        return text


Name = Annotated[
    str,
    Matching(
        r"[a-z0-9]([a-z0-9.-]{0,61}[a-z0-9])?",
        'Use up to 63 lower-case letters, digits, "-" and ".", with a letter or digit at each end.',
    ),
]
DatasetName = Annotated[
    str, Matching(r"[^/\\]{1,200}", "Give a name, not a path: each site maps the name to its own files.")
]
Duration = Annotated[str, Matching(r"(\d{1,9}(\.\d+)?[smhd])+", "Write a duration such as 90s, 30m or 1h30m.")]
OwnCode = Annotated[
    str, Matching(f"({REFERENCE}|{PACKAGED})", "Write FILE.py:NAME, as in train.py:augment, or plugin:NAME.")
]
Count = Annotated[int, Field(ge=1, le=1_000_000)]
SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def seconds_in(duration: str) -> float:
    return sum(float(number) * SECONDS[unit] for number, unit in re.findall(r"([\d.]+)(\w)", duration))


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=to_camel,
        validate_by_name=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    def refuse_unless(self, applies: bool, condition: str, *names: str) -> None:
        """Refuses settings that would be ignored, because their author expects them to have an effect."""
        for name in names:
            if not applies and getattr(self, name) != type(self).model_fields[name].default:
                raise ConflictError(to_camel(name), f'applies only with "{condition}". Add that, or remove it.')
