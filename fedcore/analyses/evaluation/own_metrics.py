"""The user's own metrics: each gives one number for a test example, and the report has its mean with an interval."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from fedcore.analyses.base import Analysis, RunContext, Table
from fedcore.analyses.evaluation.intervals import symmetric, variance_by_patient
from fedcore.core.errors import InputError
from fedcore.core.own_code import own_callable, without_digest
from fedcore.core.values import Array, Value
from fedcore.data.manifest import Example
from fedcore.data.patients import patient_numbers
from fedcore.models.classifier import Classifier
from fedcore.models.predicting import problem_of
from fedcore.problems.patients import Moments, moments_of_ratio
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site
from fedcore.protocol.tasks import Task, task

if TYPE_CHECKING:
    from torch import Tensor

TABLE = "evaluation.metrics"  # its name among the plug-ins' tables


class MetricSums(Value):
    moments: Array  # (metrics, the fields of Moments)


@task("SumOwnMetrics")
class SumOwnMetrics(Task[MetricSums]):
    """Each metric's sums by patient leave, unless too few patients have a value for it."""

    work: ClassVar[str] = "evaluate"
    model: Classifier
    metrics: list[str]

    def run(self, site: Site) -> MetricSums:
        examples = site.data.examples("test", classes=self.model.card.classes)
        metrics = [own_callable(name, "metric") for name in self.metrics]
        rows = [[_number(metric(*pair)) for metric in metrics] for pair in self._pairs(site, examples)]
        values = np.reshape(rows, (len(examples), len(metrics)))
        is_known = np.isfinite(values)
        moments = moments_of_ratio(np.where(is_known, values, 0), is_known, np.array(patient_numbers(examples)))
        return MetricSums(moments=moments * (moments[:, -1:] >= site.least_patients))

    def zero(self) -> MetricSums:
        return MetricSums(moments=np.zeros((len(self.metrics), len(Moments._fields))))

    def _pairs(self, site: Site, examples: list[Example]) -> Iterator[tuple["Tensor", "Tensor"]]:
        """Each example's outputs and target, as a batch of one. A mask is on the model's own grid."""
        import torch

        from fedcore.analyses.loader import logits_by_example
        from fedcore.models.networks import network_of
        from fedcore.models.segmenting import logits_on_grid

        card, network, problem = self.model.card, network_of(self.model), problem_of(self.model.card)
        for done, example in enumerate(examples if card.segments else ()):
            site.progress(done, len(examples))
            outlined = site.data.outlined(example, card.classes, card.resampling)
            yield logits_on_grid(network, outlined[..., :-1])[None], torch.tensor(outlined[None, None, ..., -1]).long()
        for example, logits in () if card.segments else logits_by_example(network, site, examples):
            outputs, target = torch.tensor(logits[None]).float(), torch.tensor(problem.targets([example], card.classes))
            scale = card.value_scale
            yield (scale.in_units(outputs), scale.in_units(target[:, None])) if scale else (outputs, target)


class OwnMetricsAnalysis(Analysis):
    run_stage = "evaluation"

    @classmethod
    def is_requested(cls, context: RunContext) -> bool:
        return bool(context.spec.evaluation.metrics)

    async def run_in_context(self, fed: Federation, context: RunContext) -> None:
        if not (testers := fed.among(context.census.sites_with("test"))).sites:
            return
        metrics = context.spec.evaluation.metrics or []
        total = await testers.sum("own-metrics", SumOwnMetrics(model=context.model, metrics=metrics))
        rows = []
        for name, moments in zip(metrics, map(Moments._make, total.moments.tolist()), strict=True):
            examples, patients = round(moments.trials), round(moments.patients)
            found = symmetric(moments.hits / examples, variance_by_patient(moments), patients) if patients else None
            mean, *ends = found or [None] * 3
            rows.append([without_digest(name), mean, *(ends if patients > 1 else [None] * 2), examples])
        columns = ["Metric", "Mean", "95% interval from", "to", "Test examples"]
        context.tables[TABLE] = Table(title="Your own metrics", columns=columns, rows=rows)


def _number(value: object) -> float:
    try:
        return np.nan if value is None else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"Its metric gave a {type(value).__name__}. It must give one number for an example.") from None
