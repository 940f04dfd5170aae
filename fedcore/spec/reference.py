"""Writes the table of fields at the end of a page from a schema: `make docs`."""

import pkgutil
import sys
from pathlib import Path
from typing import get_origin

from pydantic.fields import FieldInfo

from fedcore.spec.document import dotted
from fedcore.spec.loading import fields_of
from fedcore.spec.sections import Section

MARK = "<!-- `make docs` writes what follows from the schema. -->"


def with_fresh_table(page: str, schema: type[Section]) -> str:
    maps = {location for location, field in fields_of(schema) if get_origin(field.annotation) is dict}
    rows = [
        f"| `{dotted(location)}` | {_default(field)} | {' '.join(field.description.split())} |"
        for location, field in fields_of(schema)
        if field.description and location[:1] not in maps - {location}
    ]
    return "\n".join([page.partition(MARK)[0] + MARK, "", "| Field | Default | Meaning |", "|---|---|---|", *rows, ""])


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default_factory or (default := field.default) in (None, ()):
        return ""
    if isinstance(default, list):
        return f"`[{', '.join(default)}]`"
    return f"`{str(default).lower() if isinstance(default, bool) else default}`"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_fresh_table(path.read_text(), pkgutil.resolve_name(sys.argv[2])))
