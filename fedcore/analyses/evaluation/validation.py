"""A round's validation: the metrics that choose the best round, with the small classes that a secure sum can hide."""

from statistics import fmean
from typing import NamedTuple

from fedcore.analyses.census.workflow import Census
from fedcore.analyses.evaluation.pooling import Pooled
from fedcore.analyses.evaluation.small_classes import Inclusion, include_small_classes, secure
from fedcore.analyses.evaluation.tasks import Evaluate, Validate
from fedcore.models.classifier import Classifier
from fedcore.problems.multiclass import Scores, ValidationMetrics
from fedcore.problems.ranking import auroc
from fedcore.protocol.federation import Federation, WaitFor

ASYNCHRONOUS = "Asynchronous rounds validate at some sites only, so they cannot count the classes that sites withhold."


class Validation(NamedTuple):
    model: Classifier
    has_fixed_features: bool
    has_auroc: bool  # which takes histograms of the scores, and so more sums

    async def inclusion(self, fed: Federation, census: Census, is_asynchronous: bool = False) -> Inclusion:
        """Provenance and the monitor count mistakes on the same examples, without the small classes."""
        if is_asynchronous and any(census.sites[site].withholds_in("val") for site in fed.sites):
            return Inclusion(fed.sites, left_out=ASYNCHRONOUS)
        return await include_small_classes(fed, "val.patients", census, self._test(), is_read_again=True)

    async def run(
        self, fed: Federation, inclusion: Inclusion | None, wait_for: WaitFor
    ) -> tuple[ValidationMetrics | None, list[str]]:
        """The metrics, and the sites that counted. The small classes count only while all their sites do."""
        if not fed.sites:
            return None, []
        plain = Validate(model=self.model, has_fixed_features=self.has_fixed_features)
        asked: Evaluate | Validate = self._test() if self.has_auroc else plain
        total, key = None, "val"
        is_whole = inclusion and inclusion.classes and set(inclusion.sites) <= set(fed.sites)
        if inclusion and is_whole and (masked := secure(fed)):
            whole = asked.model_copy(update={"small_classes": list(inclusion.classes)})
            if total := await masked.sum_of_all(key, whole):  # type: ignore[arg-type]
                fed, asked = masked, whole
            else:
                key = "val.rest"
        total = total or await fed.sum(key, asked, wait_for)  # type: ignore[arg-type]
        counted, tally = (await fed.attendance(key)).counted, total.tally if isinstance(total, Scores) else total
        if not tally.confusion.any():
            return None, counted
        if not (isinstance(total, Scores) and isinstance(asked, Evaluate)):
            return tally.metrics(), counted
        ranking = await Pooled(fed.among(counted), key, asked, total, Inclusion(counted)).ranking()
        labels = range(len(tally.confusion)) if (positive := self.model.card.positive) is None else [positive]
        areas = [area for label in labels if (area := auroc(ranking.of_class(label).counts)) is not None]
        return tally.metrics().model_copy(update={"auroc": fmean(areas) if areas else None}), counted

    def _test(self) -> Evaluate:
        return Evaluate(model=self.model, splits=["val"], has_fixed_features=self.has_fixed_features)
