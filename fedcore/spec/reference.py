"""Writes the table of fields in docs/experiment.md from the schema: `make docs`."""

import sys
from pathlib import Path

from pydantic.fields import FieldInfo

from fedcore.spec.loading import fields_of

MARK = "<!-- `make docs` writes what follows from the schema. -->"


def with_fresh_table(page: str) -> str:
    rows = [
        f"| `{'.'.join(map(str, location))}` | {_default(field)} | {field.description} |"
        for location, field in fields_of()
        if field.description
    ]
    return "\n".join([page.partition(MARK)[0] + MARK, "", "| Field | Default | Meaning |", "|---|---|---|", *rows, ""])


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default = field.default
    return "" if default is None else f"`{str(default).lower() if isinstance(default, bool) else default}`"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_fresh_table(path.read_text()))
