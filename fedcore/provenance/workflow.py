"""After training: the sites behind the model's mistakes, and behind its concepts."""

from fedcore.census.workflow import Census
from fedcore.concepts.findings import Findings
from fedcore.federation.steps import Federation
from fedcore.models.classifier import Classifier
from fedcore.models.contributions import Contributions, Statement
from fedcore.provenance.attributing import Attributor
from fedcore.provenance.shares import Ranking
from fedcore.provenance.shortcuts import Shortcut, confirmed, leads_in, teachers
from fedcore.provenance.suspects import Inquiry, inquire
from fedcore.spec.experiment import ProvenanceSpec
from fedcore.values import Value


class KeptAt(Value):
    run: str
    sites: list[str]


class Provenance(Value):
    whole_run: Contributions  # up to the best round
    rounds: list[tuple[int, Contributions]]
    inquiry: Inquiry
    taught: dict[str, Ranking]  # by concept
    shortcuts: list[Shortcut]
    kept_at: KeptAt | None = None  # under secure aggregation, where `whole_run` has no site


async def trace_run(
    fed: Federation,
    census: Census,
    model: Classifier,
    statement: Statement,
    findings: Findings | None,
    spec: ProvenanceSpec,
) -> Provenance:
    whole_run, rounds, keepers = statement
    attributor = Attributor(model, whole_run, spec.sample_size, keepers)
    inquiry = await inquire(fed.among(census.sites_with("val")), attributor)
    leads = leads_in(findings, census) if findings else []
    taught = await teachers(fed, attributor, findings, spec.least_effect, leads) if findings else {}
    found, kept_at = confirmed(leads, taught), KeptAt(run=fed.run_id, sites=keepers) if keepers else None
    return Provenance(
        whole_run=whole_run, rounds=rounds, inquiry=inquiry, taught=taught, shortcuts=found, kept_at=kept_at
    )
