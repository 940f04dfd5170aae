"""The `Analysis` interface: the built-in analyses, and a plug-in's way from its entry point to the report."""

import base64
import re
from importlib.metadata import EntryPoint, entry_points
from xml.etree import ElementTree

import pytest
from pydantic import ValidationError

from fedcore.analyses import external
from fedcore.pipeline.conduct import BUILT_IN, conduct
from fedcore.plugin import Analysis, Chart, InputError, RunContext, Table
from fedcore.protocol.disclosures import asks_of
from fedcore.protocol.tasks import ANALYSES
from fedcore.runs.folder import read_summary, write_run_folder
from tests.harness import asynchronous, experiment_of, federation
from tests.needs import REPOSITORY
from tests.sites import model_of, write_splits

HOSTILE = r"$\frac$ <b>"  # broken TeX, and markup


class Sizes(Analysis):
    """The long form: it reads the census, and asks the sites nothing."""

    async def run_in_context(self, fed, context):
        rows = [[f"{site}{HOSTILE}", held.count("test"), None] for site, held in context.census.sites.items()]
        columns = [f"x{HOSTILE}", f"_{HOSTILE}", "Nothing"]
        charts = [Chart(title=HOSTILE, x=columns[0], y=columns[1:], kind=kind) for kind in ("bar", "line")]
        return Table(title="Sizes", columns=columns, rows=rows, charts=charts)


class Idle(Analysis):
    pass


class Plain(Analysis):
    async def run(self, fed, model):
        return Table(title="Plain", columns=["Classes"], rows=[[len(model.card.classes)]])


@pytest.fixture
def installed(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "examples/brightness")
    named = {kind.__name__.lower(): f"{__name__}:{kind.__name__}" for kind in (Sizes, Idle, Plain)}
    added = [EntryPoint(name, at, ANALYSES) for name, at in (named | {"brightness": "brightness:Brightness"}).items()]
    monkeypatch.setattr(external, "entry_points", lambda group: [*entry_points(group=group), *added])


def charts_in(page, anchor):
    """The texts of each chart in a section."""
    section = re.search(f'<section id="{anchor}">.*?</section>', page, re.DOTALL)[0]
    pictures = map(base64.b64decode, re.findall(r'src="data:image/svg\+xml;base64,([^"]*)"', section))
    return [{text.strip() for text in ElementTree.fromstring(svg).itertext()} for svg in pictures]


@asynchronous
async def test_plug_ins_charts_and_findings_reach_the_report(nats_server, installed, tmp_path):
    analyses = {"brightness": {"bands": 2}, "plain": {}, "sizes": {}}
    experiment = experiment_of(model={"name": "small_cnn"}, train={"rounds": 1}, analyses=analyses).for_sites(1)
    splits = {"train": {"cat": 3, "dog": 3}, "test": {"cat": 20, "dog": 20}}  # so one band has 20 images or more
    async with federation(nats_server, tmp_path, {"a": write_splits(tmp_path / "a", 0, **splits)}) as bed:
        write_run_folder(await conduct(bed.coordinator(experiment.spec), experiment), tmp_path / "run")
    tables, page = read_summary(tmp_path / "run")["analyses"], (tmp_path / "run/report.html").read_text()

    rows = tables["brightness"]["rows"]
    accuracy, band = min((accuracy, band) for band, images, accuracy in rows if images >= 20)
    assert f'lowest, at {accuracy:.0%}, for a brightness of {band}. <a href="#analysis-1">' in page
    (texts,) = charts_in(page, "analysis-1")
    assert {"Accuracy in each band", "Brightness", "Accuracy", *(row[0] for row in rows)} <= texts

    assert tables["plain"] == {"title": "Plain", "columns": ["Classes"], "rows": [[2]], "findings": []}
    assert charts_in(page, "analysis-2") == []

    assert tables["sizes"]["rows"] == [[f"a{HOSTILE}", 40, None]]
    as_written = {f"{first}{HOSTILE}" for first in ("", "a", "x", "_")}
    assert [as_written <= texts for texts in charts_in(page, "analysis-3")] == [True, True]
    assert HOSTILE not in page


@pytest.mark.parametrize(("y", "message"), [("Score", "not a column"), ("Name", "must hold numbers")])
def test_a_chart_needs_columns_of_numbers(y, message):
    with pytest.raises(ValidationError, match=message):
        Table(title="T", columns=["Name"], rows=[["a"]], charts=[Chart(title="C", x="Name", y=[y])])


def refusal_of(name):
    with pytest.raises(InputError) as refusal:
        external.analyses_of(experiment_of(analyses={name: {}}).spec)
    return str(refusal.value)


def test_only_plug_ins_are_named_under_analyses(installed):
    assert '"concepts" is built in. Set spec.concepts' in refusal_of("concepts")
    assert "It always runs, so leave it out." in refusal_of("confounding")
    assert '"concepts"' not in refusal_of("concept")
    assert 'Did you mean "brightness"?' in refusal_of("brightnes")
    assert "must define run" in refusal_of("idle")


def test_the_entry_points_name_the_built_in_analyses():
    own = {entry.name: entry.load() for entry in entry_points(group=ANALYSES) if entry.module.startswith("fedcore.")}
    assert own.keys() == external.SET_BY.keys()
    assert set(own.values()) <= set(BUILT_IN)


@pytest.mark.parametrize(
    ("spec", "analyses", "kinds"),
    [
        ({}, [], []),
        ({"monitor": {}, "provenance": {}}, ["Attribution", "Provenance"], ["monitor", "provenance"]),
        ({"evaluation": {"baselines": ["alone"]}}, ["Baselines"], ["monitor"]),  # their faithfulness is measured too
        ({"shortcuts": {}}, ["Shortcuts"], ["shortcuts", "patches"]),
        ({"concepts": {}}, ["Concepts"], ["clusters", "concepts"]),
        ({"labelErrors": {}}, ["LabelErrors"], ["labels"]),
    ],
)
def test_a_site_is_asked_to_approve_the_work_of_the_analyses_that_run(spec, analyses, kinds):
    context = RunContext(experiment_of(train={}, **spec), census=None, model=model_of())
    requested = {kind.__name__.removesuffix("Analysis") for kind in BUILT_IN if kind.is_requested(context)}
    assert requested == {"Training", "Evaluation", "Confounding", "DriftReference", *analyses}
    assert asks_of(context.spec).keys() == {"train", "evaluate", "reference", *kinds}
