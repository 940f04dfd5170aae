"""Finds the analyses that an Experiment names among the installed packages, and runs them."""

from fedcore.analyses.base import Analysis, Table
from fedcore.bus.subjects import token
from fedcore.core.entry_points import entry_point
from fedcore.core.errors import InputError
from fedcore.models.classifier import Classifier
from fedcore.protocol.federation import Federation
from fedcore.protocol.tasks import ANALYSES
from fedcore.spec.experiment import Spec
from fedcore.spec.loading import section_from


def analyses_of(spec: Spec) -> dict[str, Analysis]:
    return {
        name: section_from(_kind(name), settings, within=("spec", "analyses", name))
        for name, settings in sorted((spec.analyses or {}).items())
    }


async def run_analyses(fed: Federation, analyses: dict[str, Analysis], model: Classifier) -> dict[str, Table]:
    tables = {}
    for name, analysis in analyses.items():
        fed.announce(f"Running {name}")
        tables[name] = await analysis.run(fed.within(f"analyses.{token(name)}"), model)
        if not isinstance(tables[name], Table):
            raise InputError(f'The analysis "{name}" gave a {type(tables[name]).__name__}. It must return a Table.')
    return tables


def _kind(name: str) -> type[Analysis]:
    entry = entry_point(ANALYSES, name)
    try:
        kind = entry.load()
    except Exception as error:  # it is anyone's code
        raise InputError(f'The analysis "{name}" cannot be imported ({error!r:.300}). Mend its package.') from error
    if not (isinstance(kind, type) and issubclass(kind, Analysis)):
        raise InputError(f'The entry point "{name}" must name a subclass of fedcore.plugin.Analysis.')
    return kind
