"""Where data can be read in more than one way, fedcore asks, and prints the dataset file that answers."""

from pathlib import Path
from typing import Any

import yaml

from fedcore.core.errors import DataError
from fedcore.spec.dataset import DatasetSpec


class AmbiguousDataError(DataError):
    """Data that can be read in more than one way. A dataset file must say which is meant."""


def question(found: str, spec: DatasetSpec, path: Path | None = None, **answer: Any) -> AmbiguousDataError:
    """An error that says what was `found`, and ends with the user's dataset file with one `answer` added."""
    fields = spec.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    fields["path"] = str(path or spec.path)
    for name, value in answer.items():
        fields[name] = fields.get(name, {}) | value if isinstance(value, dict) else value
    lines = [f"    {name}: {_in_one_line(value)}" for name, value in fields.items()]
    return AmbiguousDataError("\n".join([f"{found} Save this as dataset.yaml, and give that in its place:", *lines]))


def _in_one_line(value: Any) -> str:
    return yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=2**20, sort_keys=False)[1:-2]
