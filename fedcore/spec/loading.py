"""Loads a user's YAML file, and reports each error with its file, line and field and the nearest valid name."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import yaml
from pydantic import ValidationError
from pydantic.alias_generators import to_camel
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from fedcore.core.errors import DataError, InputError, suggestion
from fedcore.spec.dataset import DatasetSpec
from fedcore.spec.document import Document, Location, dotted
from fedcore.spec.experiment import Experiment
from fedcore.spec.sections import ConflictError, Section

MAX_FAULTS = 20
EMPTY_SECTION = 'is empty. Write "{}: {{}}" to run it with defaults, or remove the line.'
EXPECTED = {
    "path": "a path",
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

S = TypeVar("S", bound=Section)
Place = Callable[[Location], str]  # gives the start of a message about a field, such as "eyes.yaml, line 3: "


def load_experiment(path: Path) -> Experiment:
    document = experiment_document(path)
    return experiment_from(document.content, lambda at: f"{document.place(at)}: ")


def experiment_document(path: Path) -> Document:
    return _in_camel_case(Document(path, "metadata.name and spec.dataset"), Experiment)


def load_section(kind: type[S], path: Path, needs: str) -> S:
    document = _in_camel_case(Document(path, needs), kind)
    return section_from(kind, document.content, lambda at: f"{document.place(at)}: ")


def load_dataset(path: Path) -> DatasetSpec:
    document = _in_camel_case(Document(path, "a path"), DatasetSpec)
    if isinstance(document.content, dict) and "spec" in document.content:
        raise DataError(f"{path} is an Experiment. Give the data: a folder, a table, an .npz file or a dataset file.")
    try:
        spec = section_from(DatasetSpec, document.content, lambda at: f"{document.place(at)}: ")
    except InputError as error:
        raise DataError(str(error)) from None
    return spec.below(path.parent)


def experiment_from(content: Any, place: Place = lambda at: "") -> Experiment:
    """Validates an Experiment. Every scalar of `content` must be text, as in a Document."""
    return section_from(Experiment, _without_suspend(content), place)


def as_text(value: Any) -> Any:
    """Converts every scalar to text, as a Document holds it."""
    if isinstance(value, Mapping):
        return {str(name): as_text(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_text, value))
    return None if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def section_from(kind: type[S], content: Any, place: Place = lambda at: "", within: Location = ()) -> S:
    """Validates a section, or raises an InputError with a line for each fault. `within` is its place in the file."""
    faults = list(_empty_sections(content, kind))
    try:
        section = kind.model_validate(content, by_alias=True, by_name=False)
    except ValidationError as error:
        faults += [_explain(fault, kind) for fault in _without_echoes(error.errors())]
    if faults:
        lines = (
            f"{place(at)}{dotted((*within, *at)) or 'the file'} {complaint}" for at, complaint in faults[:MAX_FAULTS]
        )
        raise InputError("\n".join(lines))
    return section


def _in_camel_case(document: Document, kind: type[Section]) -> Document:
    """Takes learning_rate for learningRate. The keys of a map, such as classes' names, stay as they are."""
    known = {location for location, _ in fields_of(kind)}

    def is_a_field(at: Location) -> bool:
        return (place := _in_schema(at, kind)) in known and place != _in_schema(at[:-1], kind)

    def respelt(node: Any, at: Location) -> Any:
        if isinstance(node, list):
            return [respelt(item, (*at, index)) for index, item in enumerate(node)]
        if not isinstance(node, dict):
            return node
        fields = {}
        for key, value in node.items():
            name = to_camel(key) if "_" in key and is_a_field((*at, to_camel(key))) else key
            if name != key:
                if name in node:
                    raise InputError(f'{document.place((*at, key))}: "{key}" is "{name}" a second time. Remove one.')
                document.alias((*at, key), name)
            fields[name] = respelt(value, (*at, name))
        return fields

    document.content = respelt(document.content, ())
    return document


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


def single_valued_fields() -> Iterator[Location]:
    """The Experiment's fields that take one number, word or truth value."""
    for location, field in fields_of():
        kinds = [get_origin(kind) or kind for kind in _within(field.annotation)]
        if not any(isinstance(kind, type) and issubclass(kind, list | tuple | dict | Section) for kind in kinds):
            yield location


