"""The test figures of predictions that are all at hand: for a site's own report, and for `fedcore evaluate`."""

from collections.abc import Sequence

from fedcore.analyses.census.groups import Grouping, agree, describe
from fedcore.analyses.evaluation.groups import by_group, group_sums
from fedcore.analyses.evaluation.metrics import metrics_of_cases
from fedcore.analyses.evaluation.workflow import EvaluationResult
from fedcore.data.class_names import class_key
from fedcore.data.manifest import Example
from fedcore.problems.cases import Cases


def evaluate_locally(
    examples: Sequence[Example], cases: Cases, positive: int | None, agreed: Sequence[Grouping]
) -> EvaluationResult:
    """The test metrics, also by every group column that the examples have.

    A numeric column keeps the bands that the run `agreed` on, so that its figures can be compared with the run's.
    """
    bands = {class_key(grouping.column): grouping for grouping in agreed if grouping.edges}
    groupings = [bands.get(class_key(own.column), own) for own in agree([describe(examples, None, least=1)])]
    groups = (
        by_group(groupings, group_sums(groupings, examples, cases, positive), cases.scale.spread) if groupings else None
    )
    of_volumes = any(one.geometry and len(one.geometry.shape) == 3 for one in examples)
    return EvaluationResult(**dict(metrics_of_cases(cases, positive, of_volumes)), by_site=None, by_group=groups)
