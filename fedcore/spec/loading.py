"""Reads an Experiment, and words each fault with its file, line and field and the nearest valid name."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from fedcore.errors import InputError, suggestion
from fedcore.spec.document import Document, Location
from fedcore.spec.experiment import Experiment
from fedcore.spec.sections import ConflictError, Section

# Ignoring these would be worse than refusing them: someone might believe that privacy is on.
NOT_YET = {"spec.privacy"}
EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "a single value",
    "list": "a list, such as [a, b]",
    "tuple": "a list, such as [a, b]",
    "dict": 'a set of "name: value" lines',
    "model": 'a set of "name: value" lines',
}


def load_experiment(path: Path) -> Experiment:
    document = Document(path)
    return experiment_from(document.content, lambda at: f"{document.place(at)}: ")


def experiment_from(content: Any, place: Callable[[Location], str] = lambda at: "") -> Experiment:
    """Every scalar of `content` is text, as in a Document."""
    faults = list(_empty_sections(content))
    try:
        experiment = Experiment.model_validate(_without_suspend(content), by_alias=True, by_name=False)
    except ValidationError as error:
        faults += [_explain(fault) for fault in _without_echoes(error.errors())]
    if faults:
        raise InputError("\n".join(f"{place(at)}{_dotted(at)} {complaint}" for at, complaint in faults))
    return experiment


def experiment_yaml(experiment: Experiment) -> str:
    return yaml.safe_dump(experiment.as_written(), sort_keys=False, allow_unicode=True)


def fields_of(section: type[Section] = Experiment, at: Location = ()) -> Iterator[tuple[Location, FieldInfo]]:
    """Every field of the schema, sections included, under the names that users write."""
    for name, field in section.model_fields.items():
        location = (*at, field.alias or name)
        yield location, field
        for kind in _within(field.annotation):
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from fields_of(kind, location)


def _within(annotation: object) -> Iterator[object]:
    """A type and all that it is made of, down to a Literal's values."""
    yield annotation
    for part in get_args(annotation):
        yield from _within(part)


def _in_schema(at: Location) -> Location:
    """Without the positions in lists."""
    return tuple(part for part in at if isinstance(part, str))


def _without_suspend(content: Any) -> Any:
    """It steers a run on Kubernetes, and is no part of what the run is."""
    spec = content.get("spec") if isinstance(content, dict) else None
    if not isinstance(spec, dict) or str(spec.get("suspend")).lower() != "false":
        return content
    return content | {"spec": {name: value for name, value in spec.items() if name != "suspend"}}


def _empty_sections(content: Any) -> Iterator[tuple[Location, str]]:
    """Such a section would be taken for absent, and not run."""
    for at, field in fields_of():
        parent = content
        for name in at[:-1]:
            parent = parent.get(name) if isinstance(parent, dict) else None
        is_optional = any(isinstance(kind, type) and issubclass(kind, Section) for kind in get_args(field.annotation))
        if is_optional and isinstance(parent, dict) and parent.get(at[-1], "") is None:
            yield at, f'is empty. Write "{at[-1]}: {{}}" to run it with defaults, or remove the line.'


def _without_echoes(faults: list[ErrorDetails]) -> list[ErrorDetails]:
    """A misspelt required field is one fault, not also a missing field."""
    misspelt = {fault["loc"][:-1] for fault in faults if fault["type"] == "extra_forbidden"}
    return [fault for fault in faults if fault["type"] != "missing" or fault["loc"][:-1] not in misspelt]


def _explain(fault: ErrorDetails) -> tuple[Location, str]:
    at, kind, given = fault["loc"], fault["type"], fault["input"]
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, ConflictError):
        return (*at, *cause.field.split(".")), str(cause)
    if cause:
        return at, str(cause)
    if kind == "extra_forbidden":
        return at, _not_a_field(at)
    if kind == "missing":
        return at, "is required. Add it."
    if given is None:
        return at, "is empty. Give it a value, or remove the line."
    if kind == "literal_error":
        valid = [part for part in _within(dict(fields_of())[_in_schema(at)].annotation) if isinstance(part, str)]
        return at, f'cannot be "{given}". {suggestion(str(given), valid)}'
    if kind == "too_short":
        return at, f"needs at least {fault['ctx']['min_length']} entries."
    if kind == "too_long":
        return at, f"takes at most {fault['ctx']['max_length']} entries."
    expected = EXPECTED.get(kind.split("_")[0]) or fault["msg"].removeprefix("Input should be ")
    found = f'"{given[:60]}"' if isinstance(given, str) else "a list" if isinstance(given, list) else "a section"
    return at, f"must be {expected}, not {found}."


def _not_a_field(at: Location) -> str:
    if _dotted(at) in NOT_YET:
        return "is not available in this version of fedcore. Remove it."
    if at == ("spec", "suspend"):
        return 'is for kubectl. Remove it, or set it to false: "fedcore suspend" pauses a run.'
    known, at = [location for location, _ in fields_of()], _in_schema(at)
    advice = suggestion(str(at[-1]), [str(location[-1]) for location in known if location[:-1] == at[:-1]])
    elsewhere = [_dotted(location) for location in known if location[-1] == at[-1]]
    if elsewhere and advice.startswith("Choose"):
        return f"is not a field. Did you mean {' or '.join(elsewhere)}? Check the indentation."
    return f"is not a field. {advice}"


def _dotted(location: Location) -> str:
    return ".".join(map(str, location)) or "the file"
