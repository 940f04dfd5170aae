"""A YAML file as plain text values, with the line of each.

Every scalar stays text, and the schema decides what it means. So 1e-3 is a number where a number is due, and a class
called "no" or "007" keeps its name, neither of which YAML 1.1 would give.
"""

from pathlib import Path
from typing import Any

import yaml

from fedcore.errors import InputError

Location = tuple[str | int, ...]
MOST_VALUES = 100_000  # aliases can make a short file unfold without end
NO_BREAK = "The file has no-break spaces, as text copied from a web page often does. Retype them as plain spaces."


class Document:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[Location, int] = {}
        content = self._read()
        try:
            roots = [root for root in yaml.compose_all(content, yaml.SafeLoader) if root.value != ""]
            if not roots:
                raise InputError(f"{path} is empty. An Experiment needs at least metadata.name and spec.dataset.")
            if len(roots) > 1:
                raise self._error(roots[1].start_mark, "a second document starts here. Keep one in each file.")
            self.content = self._plain(roots[0], ())
        except yaml.MarkedYAMLError as error:
            advice = _advice(error.problem or "", content)
            raise self._error(error.problem_mark, f"this is not valid YAML ({error.problem}). {advice}") from None
        except yaml.YAMLError:
            raise InputError(f"{path} is not text. Save the Experiment as YAML in UTF-8.") from None
        except RecursionError:
            raise InputError(f"{path} nests without end. Remove the alias that refers to itself.") from None

    def place(self, location: Location) -> str:
        """The file, and the line of `location` or of its nearest parent that the file has."""
        while location and location not in self._lines:
            location = location[:-1]
        return f"{self.path}, line {self._lines.get(location, 1)}"

    def _read(self) -> bytes:
        try:
            return self.path.read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}. Give the path of a YAML file.") from None

    def _plain(self, node: yaml.Node, location: Location) -> Any:
        self._lines.setdefault(location, node.start_mark.line + 1)
        if len(self._lines) > MOST_VALUES:
            raise InputError(f"{self.path} holds more than {MOST_VALUES:,} values. Is it an Experiment?")
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self._plain(item, (*location, index)) for index, item in enumerate(node.value)]
        assert isinstance(node, yaml.MappingNode)
        self._check_keys(node)
        flat = yaml.MappingNode(node.tag, list(node.value))
        yaml.SafeLoader("").flatten_mapping(flat)
        mapping = {}
        for key, value in flat.value:
            self._lines[(*location, key.value)] = key.start_mark.line + 1
            mapping[key.value] = self._plain(value, (*location, key.value))
        return mapping

    def _check_keys(self, node: yaml.MappingNode) -> None:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key.start_mark, "a field's name must be plain text.")
            if "\xa0" in key.value:
                raise self._error(key.start_mark, NO_BREAK)
            if key.value in seen:
                raise self._error(key.start_mark, f'"{key.value}" is given twice. Remove one.')
            seen.add(key.value)

    def _error(self, mark: Any, message: str) -> InputError:
        return InputError(f"{self.path}, line {mark.line + 1}: {message}")


def _advice(problem: str, content: bytes) -> str:
    if "'\\t'" in problem:
        return "Indent with spaces, not tabs."
    if "'`'" in problem:
        return "Remove the lines of backticks."
    return NO_BREAK if "\xa0".encode() in content else "Check the indentation, colons, quotes and brackets."
