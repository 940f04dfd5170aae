"""The manual names only commands, flags, fields and pages that exist. end_to_end/test_manual.py runs its commands."""

import re
import shlex
import textwrap

import pytest
import typer

from fedcore.cli.main import app
from fedcore.site.config import SiteFile
from fedcore.spec.combinations import table
from fedcore.spec.dataset import DatasetSpec
from fedcore.spec.experiment import Experiment
from fedcore.spec.loading import load_section
from fedcore.spec.reference import with_fresh_table
from fedcore.spec.sweep import load_variants
from tests.manual import PAGES, blocks
from tests.needs import REPOSITORY

SCHEMAS = {
    "docs/reference/experiment.md": Experiment,
    "docs/reference/data-formats.md": DatasetSpec,
    "docs/reference/site-configuration.md": SiteFile,
}
WHOLE_FILES = SCHEMAS | {"docs/how-to/run-a-site.md": SiteFile}
WHOLE_FILES |= dict.fromkeys(["docs/how-to/review-labels.md", "docs/reference/volumes-and-masks.md"], DatasetSpec)


def unknown_in(line):
    command, words = typer.main.get_command(app), shlex.split(line, comments=True)[1:]
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        if (command := command.commands.get(name := words.pop(0))) is None:
            return [name]
    flags = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
    return [flag for flag in re.findall(r"--[a-z-]+", " ".join(words)) if flag not in {*flags, "--help"}]


def anchors_of(path):
    text = re.sub(r"^```.*?^```", "", path.read_text(), flags=re.MULTILINE | re.DOTALL)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", text)}


def test_a_wrong_command_or_flag_would_be_noticed():
    assert (unknown_in("fedcore site chek a"), unknown_in("fedcore init a [--sites 2]")) == (["chek"], ["--sites"])


@pytest.mark.parametrize("page", PAGES)
def test_its_commands_and_flags_exist(page):
    lines = [line.strip() for block in blocks(page, "sh") for line in block.splitlines()]
    lines += re.findall(r"`(fedcore [^`]+)`", (REPOSITORY / page).read_text())
    assert {line: found for line in lines if line.startswith("fedcore ") and (found := unknown_in(line))} == {}


@pytest.mark.parametrize("page", PAGES)
def test_its_links_lead_somewhere(page):
    def leads(link):
        file, _, anchor = link.partition("#")
        path = here.parent / file if file else here
        return path.exists() and (not anchor or anchor in anchors_of(path))

    here = REPOSITORY / page
    assert [link for link in re.findall(r"\]\((?!https:)([^)]+)\)", here.read_text()) if not leads(link)] == []


@pytest.mark.parametrize("page", PAGES)
def test_its_source_files_exist(page):
    """A path starts at the repository, or at the package."""
    paths = re.findall(r"`([\w./-]+/[\w.-]+\.py)`", (REPOSITORY / page).read_text())
    assert [path for path in paths if not any((REPOSITORY / top / path).exists() for top in ("", "fedcore"))] == []


def test_the_index_links_every_page():
    links = re.findall(r"\]\(([^)#]+)", (REPOSITORY / "docs/README.md").read_text())
    assert set(PAGES) - {f"docs/{link}" for link in links} == {"README.md", "docs/README.md"}


@pytest.mark.parametrize(("page", "block"), [(page, block) for page in PAGES for block in blocks(page, "yaml")])
def test_its_files_load(page, block, tmp_path):
    """A part of an Experiment is put into a whole one."""
    if page not in WHOLE_FILES and not block.startswith("metadata:"):
        part = textwrap.dedent(block.removeprefix("spec:\n"))
        rest = {"dataset": "a", "train": "{}"} if "weights:" not in part else {}
        part += "".join(f"{name}: {value}\n" for name, value in rest.items() if f"{name}:" not in part)
        block = f"metadata: {{name: a}}\nspec:\n{textwrap.indent(part, '  ')}"
    (file := tmp_path / "file.yaml").write_text(block)
    if schema := WHOLE_FILES.get(page):
        assert load_section(schema, file, "").__class__ is schema
    else:
        assert load_variants(file)


@pytest.mark.parametrize(("page", "schema"), SCHEMAS.items())
def test_its_table_of_fields_is_the_schemas(page, schema):
    text = (REPOSITORY / page).read_text()
    assert text == with_fresh_table(text, schema), "run: make docs"


def test_its_table_of_what_combines_is_the_one_that_validation_follows():
    assert f"\n{table()}\n" in (REPOSITORY / "docs/explanation/problems.md").read_text()
