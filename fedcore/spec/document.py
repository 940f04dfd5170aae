"""A YAML file as plain text values, with the line of each.

Every scalar stays text, and the schema decides what it means. So 1e-3 is a number where a number is due, and a class
called "no" or "007" keeps its name, neither of which YAML 1.1 would give.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from fedcore.core.errors import InputError
from fedcore.core.text import text_in

Location = tuple[str | int, ...]
MAX_BYTES, MAX_LEVELS = 2**20, 20
MAX_VALUES = 100_000  # aliases can make a short file unfold without end
NO_BREAK = "The file has no-break spaces, as text copied from a web page often does. Retype them as plain spaces."


def dotted(location: Location) -> str:
    """A location as users write it, such as spec.train.rounds."""
    return ".".join(map(str, location))


class Document:
    """A parsed YAML file. `needs` says what it must hold at least, for the message that it is empty."""

    def __init__(self, path: Path, needs: str) -> None:
        self.path = path
        self._lines: dict[Location, int] = {}
        content = self._read()
        try:
            roots = self._roots(content)
            if not roots:
                raise InputError(f"{path} is empty. It needs at least {needs}.")
            if len(roots) > 1:
                raise self._error(roots[1].start_mark, "a second document starts here. Keep one in each file.")
            self.content = self._plain(roots[0], ())
        except yaml.MarkedYAMLError as error:
            advice = _advice(error.problem or "", content)
            raise self._error(error.problem_mark, f"this is not valid YAML ({error.problem}). {advice}") from None
        except yaml.YAMLError:
            raise InputError(f"{path} is not text. Save it as YAML in UTF-8.") from None

    def alias(self, location: Location, name: str) -> None:
        """Makes the field at `location`, and everything below it, also known under `name`."""
        depth = len(location)
        for at, line in list(self._lines.items()):
            if at[:depth] == location:
                self._lines[(*location[:-1], name, *at[depth:])] = line

    def place(self, location: Location) -> str:
        """The file, and the line of `location` or of its nearest parent that the file has."""
        while location and location not in self._lines:
            location = location[:-1]
        return f"{self.path}, line {self._lines.get(location, 1)}"

    def _read(self) -> str:
        try:
            with self.path.open("rb") as source:
                content = source.read(MAX_BYTES + 1)
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}. Give the path of a YAML file.") from None
        if len(content) > MAX_BYTES:
            raise InputError(f"{self.path} is over 1 MiB, which no such file needs. Is it the right one?")
        return text_in(self.path, content)

    def _roots(self, content: str) -> list[yaml.Node]:
        try:
            level = 0
            for event in yaml.parse(content, yaml.SafeLoader):  # before anything recurses
                level += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
                if level > MAX_LEVELS:
                    raise self._error(event.start_mark, f"it nests over {MAX_LEVELS} levels deep. Check the brackets.")
        except yaml.MarkedYAMLError:
            if (spaced := _without_tabs(content)) == content:
                raise
            return self._roots(spaced)
        return [root for root in yaml.compose_all(content, yaml.SafeLoader) if root.value != ""]

    def _plain(self, node: yaml.Node, location: Location) -> Any:
        self._lines.setdefault(location, node.start_mark.line + 1)
        if len(self._lines) > MAX_VALUES:
            raise InputError(f"{self.path} holds more than {MAX_VALUES:,} values. Remove the aliases that repeat them.")
        if len(location) > MAX_LEVELS:
            raise InputError(f"{self.path} nests without end. Remove the alias that refers to itself.")
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self._plain(item, (*location, index)) for index, item in enumerate(node.value)]
        assert isinstance(node, yaml.MappingNode)
        self._check_keys(node)
        flat = yaml.MappingNode(node.tag, list(node.value))
        try:
            yaml.SafeLoader("").flatten_mapping(flat)
        except RecursionError:
            raise InputError(f"{self.path} nests without end. Remove the alias that refers to itself.") from None
        mapping = {}
        for key, value in flat.value:
            self._check_key(key)
            self._lines[(*location, key.value)] = key.start_mark.line + 1
            mapping[key.value] = self._plain(value, (*location, key.value))
        return mapping

    def _check_keys(self, node: yaml.MappingNode) -> None:
        seen = set()
        for key, _ in node.value:
            self._check_key(key)
            if key.value in seen:
                raise self._error(key.start_mark, f'"{key.value}" is given twice. Remove one.')
            seen.add(key.value)

    def _check_key(self, key: yaml.Node) -> None:
        if not isinstance(key, yaml.ScalarNode):
            raise self._error(key.start_mark, "a field's name must be plain text.")
        if "\xa0" in key.value:
            raise self._error(key.start_mark, NO_BREAK)

    def _error(self, mark: Any, message: str) -> InputError:
        return InputError(f"{self.path}, line {mark.line + 1}: {message}")


def _without_tabs(content: str) -> str:
    """Replaces tabs by spaces. Mixed indentation is left alone, as only its author knows a tab's width."""
    if not re.search(r"^ +[^\s#]", content, re.MULTILINE):
        content = re.sub(r"(?m)^\t+", lambda tabs: "  " * len(tabs[0]), content)
    return re.sub(r"(?m)(?<=[:,-])\t+|(?<![ \t])[ \t]+(?=#|\r?$)", lambda blanks: " " * len(blanks[0]), content)


def _advice(problem: str, content: str) -> str:
    if "'\\t'" in problem:
        return "Indent with spaces, not tabs."
    if "'`'" in problem:
        return "Remove the lines of backticks."
    return NO_BREAK if "\xa0" in content else "Check the indentation, colons, quotes and brackets."
