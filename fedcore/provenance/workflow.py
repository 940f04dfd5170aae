"""After training: the sites behind the model's mistakes, and behind its concepts."""

from fedcore.bus.values import Value
from fedcore.census.workflow import Census
from fedcore.concepts.findings import Findings
from fedcore.federation.steps import Federation
from fedcore.models.classifier import Classifier
from fedcore.models.contributions import Contributions
from fedcore.provenance.attributing import Attributor
from fedcore.provenance.shares import Ranking
from fedcore.provenance.shortcuts import Shortcut, confirmed, leads_in, teachers
from fedcore.provenance.suspects import Inquiry, inquire
from fedcore.spec.experiment import ProvenanceSpec


class Provenance(Value):
    whole_run: Contributions  # up to the best round
    rounds: list[tuple[int, Contributions]]
    inquiry: Inquiry
    taught: dict[str, Ranking]  # by concept
    shortcuts: list[Shortcut]


async def trace_run(
    fed: Federation,
    census: Census,
    model: Classifier,
    kept: tuple[Contributions, list[tuple[int, Contributions]]],
    findings: Findings | None,
    spec: ProvenanceSpec,
) -> Provenance:
    whole_run, rounds = kept
    attributor = Attributor(model, whole_run, spec.sample_size)
    inquiry = await inquire(fed.among(census.sites_with("val")), attributor)
    leads = leads_in(findings, census) if findings else []
    taught = await teachers(fed, attributor, findings, spec.least_effect, leads) if findings else {}
    found = confirmed(leads, taught)
    return Provenance(whole_run=whole_run, rounds=rounds, inquiry=inquiry, taught=taught, shortcuts=found)
