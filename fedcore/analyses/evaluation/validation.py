"""A round's validation: the metrics that choose the best round, with the small classes that a secure sum can hide."""

from statistics import fmean
from typing import NamedTuple

from fedcore.analyses.census.workflow import Census
from fedcore.analyses.evaluation.pooling import pool, sum_with_small_classes
from fedcore.analyses.evaluation.small_classes import Inclusion, include_small_classes
from fedcore.analyses.evaluation.tasks import Evaluate, Validate
from fedcore.models.classifier import Classifier
from fedcore.models.predicting import problem_of
from fedcore.problems.ranking import auroc
from fedcore.problems.tallies import ValidationMetrics
from fedcore.protocol.federation import Federation, WaitFor

ASYNCHRONOUS = "Asynchronous rounds validate at some sites only, so they cannot count the classes that sites withhold."


class Validation(NamedTuple):
    """How a round's model is validated."""

    model: Classifier
    has_fixed_features: bool
    has_auroc: bool  # AUROC needs histograms of the scores, and so more sums
    noted_round: int | None = None  # if the sites are to be asked for their own figures

    async def inclusion(self, fed: Federation, census: Census, is_asynchronous: bool = False) -> Inclusion:
        """Which small classes count. They are `is_read_again`, as provenance and the monitor use the same examples."""
        if is_asynchronous and any(census.sites[site].withholds_in("val") for site in fed.sites):
            return Inclusion(fed.sites, left_out=ASYNCHRONOUS)
        return await include_small_classes(fed, "val.patients", census, self._test(), is_read_again=True)

    async def run(
        self, fed: Federation, inclusion: Inclusion, wait_for: WaitFor
    ) -> tuple[ValidationMetrics | None, list[str]]:
        """The metrics, and the sites that counted. The small classes count only while all their sites do."""
        if not fed.sites:
            return None, []
        card, figures = self.model.card, problem_of(self.model.card).metrics["validation"].result
        if not self.has_auroc:
            task = Validate(model=self.model, has_fixed_features=self.has_fixed_features, noted_round=self.noted_round)
            tally, counted, _ = await sum_with_small_classes(fed, "val", task, inclusion, wait_for)
            return figures(tally) if tally.examples else None, counted.sites
        pooled = await pool(fed, "val", self._test(), inclusion, wait_for)
        if not (tally := pooled.scores.tally).examples:
            return None, pooled.fed.sites
        ranking = await pooled.ranking()
        labels = range(len(card.classes)) if card.positive is None else [card.positive]
        areas = [area for label in labels if (area := auroc(ranking.of_class(label).counts)) is not None]
        return figures(tally).model_copy(update={"auroc": fmean(areas) if areas else None}), pooled.fed.sites

    def _test(self) -> Evaluate:
        return Evaluate(
            model=self.model, splits=["val"], has_fixed_features=self.has_fixed_features, noted_round=self.noted_round
        )
