"""Analyses from plug-ins: finds those that an Experiment names, runs them, and shows their tables in the report."""

from collections.abc import Iterator
from importlib.metadata import entry_points

from fedcore.analyses.base import Analysis, RunContext, Table
from fedcore.bus.subjects import token
from fedcore.core.errors import InputError, suggestion
from fedcore.core.values import Json
from fedcore.protocol.federation import Federation
from fedcore.protocol.tasks import ANALYSES
from fedcore.report.charts import Svg, plot_columns
from fedcore.report.section import Finding, ReportSection, Rows
from fedcore.spec.experiment import Spec
from fedcore.spec.loading import section_from

# The entry points of the built-in analyses, and what an Experiment sets for each.
SET_BY = {
    "attribution": "spec.monitor",
    "baselines": "spec.evaluation.baselines",
    "concepts": "spec.concepts",
    "confounding": None,  # it always runs
    "drift": "spec.evaluation.driftReference",
    "evaluation": "spec.evaluation",
    "label-errors": "spec.labelErrors",
    "provenance": "spec.provenance",
    "resampling": "spec.evaluation.folds",
    "shortcuts": "spec.shortcuts",
    "training": "spec.train",
}


def _findings(run: Json) -> Iterator[Finding]:
    for number, table in enumerate(run["analyses"].values(), 1):
        yield from (Finding(sentence, f"analysis-{number}") for sentence in table["findings"])


def _tables(run: Json) -> Iterator[tuple[str, Rows]]:
    for number, table in enumerate(run["analyses"].values(), 1):
        yield f"analysis-{number}", [table["columns"], *table["rows"]]


def _charts(table: Json) -> Iterator[Svg]:
    def column(name: str) -> list:
        return [row[table["columns"].index(name)] for row in table["rows"]]

    for chart in (table["rows"] and table.get("charts")) or []:
        series = {name: column(name) for name in chart["y"]}
        yield plot_columns(chart["title"], chart["kind"], chart["x"], column(chart["x"]), series)


SECTION = ReportSection(
    "analyses/external.html.jinja",
    position=60,
    findings_position=80,
    findings=_findings,
    tables=_tables,
    charts=lambda run: {"external": [list(_charts(table)) for table in run["analyses"].values()]},
)


class PlugIn(Analysis):
    """Runs a package's analysis under step keys of its own, and keeps its table under its name."""

    report_sections = (SECTION,)
    name: str
    analysis: Analysis

    async def before_training(self, fed: Federation, context: RunContext) -> None:
        await self.analysis.before_training(self._scope(fed, context).within("before-training"), context)

    async def run_in_context(self, fed: Federation, context: RunContext) -> None:
        fed.announce(f"Running {self.name}")
        table = await self.analysis.run_in_context(self._scope(fed, context), context)
        if not isinstance(table, Table):
            raise InputError(f'The analysis "{self.name}" gave a {type(table).__name__}. It must return a Table.')
        context.tables[self.name] = table

    def _scope(self, fed: Federation, context: RunContext) -> Federation:
        return fed.among(context.census.sites).within(f"analyses.{token(self.name)}")


def analyses_of(spec: Spec) -> list[PlugIn]:
    """The plug-ins under `spec.analyses`, in the order of their names, with their settings checked."""
    return [
        PlugIn(name=name, analysis=section_from(_kind(name), settings, within=("spec", "analyses", name)))
        for name, settings in sorted((spec.analyses or {}).items())
    ]


def _kind(name: str) -> type[Analysis]:
    """The plug-in's class. A plug-in may have a built-in analysis's name, since fedcore 0.1.0 reserved none."""
    entries = [entry for entry in entry_points(group=ANALYSES) if not entry.module.startswith("fedcore.analyses.")]
    entry = next((entry for entry in entries if entry.name == name), None)
    if entry is None and name in SET_BY:
        advice = f"Set {SET_BY[name]} in its place." if SET_BY[name] else "It always runs, so leave it out."
        raise InputError(f'spec.analyses is for plug-ins, and "{name}" is built in. {advice}')
    if entry is None:
        advice = f" {suggestion(name, {entry.name for entry in entries})}" if entries else ""
        raise InputError(
            f'No installed package offers "{name}" under the entry point "{ANALYSES}". '
            f"Install it beside fedcore at the hub and at every site.{advice}"
        )
    try:
        kind = entry.load()
    except Exception as error:  # a package's code may raise anything
        raise InputError(f'The analysis "{name}" cannot be imported ({error!r:.300}). Mend its package.') from error
    if not (isinstance(kind, type) and issubclass(kind, Analysis)):
        raise InputError(f'The entry point "{name}" must name a subclass of fedcore.plugin.Analysis.')
    if kind.run is Analysis.run and kind.run_in_context is Analysis.run_in_context:
        raise InputError(f'The analysis "{name}" must define run or run_in_context. Mend its package.')
    if kind.round_observer is not Analysis.round_observer:
        raise InputError(f'The analysis "{name}" defines round_observer, which only built-in analyses can. Remove it.')
    return kind
