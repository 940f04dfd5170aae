"""What every section of the Experiment is made of."""

import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel


class ConflictError(ValueError):
    """Fields that are valid alone do not fit together. `field` is the one to point at, inside the section."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


def _shaped(pattern: str, complaint: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f'cannot be "{text}". {complaint}')
        return text

    return AfterValidator(check)


Name = Annotated[
    str,
    _shaped(
        r"[a-z0-9]([a-z0-9.-]{0,61}[a-z0-9])?",
        'Use up to 63 lower-case letters, digits, "-" and ".", with a letter or digit at each end.',
    ),
]
DatasetName = Annotated[
    str, _shaped(r"[^/\\]{1,200}", "Give a name, not a path: each site maps the name to its own files.")
]
Duration = Annotated[str, _shaped(r"(\d{1,9}(\.\d+)?[smhd])+", "Write a duration such as 90s, 30m or 1h30m.")]
HubName = Annotated[
    str,
    _shaped(
        r"\w[\w.-]*/\w[\w.-]*",
        "Give a model's name as OWNER/NAME. For a local copy in FOLDER/OWNER/NAME, set FEDCORE_MODELS=FOLDER.",
    ),
]
Count = Annotated[int, Field(ge=1, le=1_000_000)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=to_camel,
        validate_by_name=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )

    def refuse_unless(self, applies: bool, condition: str, *names: str) -> None:
        """A setting that would be ignored is refused, as its author expects something of it."""
        for name in names:
            if not applies and getattr(self, name) != type(self).model_fields[name].default:
                raise ConflictError(to_camel(name), f'applies only with "{condition}". Add that, or remove it.')
