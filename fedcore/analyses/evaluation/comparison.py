"""Compares the models of two finished runs at their sites, on the examples that both runs tested on."""

from typing import ClassVar

from fedcore.analyses.census.protection import protected
from fedcore.analyses.census.workflow import take_census
from fedcore.analyses.evaluation.paired import PairedFigures, paired_for_comparison
from fedcore.analyses.evaluation.tasks import cases_of
from fedcore.bus.messages import RunId
from fedcore.data.manifest import SPLITS
from fedcore.data.recorded_splits import recorded_splits
from fedcore.models.classifier import Classifier, Comparing
from fedcore.models.predicting import problem_of
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site
from fedcore.protocol.tasks import Task, task
from fedcore.spec.experiment import Spec


@task("CompareRuns")
class CompareRuns(Task[PairedFigures]):
    """Both models' counts of right answers, AUROCs or summed errors leave, with the products of those by patient."""

    work: ClassVar[str] = "evaluate"
    first: Classifier
    second: Classifier
    runs: tuple[RunId, RunId]

    def run(self, site: Site) -> PairedFigures:
        shared = site.data.examples(*SPLITS, classes=self.first.card.classes)
        for places in (recorded_splits(site.records, run) for run in self.runs):
            shared = [one for one in shared if places.get(one.digest, [None])[0] == "test"]
        if not site.has_enough_patients(shared):
            return self.zero()
        first, second = (cases_of(model, site.data, shared, site.progress) for model in (self.first, self.second))
        return paired_for_comparison(first, second, self.first.card.positive, site.least_patients)

    def zero(self) -> PairedFigures:
        none = problem_of(self.first.card).unanswered([], self.first.card.classes)
        return paired_for_comparison(none, none, self.first.card.positive)


async def compare_at_sites(fed: Federation, spec: Spec, comparing: Comparing, second: Classifier) -> PairedFigures:
    """Runs `CompareRuns` at the sites, under the spec's protection, and gives the summed statistics."""
    census = await protected(fed, await take_census(await fed.gathered(), spec), spec, is_undo=False)
    fed = fed.among(set(census.sites) - set(comparing.left_out or ())).under(census.protection_of(spec))
    fed.announce("Comparing the models")
    first = Classifier(card=comparing.card, weights=comparing.weights)
    return await fed.sum("compare", CompareRuns(first=first, second=second, runs=comparing.runs))
