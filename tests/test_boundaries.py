"""The trust boundary: what each program loads, and which of a worker's modules can write to the broker."""

import ast
import json
import re
import subprocess
import sys
from functools import cache
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.needs import REPOSITORY

PAGE = REPOSITORY / "docs/explanation/what-leaves-a-site.md"
SOURCES = {
    ".".join([package, *path.relative_to(REPOSITORY / folder).with_suffix("").parts]).removesuffix(".__init__"): path
    for package, folder in [("fedcore", "fedcore"), ("fedcore_services", "services")]
    for path in (REPOSITORY / folder).rglob("*.py")
}
# Imports a program as if the packages given to it were not installed.
IMPORTER = """
import importlib, json, sys
sys.modules |= {name: None for name in sys.argv[2:] if name not in sys.modules}
importlib.import_module(f"fedcore_services.{sys.argv[1]}.main")
print(json.dumps([name for name, module in sys.modules.items() if module]))
"""


def loaded_by(program, without=()):
    return json.loads(subprocess.check_output([sys.executable, "-c", IMPORTER, program, *without], timeout=120))


def within(packages, modules):
    return [module for module in modules if any(f"{module}.".startswith(f"{package}.") for package in packages)]


@pytest.mark.parametrize(
    ("program", "own", "forbidden"),
    [
        (
            "worker",
            "fedcore.site",
            ["fedcore.hub", "fedcore.federation", "fedcore.pipeline.conduct", "fedcore.bus.hub_side"],
        ),
        ("coordinator", "fedcore.hub", ["fedcore.site"]),
    ],
)
def test_a_program_loads_none_of_the_other_sides_code(program, own, forbidden):
    loaded = loaded_by(program)
    assert own in loaded
    assert within(forbidden, loaded) == []


def test_a_worker_knows_every_task_that_a_hub_can_send():
    declared = {name for path in SOURCES.values() for name in re.findall(r'^@task\("(\w+)"\)', path.read_text(), re.M)}
    program = "import fedcore_services.worker.main, fedcore.protocol.tasks as tasks; print(*tasks._REGISTERED)"
    assert "AdvertiseKeys" in declared
    assert set(subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120).split()) == declared


def test_the_operator_loads_no_data_reader_and_needs_only_its_own_requirements():
    lines = (REPOSITORY / "services/operator/requirements.txt").read_text().splitlines()
    provided = {"fedcore-xai", *with_dependencies(line for line in lines if line and not line.startswith("#"))}
    absent = {
        package
        for package, distributions in metadata.packages_distributions().items()
        if provided.isdisjoint(map(canonicalize_name, distributions)) and package not in sys.stdlib_module_names
    }
    assert {"torch", "scipy", "pydicom"} <= absent
    assert within(["fedcore.data.readers"], loaded_by("operator", without=absent)) == []


def with_dependencies(names):
    found, waiting = set(), list(names)
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in found:
            found.add(name)
            needs = map(Requirement, metadata.requires(name) or ())
            waiting += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return found


@cache
def tree_of(module):
    return ast.parse(SOURCES[module].read_text())


def imports_of(module):
    """The dotted names that a module imports, also inside its functions."""
    for node in ast.walk(tree_of(module)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = module + ".__init__" * (SOURCES[module].stem == "__init__")
            base = [*package.split(".")[: -node.level], *filter(None, [node.module])] if node.level else [node.module]
            yield from (".".join([*base, alias.name]) for alias in node.names)


def reachable_from(*modules):
    found, waiting = set(), list(modules)
    while waiting:
        if (name := waiting.pop()) and name not in found:
            found.add(name)
            waiting += [name.rpartition(".")[0], *(imports_of(name) if name in SOURCES else ())]
    return found & SOURCES.keys()


def names_in(node):
    return {getattr(part, "id", None) or getattr(part, "attr", None) for part in ast.walk(node)}


def broker_handles():
    """nats-py's client, and each class or function of the bus that uses it, directly or through another."""
    definitions = [
        node
        for module in within(["fedcore.bus"], SOURCES)
        for node in tree_of(module).body
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
    ]
    handles = {"Client"}
    while more := {node.name for node in definitions if handles & names_in(node)} - handles:
        handles |= more
    return handles


def test_the_reviewers_page_names_every_module_of_a_worker_that_can_write_to_the_broker():
    handles, entries = broker_handles(), metadata.distribution("fedcore-xai").entry_points
    loadable = [entry.module for entry in entries if entry.group.startswith("fedcore.")]
    writers = {
        SOURCES[module]
        for module in reachable_from("fedcore_services.worker.main", *loadable)
        if within(["nats", "fedcore.bus"], imports_of(module)) and handles & names_in(tree_of(module))
    }
    section = PAGE.read_text().partition("## Every module that can write to the broker")[2]
    named = {(PAGE.parent / link).resolve() for link in re.findall(r"^\| \[.*?\]\((.*?)\)", section, re.MULTILINE)}
    assert {path.resolve() for path in writers} == named


def test_the_functions_that_the_reviewers_page_links_to_exist():
    links = re.findall(r"\[`([\w.]+)`\]\((\S+?\.py)\)", PAGE.read_text())
    assert links
    for name, link in links:
        node = ast.parse((PAGE.parent / link).read_text())
        for part in name.split("."):
            node = next((child for child in node.body if getattr(child, "name", None) == part), None)
            assert node, f"{link} has no {name}"