def _within(annotation: object) -> Iterator[object]:
    """A type and all that it is made of, down to a Literal's values."""
    yield annotation
    for part in get_args(annotation):
        yield from _within(part)


def _in_schema(at: Location, section: type[Section]) -> Location:
    """A location without its list indices and map keys."""
    maps = {location for location, field in fields_of(section) if dict in map(get_origin, _within(field.annotation))}
    found, is_a_key = list[str | int](), False
    for part in (part for part in at if isinstance(part, str)):
        found += [] if is_a_key else [part]
        is_a_key = not is_a_key and tuple(found) in maps
    return tuple(found)


def _without_suspend(content: Any) -> Any:
    """Drops `suspend: false`, which controls a run on Kubernetes and is not part of the Experiment."""
    spec = content.get("spec") if isinstance(content, dict) else None
    if not isinstance(spec, dict) or str(spec.get("suspend")).lower() != "false":
        return content
    return content | {"spec": {name: value for name, value in spec.items() if name != "suspend"}}


def _empty_sections(content: Any, section: type[Section]) -> Iterator[tuple[Location, str]]:
    """Reports optional sections that are null, which would otherwise be taken for absent and not run."""
    for at, field in fields_of(section):
        parent = content
        for name in at[:-1]:
            parent = parent.get(name) if isinstance(parent, dict) else None
        is_optional = any(isinstance(kind, type) and issubclass(kind, Section) for kind in get_args(field.annotation))
        is_optional &= get_origin(field.annotation) is not dict
        if is_optional and isinstance(parent, dict) and parent.get(at[-1], "") is None:
            yield at, EMPTY_SECTION.format(at[-1])


def _without_echoes(faults: list[ErrorDetails]) -> list[ErrorDetails]:
    """Drops "missing" errors beside an unknown field, so that a misspelt required field is reported once."""
    misspelt = {fault["loc"][:-1] for fault in faults if fault["type"] == "extra_forbidden"}
    return [fault for fault in faults if fault["type"] != "missing" or fault["loc"][:-1] not in misspelt]


def _explain(fault: ErrorDetails, section: type[Section]) -> tuple[Location, str]:
    """One of pydantic's errors as its location, and a complaint that follows the field's name."""
    at, kind, given = fault["loc"], fault["type"], fault["input"]
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, ConflictError):
        return (*at, *cause.field.split(".")), str(cause)
    if cause:
        return at, str(cause)
    if kind == "extra_forbidden":
        return at, _not_a_field(at, section)
    if kind == "missing":
        return at, "is required. Add it."
    if given is None and at[:-1] == ("spec", "analyses"):
        return at, EMPTY_SECTION.format(at[-1])
    if given is None:
        return at, "is empty. Give it a value, or remove the line."
    if kind == "literal_error":
        field = dict(fields_of(section))[_in_schema(at, section)]
        valid = [part for part in _within(field.annotation) if isinstance(part, str)]
        return at, f'cannot be "{given}". {suggestion(str(given), valid)}'
    if kind == "too_short":
        return at, f"needs at least {fault['ctx']['min_length']} entries."
    if kind == "too_long":
        return at, f"takes at most {fault['ctx']['max_length']} entries."
    expected = EXPECTED.get(kind.split("_")[0]) or fault["msg"].removeprefix("Input should be ")
    found = f'"{given[:60]}"' if isinstance(given, str) else "a list" if isinstance(given, list) else "a section"
    return at, f"must be {expected}, not {found}."


def _not_a_field(at: Location, section: type[Section]) -> str:
    if at == ("spec", "suspend"):
        return 'is for kubectl. Remove it, or set it to false: "fedcore suspend" pauses a run.'
    known, at = [location for location, _ in fields_of(section)], _in_schema(at, section)
    advice = suggestion(str(at[-1]), [str(location[-1]) for location in known if location[:-1] == at[:-1]])
    elsewhere = [dotted(location) for location in known if location[-1] == at[-1]]
    if elsewhere and advice.startswith("Choose"):
        return f"is not a field. Did you mean {' or '.join(elsewhere)}? Check the indentation."
    return f"is not a field. {advice}"
